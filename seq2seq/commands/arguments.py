"""Arguments that several commands share."""

import argparse
from typing import Any

import seq2seq
from vit_jax.commands.arguments import positive
from vit_jax.core.errors import UserError


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a workdir, checkpoint or export, or a BERT's folder or hub name",
    )
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "auto"))


def add_search(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--average", type=positive, default=1, metavar="N", help="average the newest N checkpoints"
    )
    parser.add_argument("--beam", type=positive, default=4, help="1 is greedy (default: 4)")


def load_source(args: argparse.Namespace) -> Any:
    from vit_jax.runtime.compiling import keep_compiled

    keep_compiled()
    return seq2seq.load(args.source, average=getattr(args, "average", 1), dtype=args.dtype)


def load_translator(args: argparse.Namespace) -> "seq2seq.Translator":
    if not isinstance(net := load_source(args), seq2seq.Translator):
        raise UserError(
            f"{args.source} is a BERT, which does not translate. Use `seq2seq predict`."
        )
    return net


def add_decoding(parser: argparse.ArgumentParser) -> None:
    add_search(parser)
    parser.add_argument("--alpha", type=float, default=0.6, help="length penalty (default: 0.6)")
    parser.add_argument("--batch", type=positive, metavar="N")


def decoding(args: argparse.Namespace) -> dict[str, Any]:
    return dict(beam=args.beam, alpha=args.alpha, batch=args.batch)
