"""The command line's options for a model that reads files. It imports nothing slow.

A task adds its own options in a file of this name in its folder.
"""

import argparse
from typing import Any

# The commands that take a model.
LOADING: tuple[str, ...] = (
    "evaluate",
    "predict",
    "embed",
    "search",
    "export",
    "analyze",
    "translate",
    "align",
    "compress",
)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def add_option(parser: Any, flag: str, help: str, *, to: str = "option", **more: Any) -> None:
    """If it is given, it goes to the predictor's method, or with `to="load"` to `load`."""
    dest = f"{to}.{flag.removeprefix('--').removeprefix(f'{to}.').replace('-', '_')}"
    parser.add_argument(flag, dest=dest, default=argparse.SUPPRESS, help=help, **more)


def add_columns(parser: argparse.ArgumentParser, *roles: str) -> None:
    for role in roles:
        text = f"a table's {role} column (default: as in training)"
        add_option(parser, f"--columns.{role}", text, to="columns", metavar="NAME")


def add_arguments(command: str, parser: argparse.ArgumentParser) -> None:
    if command == "evaluate":
        add_columns(parser, "file", "label", "split", "group")
        text = "in place of a head, let the K nearest training images vote"
        add_option(parser, "--neighbours", text, type=positive, metavar="K")
    if command in LOADING:
        text = "a new head; 0 also takes the backbone out of a model such as MAE or CLIP"
        add_option(parser, "--num-classes", text, to="load", type=int, metavar="N")
    for flag, form, text in (
        ("--resolution", "R", "384, or 256x384 (height x width)"),
        ("--labels", "A,B,C", "names for the model's classes, or a file with one on each line"),
        ("--position-resize", "HOW", "bilinear, bicubic or nearest (default: as the source does)"),
        ("--source-grid", "ROWSxCOLUMNS", "an .npz file's position grid, if it is not square"),
        ("--value-range", "BLACK,WHITE", "for images of over 8 bits (default: as in training)"),
    ):
        if command in LOADING:
            add_option(parser, flag, text, to="load", metavar=form)
