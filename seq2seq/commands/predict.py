"""With a BERT: fill in each [MASK], or classify."""

import argparse
import json
from collections.abc import Iterator, Mapping
from typing import Any

import seq2seq
from seq2seq.commands import arguments
from vit_jax.commands.arguments import positive
from vit_jax.core.errors import UserError, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("texts", nargs="+", metavar="TEXT")
    parser.add_argument("--pairs", action="store_true", help="take the texts two at a time")
    parser.add_argument("--top-k", type=positive, default=5, metavar="K")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each text")


def run(args: argparse.Namespace) -> None:
    net, texts = arguments.load_source(args), args.texts
    if not isinstance(net, seq2seq.TextEncoder):
        raise UserError(f"{args.source} is a translation model. Use `seq2seq translate`.")
    if args.pairs or net._description.reading.get("is_paired"):
        if len(texts) % 2:
            raise UserError(f"Pairs need an even number of texts, not {len(texts)}.")
        texts = list(zip(texts[::2], texts[1::2], strict=True))
    if net._description.targets:
        key, answers = "top" if net.labels else "value", net.classify(texts, args.top_k)
    else:
        key, answers = "masks", net.fill(texts, args.top_k)
    for text, answer in zip(texts, answers, strict=True):
        result = {"text": text, key: answer}
        print(*[json.dumps(result)] if args.json else map(printable, _lines(result)), sep="\n")


def _lines(result: Mapping[str, Any]) -> Iterator[str]:
    yield result["text"] if isinstance(result["text"], str) else " | ".join(result["text"])
    if "value" in result:
        yield f"  {result['value']:.4g}"
    for each in result.get("top", ()):
        yield f"  {each['probability']:6.1%}  {each['label']}"
    for top in result.get("masks", ()):
        yield "  " + ", ".join(f"{each['token']} {each['probability']:.1%}" for each in top)
