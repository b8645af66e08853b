"""Measure sacreBLEU and chrF on parallel text, or a BERT's scores."""

import argparse
import json

import seq2seq
from seq2seq.commands import arguments
from vit_jax.commands.arguments import add_evaluation, add_hosts, add_tfds_data_dir, given_columns
from vit_jax.commands.evaluate import seen_in_words
from vit_jax.core.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--dataset", required=True, help="a folder, a file or tfds:NAME")
    parser.add_argument("--split", help="default: the one test split, or val")
    arguments.add_decoding(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_evaluation(parser, "source", "target", "label", "split", "group")
    add_tfds_data_dir(parser)
    add_hosts(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax.runtime.hosts import show

    net = arguments.load_source(args)
    result = seq2seq.evaluate(
        net,
        args.dataset,
        split=args.split,
        tfds_data_dir=args.tfds_data_dir,
        include_seen=args.include_seen,
        columns=given_columns(args),
        **arguments.decoding(args),
    )
    if args.json:
        show(json.dumps(result))
        return
    if "bleu" not in result:
        for name, value in result.items():
            shown = f"{value:.4f}" if isinstance(value, float) else printable(str(value))
            show(f"{name:<14}{'unknown' if value is None else shown}")
        return
    settings = ", ".join(f"{name} {value}" for name, value in result["decoding"].items())
    show(f"BLEU {result['bleu']:.2f}  {result['signature']}")
    show(f"chrF {result['chrf']:.2f}  {result['chrf_signature']}")
    seen = seen_in_words(result["seen"], args.include_seen)
    show(f"{result['count']} sentences of {printable(result['split'])}; {settings}{seen}")
