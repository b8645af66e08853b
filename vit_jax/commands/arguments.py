"""Arguments that several commands share."""

import argparse
import importlib
from typing import TYPE_CHECKING, Any

import vit_jax
from vit_jax.core.errors import UserError
from vit_jax.io.files import local_path, run_python_file

if TYPE_CHECKING:
    from vit_jax.weights import Pretrained

_OVERRIDE = "--config."


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def add_source(parser: argparse.ArgumentParser, *, several: bool = False) -> None:
    parser.add_argument(
        "sources" if several else "source",
        nargs="+" if several else None,
        metavar="SOURCE",
        help="a workdir, checkpoint, export, .npz file, transformers or timm folder, or hub name",
    )
    parser.add_argument("--resolution", metavar="R", help="384, or 256x384 (height x width)")
    parser.add_argument(
        "--labels",
        metavar="A,B,C",
        help="names for the model's classes, in its order; or a text file with one on each line",
    )
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "auto"))
    parser.add_argument(
        "--position-resize",
        choices=("bilinear", "bicubic", "nearest"),
        help="how to interpolate the positions (default: as the source's own code does)",
    )
    parser.add_argument(
        "--source-grid", metavar="ROWSxCOLUMNS", help="an .npz file's position grid, if not square"
    )
    parser.add_argument(
        "--value-range",
        metavar="BLACK,WHITE",
        help="for images of over 8 bits, such as 0,4095 (default: as in training)",
    )
    group = parser.add_argument_group("for a video model (default: as in training)")
    group.add_argument("--frames", type=positive, metavar="N", help="in a clip")
    group.add_argument("--stride", type=int, metavar="N", help="0 spreads a clip over the video")
    group.add_argument("--views", metavar="CLIPSxCROPS", help="to average over, such as 4x3")


def load_source(args: argparse.Namespace, source: str | None = None) -> "Pretrained":
    from vit_jax.runtime.compiling import keep_compiled

    keep_compiled()
    options = {"position_resize": args.position_resize} if args.position_resize else {}
    return vit_jax.load(
        args.source if source is None else source,
        resolution=args.resolution,
        labels=args.labels,
        dtype=args.dtype,
        source_grid=args.source_grid,
        frames=args.frames,
        stride=args.stride,
        views=args.views,
        value_range=args.value_range,
        **options,
    )


def add_views(parser: argparse.ArgumentParser) -> Any:
    """Gives the group of a segmenter's options."""

    def factors(text: str) -> list[float]:
        return [float(part) for part in text.split(",")]

    group = parser.add_argument_group("for a segmenter")
    group.add_argument(
        "--window",
        choices=("slide", "whole"),
        help="slide the training crop over the image, or pad it (default: as in training)",
    )
    group.add_argument("--scales", type=factors, metavar="A,B", help="average over these sizes")
    group.add_argument("--flip", action="store_true", help="average with the mirror image")
    return group


def add_export(parser: argparse.ArgumentParser, *formats: str) -> None:
    parser.add_argument("out", metavar="OUT", help="a new folder; for npz, a new file")
    parser.add_argument(
        "--format", default="native", help=f"{', '.join(formats)} (default: native)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", required=True, help="a name that `configs` lists, or FILE.py[:ARGUMENT]"
    )
    parser.epilog = "Set any field with --config.FIELD=VALUE, as in --config.batch=64."


def add_evaluation(parser: argparse.ArgumentParser, *roles: str) -> None:
    """`roles` are those that a table's columns can have."""
    parser.add_argument(
        "--include-seen",
        action="store_true",
        help="also score the examples that the model was trained on",
    )
    group = parser.add_argument_group("for a table (default: as in training, or by its contents)")
    for role in roles:
        group.add_argument(f"--columns.{role}", metavar="NAME")


def given_columns(args: argparse.Namespace) -> dict[str, str]:
    named = ((name.partition("."), value) for name, value in vars(args).items() if value)
    return {role: value for (group, _, role), value in named if group == "columns"}


def add_tfds_data_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tfds-data-dir", metavar="DIR", help="default: $TFDS_DATA_DIR, or ~/tensorflow_datasets"
    )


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
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="FILE_OR_MODULE",
        help="Python code to run first, which registers your own models or tasks",
    )


def run_imports(args: argparse.Namespace) -> None:
    for name in args.imports:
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
