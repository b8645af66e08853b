"""List the shipped configs, or print the fields of one."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG")


def run(args: argparse.Namespace) -> None:
    from vit_jax.api.configs import list_configs, load_config
    from vit_jax.training.workdir.launches import flat_fields

    if args.config:
        for field, value in flat_fields(load_config(args.config)).items():
            print(f"{field} = {value!r}")
    else:
        for name, summary in list_configs().items():
            print(f"{name:<28} {summary}")
