"""`flowbal compare`."""

import argparse
from pathlib import Path
from typing import Any

from flowbal.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("targets", nargs="+", metavar="TARGET", help="a recipe, a folder with runs, or key=value for every recipe")
    add("--vary", action="append", default=[], metavar="KEY=A,B", help="an axis of the grid; may be repeated")
    add("--seeds", metavar="0,1,2", help="training seeds (default: the recipe's)")
    add("--output", metavar="DIR", help="for the runs and report/ (default: runs/compare, or the one folder given)")
    add("--benchmarks", nargs="+", default=[], metavar="NAME", help="evaluate each finished run on these")
    add("--baseline", metavar="LABEL", help="a row's label, or a part of it (default: grpo, or else the first)")
    add("--threshold", type=float, metavar="0.5", help="count steps to this accuracy (default: halfway to the best)")


def run(args: argparse.Namespace) -> None:
    from flowbal.run.compare import compare

    overrides = [target for target in args.targets if "=" in target and not Path(target).exists()]
    vary = dict(map(_axis, args.vary))
    if len(vary) < len(args.vary):
        raise InputError("--vary names a key twice; give all its values at once, as in learner.lr=1e-6,3e-6")
    report = compare(
        *(target for target in args.targets if target not in overrides),
        vary=vary,
        seeds=[] if args.seeds is None else _axis(f"seed={args.seeds}")[1],
        overrides=overrides,
        output=args.output,
        benchmarks=[name for names in args.benchmarks for name in names.split(",")],
        baseline=args.baseline,
        threshold=args.threshold,
    )
    print(report)


def _axis(text: str) -> tuple[str, list[Any]]:
    from flowbal.recipe.loader import flatten, parse_override

    key, _, values = text.partition("=")
    if not key.strip() or not values.strip():
        raise InputError(f"{text!r} lists no values; write key=a,b, as in method.name=flowbalance,grpo")
    # As a YAML list, so that a value may itself be a list, a mapping or quoted text with commas.
    return flatten(parse_override(f"{key}=[{values}]")).popitem()
