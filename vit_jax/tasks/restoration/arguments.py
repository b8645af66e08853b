"""The command line's options for a model that restores."""

import argparse

from vit_jax.tasks.common.arguments import add_option


def add_arguments(command: str, parser: argparse.ArgumentParser) -> None:
    if command in ("evaluate", "predict", "export"):
        add_option(
            parser, "--job", "for an IPT with several: one such as x3 or noise30", metavar="NAME"
        )
    if command == "predict":
        add_option(parser, "--reference", "for TTSR: a sharp photo of a like scene", metavar="FILE")
        text = "for STTN: what to fill, as one image, or a folder or video with one for each frame"
        add_option(parser, "--masks", text, metavar="PATH")
