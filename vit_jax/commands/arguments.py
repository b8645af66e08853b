"""Arguments that several commands share."""

import argparse
import ast
import contextlib
import importlib.util
import pkgutil
from typing import Any

import vit_jax
from vit_jax.core.errors import UserError
from vit_jax.io.files import local_path, run_python_file
from vit_jax.tasks.common.arguments import add_option, positive

_OVERRIDE = "--config."


def add_source(parser: argparse.ArgumentParser, *, several: bool = False) -> None:
    kinds = "a workdir, checkpoint, export, .npz file, transformers or timm folder, or hub name"
    name, count = ("sources", "+") if several else ("source", None)
    parser.add_argument(name, nargs=count, metavar="SOURCE", help=kinds)
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "auto"))


def load_source(args: argparse.Namespace, source: str | None = None) -> Any:
    from vit_jax.runtime.compiling import keep_compiled

    keep_compiled()
    return vit_jax.load(source or args.source, dtype=args.dtype, **given(args, "load"))


def given(args: argparse.Namespace, to: str = "option") -> dict[str, Any]:
    """What the user has set of the options that `add_option` made."""
    named = ((name.partition("."), value) for name, value in vars(args).items())
    return {name: value for (group, _, name), value in named if group == to}


def add_task_options(package: str, command: str, parser: argparse.ArgumentParser) -> None:
    folders = pkgutil.iter_modules(importlib.import_module(f"{package}.tasks").__path__)
    for name in (f"{package}.tasks.{folder.name}.arguments" for folder in folders if folder.ispkg):
        if importlib.util.find_spec(name):
            importlib.import_module(name).add_arguments(command, parser)


def take_other_options(args: argparse.Namespace, words: list[str]) -> None:
    """A user's own predictor gets each `--NAME=VALUE` that the parser does not know."""
    for word in words:
        flag, equals, value = word.partition("=")
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value)
        vars(args)[f"option.{flag.lstrip('-').replace('-', '_')}"] = value if equals else True


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", required=True, help="a name that `configs` lists, or FILE.py[:ARGUMENT]"
    )
    parser.epilog = "Set any field with --config.FIELD=VALUE, as in --config.batch=64."


def add_tfds_data_dir(parser: argparse.ArgumentParser) -> None:
    text = "default: $TFDS_DATA_DIR, or ~/tensorflow_datasets"
    add_option(parser, "--tfds-data-dir", text, metavar="DIR")


def add_hosts(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts (found by themselves on TPU VMs and in Slurm)")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="host 0 and a free port on it")
    group.add_argument("--num-hosts", type=positive, metavar="N")
    group.add_argument("--host-id", type=int, metavar="I", help="this host's number, from 0")


def connect_hosts(args: argparse.Namespace) -> None:
    if "coordinator" in args:
        from vit_jax.runtime import hosts

        hosts.connect(args.coordinator, args.num_hosts, args.host_id)


def add_imports(parser: argparse.ArgumentParser) -> None:
    text = "a Python file or module to run first, which registers your own models or tasks"
    parser.add_argument("--import", dest="imports", action="append", metavar="CODE", help=text)


def run_imports(args: argparse.Namespace) -> None:
    for name in args.imports or ():
        if name.endswith(".py"):
            run_python_file(local_path(name))
            continue
        if not all(part.isidentifier() for part in name.split(".")):
            raise UserError(f"--import takes a .py file or a module's name, not {name!r}.")
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            raise UserError(
                f"Cannot import {name}: {error}. Give a .py file by its path."
            ) from error


def split_overrides(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """Takes `--config.FIELD=VALUE` and `--config.FIELD VALUE` out of the arguments."""
    rest, overrides = [], {}
    remaining = iter(argv)
    for argument in remaining:
        if not argument.startswith(_OVERRIDE):
            rest.append(argument)
            continue
        field, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
        if not equals and (value := next(remaining, "--")).startswith("--"):
            raise UserError(f"{argument} needs a value, as in {argument}=VALUE.")
        overrides[field] = value
    return rest, overrides
