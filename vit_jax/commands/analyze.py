"""Look inside a model, and write a labelled figure and its numbers."""

import argparse
import inspect
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vit_jax.commands import arguments
from vit_jax.core.errors import UserError, check_choice, printable
from vit_jax.io.files import any_path, replace_bytes, replace_text, writing_to
from vit_jax.tasks.common.arguments import positive

# Each kind's function in `vit_jax.analysis`, and what it shows.
KINDS = {
    "attention": ("attention_maps", "each head's map and the rollout, over photos"),
    "distance": ("attention_distance", "how far each head looks"),
    "positions": ("position_similarity", "the similarity of the position embeddings"),
    "filters": ("patch_filters", "the principal components of the patch filters"),
    "cka": ("cka", "how alike the layers of one model are, or of two"),
    "receptive-field": ("receptive_fields", "the pixels that each layer depends on"),
    "hessian": ("hessian_eigenvalue", "the top eigenvalue of the loss's Hessian"),
    "ntk": ("ntk_spectrum", "the condition number of the neural tangent kernel"),
    "landscape": ("loss_landscape", "the loss around the weights"),
    "robustness": ("robustness", "accuracy under noise, blur, JPEG and pixel permutation"),
    "imagenet-c": ("imagenet_c", "accuracy on an ImageNet-C folder"),
}
_OPTIONS = ("count", "split", "batch", "layer", "every_layer", "steps", "outputs", "points", "span")
_WITHOUT_DATA = ("positions", "filters")
_PHOTOS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "kinds:\n" + "\n".join(f"  {k:<17}{text}" for k, (_, text) in KINDS.items())
    parser.add_argument("kind", metavar="KIND", help="see below")
    arguments.add_source(parser, several=True)
    parser.add_argument("--dataset", help="a data set; where no labels are needed, any photos")
    parser.add_argument("--out", required=True, metavar="DIR", help="gets KIND.png and KIND.json")
    parser.add_argument("--count", type=positive, metavar="N", help="examples to draw")
    parser.add_argument("--split")
    parser.add_argument("--batch", type=positive, metavar="N")
    group = parser.add_argument_group("for one kind")
    group.add_argument("--layer", type=int, metavar="N", help="attention: whose heads to draw")
    group.add_argument(
        "--every-layer", action="store_true", default=None, help="cka: not only blocks"
    )
    for name, text in (
        ("steps", "hessian: the most passes over the examples"),
        ("outputs", "ntk: the most logits to average over"),
        ("points", "landscape: along each direction"),
    ):
        group.add_argument(f"--{name}", type=positive, metavar="N", help=text)
    group.add_argument("--span", type=float, help="landscape: how far to move")


def run(args: argparse.Namespace) -> None:
    check_choice("kind of analysis", args.kind, KINDS)
    from vit_jax import analysis
    from vit_jax.core.figures import as_png

    function, out = getattr(analysis, KINDS[args.kind][0]), any_path(args.out)
    options = _options(args, function)
    _check(args, out)
    drawing = {"layer": options.pop("layer")} if "layer" in options else {}
    for name, about, result in _results(args, function, options):
        picture = as_png(result.plot(**drawing))
        with writing_to(out):
            out.mkdir(parents=True, exist_ok=True)
            replace_text(out / f"{name}.json", json.dumps(about | result.to_json()) + "\n")
            replace_bytes(out / f"{name}.png", picture)
        print(printable(f"{out / name}.png  {result.model}: {result.summary()}"), flush=True)


def _options(args: argparse.Namespace, function: Callable[..., Any]) -> dict[str, Any]:
    taken = [*inspect.signature(function).parameters]
    taken += ["count", "split", "layer"] if args.kind == "attention" else []
    given = {name: vars(args)[name] for name in _OPTIONS if vars(args)[name] is not None}
    if foreign := [name for name in given if name not in taken]:
        raise UserError(f"`analyze {args.kind}` takes no --{foreign[0].replace('_', '-')}.")
    return given


def _check(args: argparse.Namespace, out: Path) -> None:
    if args.dataset is None and args.kind not in _WITHOUT_DATA:
        raise UserError(f"`analyze {args.kind}` needs examples. Add --dataset=DATASET.")
    if args.kind == "cka" and len(args.sources) > 2:
        raise UserError("CKA compares one model with itself, or two with each other.")
    if out.exists() and not out.is_dir():
        raise UserError(f"--out takes a folder, and {out} is a file.")
    earlier = out.glob(f"{args.kind}*") if out.exists() else ()
    if taken := [path for path in earlier if path.suffix in (".png", ".json")]:
        raise UserError(f"{min(taken)} exists. Nothing is overwritten, so choose another --out.")


def _results(
    args: argparse.Namespace, function: Callable[..., Any], options: dict[str, Any]
) -> Iterator[tuple[str, dict[str, Any], Any]]:
    """The name of each one's files, what it is of, and the result."""
    from vit_jax.analysis.samples import unlabelled

    if args.kind == "cka":
        net, *other = (arguments.load_source(args, source) for source in args.sources)
        yield "cka", {"sources": args.sources}, function(net, args.dataset, *other, **options)
        return
    data = [] if args.kind in _WITHOUT_DATA else [args.dataset]
    for number, source in enumerate(args.sources, 1):
        net, about = arguments.load_source(args, source), {"sources": [source]}
        name = f"{args.kind}-{number}" if len(args.sources) > 1 else args.kind
        if args.kind != "attention":
            yield name, about, function(net, *data, **options)
            continue
        photos = unlabelled(net, args.dataset, options.get("count", _PHOTOS), options.get("split"))
        for index in range(len(photos)):
            photo = photos[index][0]
            file = {"file": photo} if isinstance(photo, str | os.PathLike) else {}
            suffix = f"-photo-{index + 1}" if len(photos) > 1 else ""
            yield name + suffix, about | file, function(net, photo)
