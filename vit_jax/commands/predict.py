"""Run a model on files or texts, and print or write what it finds."""

import argparse
import inspect
import json

from vit_jax.commands import arguments
from vit_jax.core.errors import printable
from vit_jax.tasks.common.arguments import add_option, positive

TAKES_OTHER_OPTIONS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="files or folders, or texts")
    add_option(parser, "--top-k", "answers to show (default: 5)", type=positive, metavar="K")
    add_option(parser, "--out", "for files that it writes (default: predictions)", metavar="DIR")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each input")


def run(args: argparse.Namespace) -> None:
    net = arguments.load_source(args)
    options = net.accepted("predictions", arguments.given(args))
    if "out" in inspect.signature(net.predictions).parameters:
        options.setdefault("out", "predictions")
    for result in net.predictions(args.inputs, **options):
        lines = [json.dumps(result)] if args.json else map(printable, net.lines(result))
        print(*lines, sep="\n", flush=True)
