from argparse import ArgumentParser, Namespace

from flowbal.cli import train
from flowbal.errors import InputError
from flowbal.run.hardware import GPUS
from flowbal.run.plan import plan


def configure(parser: ArgumentParser) -> None:
    train.configure(parser)
    parser.add_argument("--gpus", type=int, help="in all; by default this machine's, or what the recipe asks for")
    parser.add_argument("--gpus-per-node", type=int, default=8, metavar="GPUS", help="by default 8")
    parser.add_argument("--gpu", type=str.lower, choices=GPUS, help="by default this machine's, or h100")
    parser.add_argument("--gpu-memory", type=float, metavar="GB", help="of one GPU")


def run(args: Namespace) -> None:
    cluster = {option: getattr(args, option) for option in ("gpus", "gpus_per_node", "gpu", "gpu_memory")}
    found = plan(args.recipe, *args.overrides, **cluster)
    print(found, flush=True)
    if refusal := found.refusal():
        raise InputError(refusal)
