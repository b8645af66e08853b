"""The command line's options for a model that makes images."""

import argparse

from vit_jax.tasks.common.arguments import add_option, positive


def add_arguments(command: str, parser: argparse.ArgumentParser) -> None:
    if command == "evaluate":
        text = "for a model that makes images: the model whose features give the Fréchet distance"
        add_option(parser, "--features", text, metavar="SOURCE")
    if command == "generate":
        add_option(
            parser,
            "--seed",
            "the same one gives the same images (default: 0)",
            type=int,
            metavar="N",
        )
        add_option(parser, "--label", "the class to show (default: any)", metavar="NAME")
        add_option(parser, "--text", "for a text-to-image model: what to show", metavar="TEXT")
        add_option(
            parser, "--temperature", "below 1, plainer images (default: 1)", type=float, metavar="T"
        )
        add_option(
            parser,
            "--top-k",
            "draw among so many tokens (default: all)",
            type=positive,
            metavar="K",
        )
        add_option(
            parser,
            "--rerank",
            "an image-text model that picks the best candidate",
            metavar="SOURCE",
        )
        add_option(parser, "--candidates", "for --rerank (default: 8)", type=positive, metavar="N")
