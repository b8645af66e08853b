"""Translate a sentence, and draw where the model looked as a heat map."""

import argparse

from seq2seq.commands.translate import load_translator
from vit_jax.commands import arguments
from vit_jax.core.errors import UserError, check_choice
from vit_jax.io.files import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("sentence", metavar="TEXT")
    parser.add_argument("--out", required=True, help="a new .png, .pdf or .svg file")
    parser.add_argument("--translation", metavar="TEXT", help="default: the model's own")


def run(args: argparse.Namespace) -> None:
    out = local_path(args.out)
    check_choice("file type", out.suffix.lower(), (".png", ".pdf", ".svg"))
    if out.exists():
        raise UserError(f"{out} exists. Name a new file.")
    if not out.parent.is_dir():
        raise UserError(f"There is no folder {out.parent}.")
    net = load_translator(args)
    alignment = net.align(args.sentence, args.translation, **arguments.given(args))
    alignment.plot().savefig(out)
    print(alignment.translation)
