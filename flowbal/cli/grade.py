"""`flowbal grade`: grade a file of responses."""

import argparse
import dataclasses
import json
import sys

from flowbal.tasks.grade_file import grade

SHOWN_NOTES = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="JSON Lines, JSON, CSV or parquet, with a response and an answer in each row")
    parser.add_argument("--json", action="store_true", help="print a JSON line for each row, in order")
    parser.add_argument("--reward", default="math", help="math (the default), last_number, or file.py:function")
    parser.add_argument("--response-column", metavar="NAME", help="the column with the response, if unusual")
    parser.add_argument("--answer-column", metavar="NAME", help="the column with the gold answer, if unusual")
    parser.add_argument("--timeout-seconds", type=float, metavar="S", help="the time limit for one response")
    parser.add_argument("--workers", type=int, metavar="N", help="grader processes; by default half the cores")


def run(args: argparse.Namespace) -> None:
    verdicts = grade(
        args.file,
        args.reward,
        response_column=args.response_column,
        answer_column=args.answer_column,
        timeout_seconds=args.timeout_seconds,
        workers=args.workers,
    )
    if args.json:
        for verdict in verdicts:
            print(json.dumps(dataclasses.asdict(verdict)))
    notes = [f"row {verdict.row}: {verdict.note}" for verdict in verdicts if verdict.note]
    for note in notes[:SHOWN_NOTES]:
        print(note, file=sys.stderr)
    if len(notes) > SHOWN_NOTES:
        print(f"and {len(notes) - SHOWN_NOTES:,} more; --json has a note for each", file=sys.stderr)
    rewards = [verdict.reward for verdict in verdicts if verdict.reward is not None]
    correct, ungraded = sum(bool(verdict.correct) for verdict in verdicts), len(verdicts) - len(rewards)
    print(
        f"{correct:,} of {len(rewards):,} correct ({correct / len(rewards):.1%}), "
        f"mean reward {sum(rewards) / len(rewards):.4g}" + (f"; {ungraded:,} not graded" if ungraded else ""),
        file=sys.stderr if args.json else sys.stdout,
    )
