"""Train, from scratch or from a checkpoint. The same command again resumes."""

import argparse
import json

import vit_jax
from vit_jax.commands import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    parser.add_argument("--workdir", required=True, help="the folder for checkpoints and logs")
    arguments.add_hosts(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax.runtime.hosts import show

    show(json.dumps(vit_jax.train(args.config, args.workdir, **args.overrides)))
