"""The command line's options for a BERT."""

import argparse

from vit_jax.tasks.common.arguments import add_columns, add_option


def add_arguments(command: str, parser: argparse.ArgumentParser) -> None:
    if command == "evaluate":
        add_columns(parser, "label")
    if command == "predict":
        add_option(parser, "--pairs", "take the texts two at a time", action="store_true")
