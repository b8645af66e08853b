"""Translate text: one output line for each input line."""

import argparse
import sys

from seq2seq.commands import arguments
from vit_jax.io.files import any_path
from vit_jax.io.text_files import decode_text, read_lines, split_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("file", nargs="?", default="-", metavar="FILE", help="default: stdin")
    arguments.add_decoding(parser)


def run(args: argparse.Namespace) -> None:
    if args.file != "-":
        texts = iter([read_lines(any_path(args.file))])
    else:
        # Someone who types gets each line's translation at once.
        chunks = sys.stdin.buffer if sys.stdin.isatty() else iter(sys.stdin.buffer.read, b"")
        texts = (split_lines(decode_text(chunk, "The standard input")) for chunk in chunks)
    translator = arguments.load_translator(args)
    for lines in texts:
        translations = translator.translate(lines, **arguments.decoding(args))
        sys.stdout.buffer.write("".join(f"{line}\n" for line in translations).encode())
        sys.stdout.buffer.flush()
