"""Write a model's features of files or texts to an .npz file."""

import argparse

from vit_jax.commands import arguments
from vit_jax.core.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="files or folders, or texts")
    parser.add_argument("--out", required=True, metavar="FILE.npz", help="a new file")


def run(args: argparse.Namespace) -> None:
    from vit_jax.api.searching import check_target, write_embeddings

    check_target(args.out)
    count, width = write_embeddings(arguments.load_source(args), args.inputs, args.out)
    print(f"Wrote {count:,} embeddings of width {width:,} to {printable(args.out)}.")
