"""Runs a program of subcommands, and turns a user's mistake into a short message."""

import argparse
import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from types import ModuleType

import vit_jax
from vit_jax.commands import arguments, orbax_noise
from vit_jax.core.errors import TrainingDiverged, UserError, printable_lines, unknown
from vit_jax.core.log import log
from vit_jax.runtime.allocator import restart_for_huge_pages, reuse_freed_memory


def commands(package: str, names: str) -> dict[str, ModuleType]:
    return {name: importlib.import_module(f"{package}.commands.{name}") for name in names.split()}


def run(
    name: str, description: str, commands: Mapping[str, ModuleType], argv: Sequence[str] | None
) -> int:
    """The exit status: 2 for a mistake in the input, 1 for a diverged run or a failed check."""
    if argv is None and "jax" not in sys.modules:  # A command, and not a call from a program.
        restart_for_huge_pages()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For names that the locale cannot spell.
    gc.set_threshold(50_000)  # Importing and tracing make many objects, and little garbage.
    orbax_noise.hush()
    parser = argparse.ArgumentParser(name, description=description)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning(message)
            args = parse(parser, commands, list(sys.argv[1:] if argv is None else argv))
            reuse_freed_memory()
            arguments.connect_hosts(args)  # Before any user's code can start jax.
            arguments.run_imports(args)
            return commands[args.command].run(args) or 0
    except (UserError, TrainingDiverged, PermissionError) as error:
        print(printable_lines(f"Error: {error}"), file=sys.stderr)
        return 1 if isinstance(error, TrainingDiverged) else 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # As in `vit-jax predict ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def parse(
    parser: argparse.ArgumentParser, commands: Mapping[str, ModuleType], argv: list[str]
) -> argparse.Namespace:
    if argv and argv[0].startswith(("--config", "--workdir", "--import")):
        argv.insert(0, "train")
    if argv and argv[0] not in (*commands, "-h", "--help", "--version"):
        raise unknown("command", argv[0], commands)
    parser.add_argument("--version", action="version", version=vit_jax.__version__)
    package = parser.prog.replace("-", "_")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in commands.items():
        subparser = subparsers.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(subparser)
        arguments.add_task_options(package, name, subparser)
        arguments.add_imports(subparser)

    overrides: dict[str, str] = {}
    if argv[:1] in (["train"], ["sweep"], ["plan"], ["inspect"]):
        argv, overrides = arguments.split_overrides(argv)
    if not argv or argv[0] not in commands:
        parser.parse_args(argv)  # Prints the help, the version or the usage, and exits.
    # Intermixed, so that an option may stand between two positional arguments.
    args, others = subparsers.choices[argv[0]].parse_known_intermixed_args(argv[1:])
    takes_others = hasattr(commands[argv[0]], "TAKES_OTHER_OPTIONS")
    if strange := [word for word in others if not (takes_others and word.startswith("--"))]:
        subparsers.choices[argv[0]].error(f"unrecognized arguments: {' '.join(strange)}")
    arguments.take_other_options(args, others)
    args.command, args.overrides, args.package = argv[0], overrides, package
    return args
