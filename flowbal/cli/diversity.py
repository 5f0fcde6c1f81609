"""`flowbal diversity`."""

import argparse
import json
from dataclasses import asdict

from flowbal.errors import RunError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "targets",
        nargs="+",
        metavar="TARGET",
        help="a run, an evaluation folder or a result file; the first is the baseline",
    )
    add(
        "--endpoint",
        required=True,
        metavar="URL",
        help="an OpenAI-compatible server; its key comes from OPENAI_API_KEY",
    )
    add("--model", required=True, help="the judge's name on that server")
    add("--benchmark", metavar="NAME", help="which set to judge, if several have more than one response a problem")
    add("--seed", type=int, help="which sampling seed to judge (default: the lowest)")
    add("--temperature", type=float, default=0.0, help="the judge's (default: %(default)s)")
    add("--concurrency", type=int, default=8, help="requests at once (default: %(default)s)")
    add("--cache", metavar="DIR", help="where replies are kept (default: ~/.cache/flowbal/judge)")
    add("--json", action="store_true", help="print the figures and every response's cluster as JSON")


def run(args: argparse.Namespace) -> None:
    from flowbal.evaluation.diversity import diversity

    options = ("endpoint", "model", "benchmark", "seed", "temperature", "concurrency", "cache")
    report = diversity(*args.targets, **{name: getattr(args, name) for name in options})
    print(json.dumps(asdict(report), indent=2) if args.json else report)
    if missing := sum(len(target.unjudged) for target in report.targets):
        raise RunError(f"problems that could not be judged: {missing}; the same command asks again for just those")
