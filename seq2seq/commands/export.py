"""Write a model's weights for this package, for transformers or as StableHLO."""

import argparse

import seq2seq
from seq2seq.commands import arguments
from vit_jax.commands.arguments import add_export
from vit_jax.core.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    add_export(parser, "native", "transformers", "stablehlo")
    arguments.add_search(parser)


def run(args: argparse.Namespace) -> None:
    from seq2seq.exporting import check_target

    check_target(args.out, args.format, overwrite=args.overwrite)
    net = arguments.load_source(args)
    seq2seq.export(net, args.out, args.format, beam=args.beam, overwrite=args.overwrite)
    print(printable(args.out))
