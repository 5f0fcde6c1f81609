from argparse import ArgumentParser, Namespace


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder, or one of its checkpoints")
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder")
    parser.add_argument("--adapter", action="store_true", help="for LoRA: write the adapter, not the merged model")
    parser.add_argument("--base", metavar="MODEL", help="where the initial model is now, if it has moved")


def run(args: Namespace) -> None:
    from flowbal.run.export import export

    print(export(args.run, args.folder, merge=not args.adapter, base=args.base))
