from argparse import ArgumentParser, Namespace


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("target", metavar="RUN_OR_MODEL", help="a run, a checkpoint, a model's folder or a hub id")
    parser.add_argument(
        "words",
        nargs="*",
        metavar="BENCHMARK|key=value",
        help="aime24, a file or aime24=FILE (by default the run's own sets); overrides, as in eval.temperature=1",
    )
    parser.add_argument("--seeds", type=seeds, default="0,1,2,3,4", help="sampling seeds (default: %(default)s)")
    parser.add_argument("--samples", type=int, help="responses for each problem and seed, for pass@k")
    parser.add_argument("--output", metavar="DIR", help="where responses are kept (default: in the run, or runs/eval)")


def seeds(text: str) -> list[int]:
    return [int(seed) for seed in text.split(",")]


def run(args: Namespace) -> None:
    from flowbal.evaluation.results import format_summaries
    from flowbal.recipe.schema import Recipe
    from flowbal.run.evaluate import evaluate

    overrides = [word for word in args.words if "=" in word and word.split("=")[0].split(".")[0] in Recipe.model_fields]
    benchmarks = [word for word in args.words if word not in overrides]
    options = {"seeds": args.seeds, "samples": args.samples, "output": args.output, "overrides": overrides}
    print(format_summaries(evaluate(args.target, benchmarks, **options)))
