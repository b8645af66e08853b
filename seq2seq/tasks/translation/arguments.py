"""The command line's options for a translator."""

import argparse
import functools

from vit_jax.tasks.common.arguments import LOADING, add_columns, add_option, positive


def add_arguments(command: str, parser: argparse.ArgumentParser) -> None:
    if command == "evaluate":
        add_columns(parser, "source", "target", "split", "group")
    if command not in LOADING:
        return
    add = functools.partial(add_option, parser.add_argument_group("for a translator"))
    add("--average", "average the newest N checkpoints", to="load", type=positive, metavar="N")
    add("--beam", "1 is greedy search (default: 4)", type=positive, metavar="N")
    if command in ("translate", "evaluate"):
        add("--alpha", "the length penalty (default: 0.6)", type=float, metavar="X")
