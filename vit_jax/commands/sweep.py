"""Train every combination of some fields' values, and pick the best. The same command resumes."""

import argparse
import json
import re

import vit_jax
from vit_jax.commands import arguments
from vit_jax.core.errors import UserError, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    parser.add_argument("--workdir", required=True, help="the folder for the trials' workdirs")
    text = "the values to try for a field; put a value that is a list in brackets"
    parser.add_argument("--grid", action="append", required=True, metavar="FIELD=A,B", help=text)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments.add_hosts(parser)


def run(args: argparse.Namespace) -> None:
    from vit_jax.api.comparing import aligned
    from vit_jax.runtime.hosts import show

    result = vit_jax.sweep(args.config, args.workdir, _grid(args.grid), **args.overrides)
    lines = [[*result["trials"][0]["fields"], result["metric"]]]
    for trial in result["trials"]:
        score = "diverged" if trial["diverged"] else f"{trial['score']:.4f}"
        lines.append([*map(str, trial["fields"].values()), score])
    words = [*aligned(lines), f"Best by validation: {printable(result['best'])}"]
    show(json.dumps(result) if args.json else "\n".join(words))


def _grid(flags: list[str]) -> dict[str, list[str]]:
    grid = {}
    for flag in flags:
        field, _, text = flag.partition("=")
        values = [each.strip() for each in re.split(r",(?![^()\[\]]*[)\]])", text)]
        if not (field and all(values)):
            raise UserError(f"--grid takes FIELD=A,B, as in base_lr=1e-4,3e-4, not {flag!r}.")
        if (field := field.removeprefix("config.")) in grid:
            raise UserError(f"The grid names {field} twice. Give all its values at once.")
        grid[field] = values
    return grid
