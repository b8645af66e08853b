"""List the models, with parameters and multiply-adds at 224 px and 1000 classes.

A video model is counted on as many frames as its paper takes.
"""

import argparse
import json

import vit_jax


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these models")
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def run(args: argparse.Namespace) -> None:
    from vit_jax.models.common.registry import find_model
    from vit_jax.models.common.shapes import measure

    names = args.names or vit_jax.list_models()
    models = {find_model(name).name: vit_jax.create_model(name, dtype="float32") for name in names}
    sizes = ((name, measure(model)) for name, model in models.items())
    if args.json:
        print(json.dumps([{"name": name, **size._asdict()} for name, size in sizes]))
        return
    print(f"{'name':<32}{'parameters':>15}{'multiply-adds':>16}")
    for name, size in sizes:
        print(f"{name:<32}{size.params:>15,}{size.macs / 1e9:>15.1f}G", flush=True)
