"""The `flowbal` command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

import argparse
import importlib
import logging
import os
import sys

from flowbal.errors import InputError, RunError

COMMANDS = {
    "train": "train a recipe; the same command again resumes",
    "plan": "show a recipe's placement, memory and step time; starts nothing",
    "check": "a short self-test of a recipe on your cluster",
    "eval": "evaluate a run, a checkpoint or any model on benchmarks",
    "compare": "train a grid of recipes and seeds, and report on the runs",
    "diversity": "judge how many solution strategies a model uses",
    "diagnose": "exact diagnostics of FlowBalance's target distribution",
    "export": "write a checkpoint as a Hugging Face model",
    "data": "show how a data set is read",
    "grade": "grade a file of responses",
    "schema": "print the recipes' JSON schema, for completion in editors",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="flowbal", description="RL post-training of language models.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    # Only the chosen command is imported, which keeps --help and errors instant.
    name = parser.parse_args(argv[:1]).command
    command = importlib.import_module(f"flowbal.cli.{name}")
    parser = argparse.ArgumentParser(prog=f"flowbal {name}", description=COMMANDS[name])
    command.configure(parser)
    args = parser.parse_intermixed_args(argv[1:])

    log = logging.getLogger("flowbal")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    try:
        command.run(args)
    except (InputError, RunError) as error:
        print(f"flowbal: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as stop:
        print(f"flowbal: {str(stop) or 'interrupted'}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as in `flowbal data --json | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
