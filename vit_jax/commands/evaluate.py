"""Measure a model's accuracy, or its mIoU, on a data set."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

import vit_jax
from vit_jax.commands import arguments
from vit_jax.core.errors import printable
from vit_jax.core.intervals import wilson_interval
from vit_jax.io.files import as_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("--dataset", required=True, help="a folder, a table, tfds:NAME or `digits`")
    parser.add_argument("--split", help="train, val, test, holdout or all (default: test, or val)")
    parser.add_argument("--batch", type=arguments.positive, metavar="N")
    parser.add_argument(
        "--shots",
        type=arguments.positive,
        metavar="N",
        help="in place of the head, fit a linear one to N training images of each class",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments.add_evaluation(parser, "file", "label", "split", "group")
    arguments.add_tfds_data_dir(parser)
    arguments.add_views(parser).add_argument(
        "--ignore-label",
        type=_label,
        default=argparse.SUPPRESS,
        metavar="N",
        help="the masks' value for unlabelled pixels, or None (default: as in training)",
    )
    arguments.add_hosts(parser)


def _label(text: str) -> int | None:
    if text != "None" and not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, or None, not {text!r}")
    return None if text == "None" else int(text)


def run(args: argparse.Namespace) -> None:
    from vit_jax.runtime.hosts import show

    net = arguments.load_source(args)
    names = ("split", "batch", "shots", "tfds_data_dir", "window", "scales", "flip", "ignore_label")
    options = {name: vars(args)[name] for name in names if name in args}
    options |= dict(include_seen=args.include_seen, columns=arguments.given_columns(args))
    result = vit_jax.evaluate(net, args.dataset, **options)
    if args.json:
        show(json.dumps(as_json(result)))
    else:
        show(_in_words(result) + seen_in_words(result["seen"], args.include_seen))


def seen_in_words(seen: int | None, is_included: bool) -> str:
    fate = "are scored too" if is_included else "are left out"
    return f"\n{seen:,} examples that the model was trained on {fate}" if seen else ""


def _in_words(result: Mapping[str, Any]) -> str:
    count, loss = result["count"], f", loss {result['loss']:.4f}" if "loss" in result else ""
    if "miou" in result:
        first = f"mIoU {result['miou']:.2%}, pixel accuracy {result['pixel_accuracy']:.2%}"
        shown = {name: f"{x:.2%}" if x >= 0 else "absent" for name, x in result["iou"].items()}
        lines = (f"  {iou:>7}  {printable(name)}" for name, iou in shown.items())
        return "\n".join([f"{first} ({count} images)", *lines])
    if "map" in result:
        top = f"precision at 1 {result['precision_at_1']:.2%}"
        return f"mean average precision {result['map']:.2%}, {top} (of {count}){loss}"
    accuracy, kind = result["accuracy"], f"{result['shots']}-shot " if "shots" in result else ""
    right = round(accuracy * count)
    interval = "95% interval {:.1%} to {:.1%}".format(*wilson_interval(right, count))
    return f"{kind}accuracy {accuracy:.2%} ({right} of {count}){loss}, {interval}"
