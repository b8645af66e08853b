"""Measure sacreBLEU and chrF on parallel text, or a BERT's scores."""

import argparse
import json

import seq2seq
from seq2seq.commands import arguments
from vit_jax.commands.arguments import add_hosts, add_tfds_data_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--dataset", required=True, help="a folder, a file or tfds:NAME")
    parser.add_argument("--split", help="default: the one test split, or val")
    arguments.add_decoding(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_tfds_data_dir(parser)
    add_hosts(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax.hosts import show

    net = arguments.load_source(args)
    result = seq2seq.evaluate(
        net,
        args.dataset,
        split=args.split,
        tfds_data_dir=args.tfds_data_dir,
        **arguments.decoding(args),
    )
    if args.json:
        show(json.dumps(result))
        return
    if "bleu" not in result:
        for name, value in result.items():
            show(f"{name:<14}{value:.4f}" if isinstance(value, float) else f"{name:<14}{value}")
        return
    settings = ", ".join(f"{name} {value}" for name, value in result["decoding"].items())
    show(f"BLEU {result['bleu']:.2f}  {result['signature']}")
    show(f"chrF {result['chrf']:.2f}  {result['chrf_signature']}")
    show(f"{result['count']} sentences of {result['split']}; {settings}")
