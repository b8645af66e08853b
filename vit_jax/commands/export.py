"""Write a model's weights for this package, Google's code, timm, transformers or StableHLO."""

import argparse

import vit_jax
from vit_jax.commands import arguments
from vit_jax.log import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    arguments.add_export(parser, "native", "npz", "transformers", "stablehlo")


def run(args: argparse.Namespace) -> None:
    from vit_jax.weights.exporting import check_target

    check_target(args.out, args.format, overwrite=args.overwrite)
    vit_jax.export(arguments.load_source(args), args.out, args.format, overwrite=args.overwrite)
    print(printable(args.out))
