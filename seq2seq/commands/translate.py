"""Translate text: one output line for each input line."""

import argparse
import sys
from typing import Any

from vit_jax.commands import arguments
from vit_jax.core.errors import UserError
from vit_jax.io.files import any_path
from vit_jax.io.text_files import decode_text, read_lines, split_lines
from vit_jax.tasks.common.arguments import add_option, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("file", nargs="?", default="-", metavar="FILE", help="default: stdin")
    add_option(parser, "--batch", "does not change the result", type=positive, metavar="N")


def run(args: argparse.Namespace) -> None:
    if args.file != "-":
        texts = iter([read_lines(any_path(args.file))])
    else:
        # Someone who types gets each line's translation at once.
        chunks = sys.stdin.buffer if sys.stdin.isatty() else iter(sys.stdin.buffer.read, b"")
        texts = (split_lines(decode_text(chunk, "The standard input")) for chunk in chunks)
    translator = load_translator(args)
    for lines in texts:
        translations = translator.translate(lines, **arguments.given(args))
        sys.stdout.buffer.write("".join(f"{line}\n" for line in translations).encode())
        sys.stdout.buffer.flush()


def load_translator(args: argparse.Namespace) -> Any:
    if not hasattr(net := arguments.load_source(args), "translate"):
        raise UserError(
            f"{args.source} is a {net.description.model}, which does not translate. Use `predict`."
        )
    return net
