"""`flowbal diagnose`: exact diagnostics on response spaces that can be listed."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    # An option that is left out takes its default from `diagnose`.
    parser.argument_default = argparse.SUPPRESS
    parser.add_argument("--output-dir", default="runs/diagnostics", help="for the pictures and JSON (%(default)s)")
    parser.add_argument("--steps", type=int, help="training steps of each small policy")
    parser.add_argument("--seeds", type=int, help="runs of each method on sampled groups")


def run(args: argparse.Namespace) -> None:
    from flowbal.diagnostics.report import diagnose, summarise

    print(summarise(diagnose(**vars(args))))
    print(f"\nThe pictures and diagnostics.json are in {args.output_dir}")
