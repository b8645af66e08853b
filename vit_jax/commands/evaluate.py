"""Measure a model's accuracy on a data set."""

import argparse
import json
import math

import vit_jax
from vit_jax.commands import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--dataset", required=True, help="a folder, a CSV, tfds:NAME or `digits`")
    parser.add_argument("--split", help="train, val, test, holdout or all (default: test, or val)")
    parser.add_argument("--batch", type=arguments.positive, metavar="N")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments.add_tfds_data_dir(parser)
    arguments.add_hosts(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax.hosts import show

    net = arguments.load_source(args)
    result = vit_jax.evaluate(
        net, args.dataset, split=args.split, tfds_data_dir=args.tfds_data_dir, batch=args.batch
    )
    if args.json:
        show(json.dumps({name: x if math.isfinite(x) else None for name, x in result.items()}))
    else:
        accuracy, count = result["accuracy"], result["count"]
        right = round(accuracy * count)
        show(f"accuracy {accuracy:.2%} ({right} of {count}), loss {result['loss']:.4f}")
