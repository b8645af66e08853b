"""Score a model on a data set."""

import argparse
import functools
import json

import vit_jax
from vit_jax.commands import arguments
from vit_jax.core.errors import printable
from vit_jax.io.files import as_json
from vit_jax.tasks.common.arguments import add_option, positive

TAKES_OTHER_OPTIONS = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--dataset", required=True, help="a folder, a file, tfds:NAME or `digits`")
    add = functools.partial(add_option, parser)
    add("--split", "train, val, test, holdout or all (default: test, or val)", metavar="NAME")
    add("--batch", "does not change the result", type=positive, metavar="N")
    add("--include-seen", "also score what the model was trained on", action="store_true")
    add("--report", "write a page on the mistakes to this new folder", metavar="DIR")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments.add_tfds_data_dir(parser)
    arguments.add_hosts(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax.runtime.hosts import show

    net, options = arguments.load_source(args), arguments.given(args)
    options["columns"] = arguments.given(args, "columns") or None
    result = vit_jax.evaluate(net, args.dataset, **options)
    lines = [json.dumps(as_json(result))] if args.json else [*map(printable, net.summary(result))]
    if result.get("seen") and not args.json:
        fate = "are scored too" if options.get("include_seen") else "are left out"
        lines.append(f"{result['seen']:,} examples that the model was trained on {fate}")
    show("\n".join(lines))
