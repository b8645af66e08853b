"""The command line's options for a detector."""

import argparse
import functools

from vit_jax.tasks.common.arguments import add_option


def add_arguments(command: str, parser: argparse.ArgumentParser) -> None:
    if command not in ("evaluate", "predict"):
        return
    add = functools.partial(add_option, parser.add_argument_group("for a detector"))
    add("--threshold", "the least score to show (default: 0.5)", type=float, metavar="SCORE")
    if command == "evaluate":
        text = "how a table gives a box: xyxy, xywh, cxcywh or yxyx"
        add("--columns.box", text, to="columns", metavar="FORM")
        text = "whether boxes were drawn on a photo upright, or as it is stored"
        add("--columns.frame", text, to="columns", choices=("upright", "stored"))
    else:
        add("--crop", "for UP-DETR: the picture to find in each input", metavar="FILE")
