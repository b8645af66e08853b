"""Show how runs differ, and what each has scored."""

import argparse
import json

import vit_jax


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workdirs", nargs="+", metavar="WORKDIR", help="a run, or a folder of runs")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--report", metavar="DIR", help="write a page with curves to a new folder")


def run(args: argparse.Namespace) -> None:
    from vit_jax.api.comparing import aligned, table

    result = vit_jax.compare(args.workdirs, report=args.report)
    print(json.dumps(result) if args.json else "\n".join(aligned(table(result["runs"]))))
