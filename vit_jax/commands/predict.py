"""Name what files show. A segmenter writes a mask and an overlay for each."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from vit_jax.commands import arguments
from vit_jax.core.errors import UserError, a_few, printable
from vit_jax.io.files import any_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    parser.add_argument("paths", nargs="+", metavar="FILE_OR_FOLDER")
    parser.add_argument("--top-k", type=arguments.positive, default=5, metavar="K")
    parser.add_argument("--json", action="store_true", help="print one JSON object for each file")
    arguments.add_views(parser).add_argument(
        "--out", metavar="DIR", help="for the masks and the overlays (default: predictions)"
    )


def run(args: argparse.Namespace) -> None:
    from vit_jax.tasks.prediction import check_present, expand, predict
    from vit_jax.tasks.segmentation.prediction import write_masks

    check_present(args.paths)
    net = arguments.load_source(args)
    files = expand(args.paths, net.preprocess.media)
    views = dict(window=args.window, scales=args.scales, flip=args.flip)
    if net._description.segmenting:
        out = any_path("predictions" if args.out is None else args.out)
        results = write_masks(net, files, out, **views)
    elif args.out or any(views.values()):
        raise UserError("--out, --window, --scales and --flip are for a segmenter only.")
    else:
        results = predict(net, files, args.top_k)
    done = set()
    for result in results:
        done.add(result["file"])
        lines = [json.dumps(result)] if args.json else map(printable, _lines(result, args.top_k))
        print(*lines, sep="\n", flush=True)
    if failed := [file for file in files if file not in done]:
        raise UserError(
            printable(f"Could not read {len(failed):,} of {len(files):,}: {a_few(failed)}.")
        )


def _lines(result: Mapping[str, Any], most: int) -> list[str]:
    if "value" in result:
        return [result["file"], f"  {result['value']}"]
    if "top" in result:
        return [
            result["file"],
            *(f"  {x['probability']:6.1%}  {x['label']}" for x in result["top"]),
        ]
    shares = (f"  {x['share']:6.1%}  {x['label']}" for x in result["classes"][:most])
    return [f"{result['file']} -> {result['mask']}, {result['overlay']}", *shares]
