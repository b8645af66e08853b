"""Train, from scratch or from a checkpoint. The same command again resumes."""

import argparse
import json

import vit_jax


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", required=True, help="a name that `configs` lists, or FILE.py[:ARGUMENT]"
    )
    parser.add_argument("--workdir", required=True, help="the folder for checkpoints and logs")
    parser.epilog = "Set any field with --config.FIELD=VALUE, as in --config.batch=64."


def run(args: argparse.Namespace) -> None:
    print(json.dumps(vit_jax.train(args.config, args.workdir, **args.overrides)))
