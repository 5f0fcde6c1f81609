"""`flowbal data`: show how a data set is read."""

import argparse
import json
import sys

from flowbal.errors import InputError
from flowbal.recipe.data import Columns, Source
from flowbal.tasks.cells import printable
from flowbal.tasks.data import load_problems, without_overlap

FIELDS = ("id", "problem", "answer", "solution")
SHOWN_PROBLEMS = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a file, a hub id, a named benchmark or a built-in task")
    parser.add_argument("--json", action="store_true", help="print every problem as a JSON line")
    parser.add_argument("--split", help="by default train, the only split, or all of a step-wise task")
    parser.add_argument("--subset", help="the configuration of a hub data set that has several, or a task's variant")
    for field in Columns.model_fields:
        parser.add_argument(f"--columns.{field}", metavar="NAME", help=f"the column with the {field}, if unusual")
    parser.add_argument(
        "--eval", action="append", default=[], metavar="SOURCE", help="drop problems that this set has; may be repeated"
    )
    parser.add_argument("--no-answer", action="store_true", help="keep rows without an answer, as an own reward does")


def run(args: argparse.Namespace) -> None:
    if not args.source:
        raise InputError("the name of the data set is empty")
    columns = Columns(**{field: getattr(args, f"columns.{field}") for field in Columns.model_fields})
    source = Source.model_validate(
        {"source": args.source, "split": args.split, "subset": args.subset, "columns": columns}
    )
    loaded = load_problems(source, need_answer=not args.no_answer)
    if args.eval:
        loaded = without_overlap(loaded, [load_problems(name, "eval", need_answer=False) for name in args.eval])
    print(loaded.summary(), file=sys.stderr if args.json else sys.stdout)
    if args.json:
        for problem in loaded.problems:  # in ASCII, which also escapes every control character
            print(json.dumps({field: getattr(problem, field) for field in FIELDS}))
        return
    for problem in loaded.problems[:SHOWN_PROBLEMS]:
        shown = {turn["role"]: turn["content"] for turn in problem.messages}
        shown |= {field: getattr(problem, field) for field in (*FIELDS, "instruction")}
        shown["extra"] = json.dumps(problem.extra, ensure_ascii=False) if problem.extra else ""
        print("", *(f"{printable(label):>11}  {printable(text)}" for label, text in shown.items() if text), sep="\n")
