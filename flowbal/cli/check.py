from argparse import Namespace

from flowbal.cli.train import configure

__all__ = ["configure", "run"]


def run(args: Namespace) -> None:
    from flowbal.run.check import check

    check(args.recipe, *args.overrides)
