"""Show how a data set is understood: its layout, columns, splits, classes and copies."""

import argparse
import functools

from vit_jax.commands.inspect import add_arguments, run_with

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> None:
    from seq2seq.inspecting import usual_recipe

    run_with(args, functools.partial(usual_recipe, fields=args.overrides))
