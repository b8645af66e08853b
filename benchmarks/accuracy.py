"""Runs the commands that users run, and prints accuracy and time beside their targets.

    python benchmarks/accuracy.py digits
    python benchmarks/accuracy.py fashion_mnist FOLDER_OF_IDX_FILES
    python benchmarks/accuracy.py imagenet_sample FOLDER_WITH_LABELS_TSV

Times are of the whole process: imports, compilation, evaluation and checkpoints. Everything runs
on the CPU, and the targets are for two cores. The exit status is 1 if one is missed.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from figures import Figure, command, report, timed_training, with_interval

import vit_jax
from vit_jax.data.media import IMAGES

VIT = "google/vit-base-patch16-224"


def train(config: str, workdir: Path, least: float, minutes: int, **fields: object) -> list[Figure]:
    result, duration = timed_training("vit_jax", config, workdir, minutes, **fields)
    accuracy, count = result["eval/accuracy"], result["eval/count"]
    measured = with_interval(accuracy, count)
    return [Figure("test accuracy", measured, f"at least {least:.0%}", accuracy >= least), duration]


def digits(_: Path, workdir: Path) -> Iterator[Figure]:
    yield from train("pretrain:digits", workdir, 0.96, 2)


def fashion_mnist(data: Path, workdir: Path) -> Iterator[Figure]:
    yield from train("pretrain:fashion_mnist", workdir, 0.90, 10, dataset=data)


def imagenet_sample(data: Path, _: Path) -> Iterator[Figure]:
    """Needs the parity extra."""
    import torch
    import transformers

    reference = transformers.ViTForImageClassification.from_pretrained(VIT).eval()
    for side in (224, 384):
        net = vit_jax.load(VIT, resolution=side)
        images = np.stack([net.preprocess(file) for file in IMAGES.find(data)[:4]])
        with torch.no_grad():
            pixels = torch.from_numpy(images).permute(0, 3, 1, 2)
            expected = reference(pixels, interpolate_pos_encoding=True).logits.numpy()
        gap = float(np.abs(net(images) - expected).max())
        yield Figure(f"gap to transformers, {side} px", f"{gap:.1e}", "under 1e-4", gap < 1e-4)

    (result,), _seconds = command("vit_jax", "evaluate", VIT, f"--dataset={data}", "--json")
    right = round(result["accuracy"] * result["count"])
    yield Figure("right", f"{right} of {result['count']}", "265 to 269", abs(right - 267) <= 2)


def main() -> int:
    benchmarks = {each.__name__: each for each in (digits, fashion_mnist, imagenet_sample)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--workdir", type=Path, help="keep the run here")
    args = parser.parse_args()
    if args.data is None and args.benchmark != "digits":
        parser.error(f"{args.benchmark} needs its data folder")

    with tempfile.TemporaryDirectory() as scratch:
        return report(benchmarks[args.benchmark](args.data, args.workdir or Path(scratch, "run")))


if __name__ == "__main__":
    sys.exit(main())
