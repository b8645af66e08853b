"""Remove a model's least important attention heads, and show what that costs."""

import argparse
import json

import vit_jax
from vit_jax.commands import arguments
from vit_jax.tasks.common.arguments import add_option, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("out", metavar="OUT", help="a new folder")
    add_option(
        parser,
        "--heads",
        "the share of the heads to keep",
        type=float,
        required=True,
        metavar="SHARE",
    )
    add_option(
        parser,
        "--dataset",
        "its training split chooses the heads",
        required=True,
        metavar="DATASET",
    )
    add_option(
        parser,
        "--examples",
        "how many are read for that (default: 256)",
        type=positive,
        metavar="N",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    found = vit_jax.compress(arguments.load_source(args), args.out, **arguments.given(args))
    if args.json:
        return print(json.dumps(found))
    print(f"{'':<14}{'before':>14}{'after':>14}")
    for name, first in found["before"].items():
        form = ">14," if isinstance(first, int) else ">14.4f"
        print(f"{name:<14}{first:{form}}{found['after'][name]:{form}}")
