"""Write a model's weights for this package, Google's code, timm, transformers or StableHLO."""

import argparse

import vit_jax
from vit_jax.commands import arguments
from vit_jax.core.errors import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    arguments.add_export(parser, "native", "npz", "transformers", "stablehlo")
    parser.add_argument(
        "--approximate",
        action="store_true",
        help="write an npz although Google's code has another GELU or norm epsilon than the model",
    )


def run(args: argparse.Namespace) -> None:
    from vit_jax.weights.exporting import check_target

    check_target(args.out, args.format, overwrite=args.overwrite)
    options = dict(overwrite=args.overwrite, approximate=args.approximate)
    vit_jax.export(arguments.load_source(args), args.out, args.format, **options)
    print(printable(args.out))
