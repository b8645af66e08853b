"""Show how a data set is understood: its layout, splits, classes, copies and unreadable files."""

import argparse
import json

from vit_jax.core.errors import UserError
from vit_jax.io.files import any_path
from vit_jax.io.publishing import check_free, publish


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", metavar="DATASET", help="as for `train`")
    parser.add_argument("--config", help="read it as this config does (default: by its files)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--report", metavar="DIR", help="write a page with samples to this folder")
    parser.epilog = "Set any field with --config.FIELD=VALUE, as in --config.columns.label=species."


def run(args: argparse.Namespace) -> None:
    from vit_jax.api.launching import inspect, usual_recipe
    from vit_jax.data.report import page

    if "dataset" in args.overrides:
        raise UserError("Name the data set once, as in `inspect DATASET`.")
    if args.report:
        check_free(any_path(args.report), overwrite=True, only="index.html")
    config = args.config or usual_recipe(args.package, args.dataset, args.overrides)
    found = inspect(config, dataset=args.dataset, **args.overrides)
    print(json.dumps(found.to_json()) if args.json else "\n".join(found.lines()))
    if args.report:
        publish(any_path(args.report), {"index.html": page(found)}, overwrite=True)
