"""Average the weights of several fine-tunings of one model."""

import argparse
import json

import vit_jax
from vit_jax.commands import arguments
from vit_jax.core.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help="workdirs or checkpoints")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder, then a SOURCE")
    parser.add_argument(
        "--greedy", action="store_true", help="keep only the sources that do not lower the score"
    )
    parser.add_argument("--dataset", help="to score the sources and the soup on")
    parser.add_argument("--split", help="default: val, or the holdout of unsplit data")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments.add_tfds_data_dir(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax.runtime.compiling import keep_compiled

    keep_compiled()
    options = dict(greedy=args.greedy, dataset=args.dataset, split=args.split)
    result = vit_jax.soup(args.sources, args.out, **options, **arguments.given(args))
    if args.json:
        print(json.dumps(result))
        return
    rows = [("kept" if x["kept"] else "left out", x["source"], x) for x in result["ingredients"]]
    for verdict, name, scored in [*rows, ("soup", result["out"], result)]:
        score = f"{result['metric']} {scored['score']:7.2%}  " if "score" in scored else ""
        print(f"{verdict:<10}{score}{printable(name)}")
