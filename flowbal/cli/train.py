from argparse import ArgumentParser, Namespace

from flowbal.recipe.loader import shipped_recipes


def configure(parser: ArgumentParser) -> None:
    parser.epilog = f"Shipped recipes: {', '.join(shipped_recipes())}."
    parser.add_argument("recipe", metavar="RECIPE", help="a YAML file, or a shipped recipe such as quickstart")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="as in learner.lr=1e-6")


def run(args: Namespace) -> None:
    from flowbal.run.train import train

    train(args.recipe, *args.overrides)
