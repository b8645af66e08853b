"""Measure sacreBLEU and chrF on parallel text."""

import argparse
import json

import seq2seq
from seq2seq.commands import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--dataset", required=True, help="a folder of parallel text, or a TSV")
    parser.add_argument("--split", help="default: the one test split, or val")
    arguments.add_decoding(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    translator = arguments.load_source(args)
    result = seq2seq.evaluate(
        translator, args.dataset, split=args.split, **arguments.decoding(args)
    )
    if args.json:
        print(json.dumps(result))
        return
    settings = ", ".join(f"{name} {value}" for name, value in result["decoding"].items())
    print(f"BLEU {result['bleu']:.2f}  {result['signature']}")
    print(f"chrF {result['chrf']:.2f}  {result['chrf_signature']}")
    print(f"{result['count']} sentences of {result['split']}; {settings}")
