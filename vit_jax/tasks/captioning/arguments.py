"""The command line's options for a model that writes captions."""

import argparse

from vit_jax.tasks.common.arguments import add_option, positive


def add_arguments(command: str, parser: argparse.ArgumentParser) -> None:
    if command in ("evaluate", "predict"):
        text = "for a model that writes captions: 1 is greedy search (default: 4)"
        add_option(parser, "--beam", text, type=positive, metavar="N")
