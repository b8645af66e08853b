"""Name what images show."""

import argparse
import json

from vit_jax.commands import arguments
from vit_jax.log import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("paths", nargs="+", metavar="FILE_OR_FOLDER")
    parser.add_argument("--top-k", type=arguments.positive, default=5, metavar="K")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each image")


def run(args: argparse.Namespace) -> None:
    from vit_jax.tasks.prediction import expand, predict

    files = expand(args.paths)
    for result in predict(arguments.load_source(args), files, args.top_k):
        if args.json:
            print(json.dumps(result), flush=True)
        else:
            lines = [f"  {each['probability']:6.1%}  {each['label']}" for each in result["top"]]
            print(*map(printable, [result["file"], *lines]), sep="\n", flush=True)
