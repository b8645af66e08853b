"""Runs the commands that users run, and prints accuracy and time beside their targets.

    python benchmarks/accuracy.py digits
    python benchmarks/accuracy.py fashion_mnist FOLDER_OF_IDX_FILES
    python benchmarks/accuracy.py imagenet_sample FOLDER_WITH_LABELS_TSV
    python benchmarks/accuracy.py flowers FOLDER_WITH_TRAIN_AND_TEST

Times are of the whole process: imports, compilation, evaluation and checkpoints. Everything runs
on the CPU, and the targets are for two cores. The exit status is 1 if one is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import vit_jax
from vit_jax.data.images import find_images
from vit_jax.machine import usable_cores

VIT = "google/vit-base-patch16-224"


class Figure(NamedTuple):
    name: str
    measured: str
    target: str
    met: bool


def command(*arguments: object) -> tuple[Any, float]:
    """What `vit-jax` printed, as JSON, and the seconds that it took."""
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-m", "vit_jax.main", *map(str, arguments)])
    return json.loads(printed), time.perf_counter() - start


def train(config: str, workdir: Path, least: float, minutes: int, **fields: object) -> list[Figure]:
    flags = [f"--config.{field}={value}" for field, value in fields.items()]
    if workdir.exists():
        sys.exit(f"{workdir} exists, and a resumed run would give a false time.")
    result, seconds = command("train", f"--config={config}", f"--workdir={workdir}", *flags)
    accuracy, count = result["eval/accuracy"], result["eval/count"]
    measured = f"{accuracy:.2%} ({round(accuracy * count)} of {count})"
    return [
        Figure("test accuracy", measured, f"at least {least:.0%}", accuracy >= least),
        Figure("time", f"{seconds:.0f} s", f"under {60 * minutes} s", seconds < 60 * minutes),
    ]


def digits(_: Path, workdir: Path) -> Iterator[Figure]:
    yield from train("pretrain:digits", workdir, 0.96, 2)


def fashion_mnist(data: Path, workdir: Path) -> Iterator[Figure]:
    yield from train("pretrain:fashion_mnist", workdir, 0.90, 10, dataset=data)


def flowers(data: Path, workdir: Path) -> Iterator[Figure]:
    yield from train("finetune", workdir, 0.93, 30, init=VIT, dataset=data, resolution=384)

    # The head is new, and so has no weights to compare with.
    before = vit_jax.load(VIT, resolution=384, num_classes=0).variables
    after = vit_jax.load(workdir, num_classes=0).variables
    moved = jax.tree.leaves(jax.tree.map(lambda a, b: not np.array_equal(a, b), before, after))
    yield Figure("arrays that changed", f"{sum(moved)} of {len(moved)}", "all", all(moved))

    photo = Path(find_images(data / "test")[0])
    best = command("predict", workdir, photo, "--json")[0]["top"][0]
    named = f"{best['label']} ({best['probability']:.0%})"
    yield Figure("first test photo", named, photo.parent.name, best["label"] == photo.parent.name)


def imagenet_sample(data: Path, _: Path) -> Iterator[Figure]:
    """Needs the parity extra."""
    import torch
    import transformers

    reference = transformers.ViTForImageClassification.from_pretrained(VIT).eval()
    for side in (224, 384):
        net = vit_jax.load(VIT, resolution=side)
        images = np.stack([net.preprocess(file) for file in find_images(data)[:4]])
        with torch.no_grad():
            pixels = torch.from_numpy(images).permute(0, 3, 1, 2)
            expected = reference(pixels, interpolate_pos_encoding=True).logits.numpy()
        gap = float(np.abs(net(images) - expected).max())
        yield Figure(f"gap to transformers, {side} px", f"{gap:.1e}", "under 1e-4", gap < 1e-4)

    result = command("evaluate", VIT, f"--dataset={data}", "--json")[0]
    right = round(result["accuracy"] * result["count"])
    yield Figure("right", f"{right} of {result['count']}", "265 to 269", abs(right - 267) <= 2)


def main() -> int:
    benchmarks = {each.__name__: each for each in (digits, fashion_mnist, imagenet_sample, flowers)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--workdir", type=Path, help="keep the run here")
    args = parser.parse_args()
    if args.data is None and args.benchmark != "digits":
        parser.error(f"{args.benchmark} needs its data folder")

    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    all_met = True
    with tempfile.TemporaryDirectory() as scratch:
        for figure in benchmarks[args.benchmark](args.data, args.workdir or Path(scratch, "run")):
            verdict = "met" if figure.met else "MISSED"
            print(f"{figure.name:<30}{figure.measured:<26}{figure.target:<16}{verdict}", flush=True)
            all_met &= figure.met
    print(f"jax {jax.__version__} on {usable_cores()} CPU cores")
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
