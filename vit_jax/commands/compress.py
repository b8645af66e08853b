"""Remove a model's least important heads or round it to 8 bits, and show what that costs."""

import argparse
import json

import vit_jax
from vit_jax.commands import arguments
from vit_jax.tasks.common.arguments import add_option, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("out", metavar="OUT", help="a new folder")
    text = "the share of the attention heads to keep"
    add_option(parser, "--heads", text, type=float, metavar="SHARE")
    add_option(parser, "--int8", "store and multiply the weights in 8 bits", action="store_true")
    text = "measure speed and scores on it; its training split chooses the heads"
    add_option(parser, "--dataset", text, metavar="DATASET")
    text = "how many are read to choose the heads (default: 256)"
    add_option(parser, "--examples", text, type=positive, metavar="N")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    found = vit_jax.compress(arguments.load_source(args), args.out, **arguments.given(args))
    if args.json:
        return print(json.dumps(found))
    print(f"{'':<14}{'before':>14}{'after':>14}")
    for name, first in found["before"].items():
        form = ">14," if isinstance(first, int) else ">14.4f"
        print(f"{name:<14}{first:{form}}{found['after'][name]:{form}}")
