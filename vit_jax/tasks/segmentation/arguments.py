"""The command line's options for a segmenter."""

import argparse
import functools

from vit_jax.tasks.common.arguments import add_option


def add_arguments(command: str, parser: argparse.ArgumentParser) -> None:
    if command not in ("evaluate", "predict"):
        return
    add = functools.partial(add_option, parser.add_argument_group("for a segmenter"))
    add("--window", "slide the training crop over the image, or pad it", choices=("slide", "whole"))
    add("--scales", "average over these sizes", type=factors, metavar="A,B")
    add("--flip", "average with the mirror image", action="store_true")
    if command == "evaluate":
        add("--ignore-label", "the value of unlabelled pixels, or None", type=_label, metavar="N")


def factors(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def _label(text: str) -> int | None:
    if text != "None" and not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, or None, not {text!r}")
    return None if text == "None" else int(text)
