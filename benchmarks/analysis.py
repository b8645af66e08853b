"""Asks whether published findings show in the analyses. FOLDER: labelled photos of ImageNet.

python benchmarks/analysis.py raghu FOLDER --keep=DIR    # Raghu et al. (2021); DIR gets figures.
python benchmarks/analysis.py others FOLDER --keep=DIR   # The remaining kinds, on a ViT-B/16.
python benchmarks/analysis.py sharpness                  # The Hessian with and without SAM.
python benchmarks/analysis.py smoothed                   # The same, with label smoothing.
python benchmarks/analysis.py unfitted FASHION_MNIST     # The same, far from a loss of 0.
python benchmarks/analysis.py memory FOLDER              # CKA on 300 and on 3,000 images.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from figures import Figure, run_named, timed_training

import vit_jax
from vit_jax.data.media import IMAGES

VIT, RESNET = "google/vit-base-patch16-224", "microsoft/resnet-50"
SEEDS = (0, 1, 2)


def analyze(kind: str, out: Path, *words: object) -> dict[str, Any]:
    """The numbers of the command's first result, and its `peak_mib` and `seconds`."""
    line = [sys.executable, "-m", "vit_jax.main", "analyze", kind, f"--out={out}", *map(str, words)]
    start, job = os.times().elapsed, subprocess.Popen(line, stdout=sys.stderr)
    _, job.returncode, usage = os.wait4(job.pid, 0)
    if job.returncode:
        sys.exit(f"The analysis {kind} has failed.")
    cost = dict(peak_mib=usage.ru_maxrss / 1024, seconds=os.times().elapsed - start)
    return json.loads(min(out.glob(f"{kind}*.json")).read_text()) | cost


def raghu(scratch: Path, data: Path) -> Iterator[Figure]:
    """The findings are not targets, so none can be missed."""
    photos = f"--dataset={data}"
    found = analyze("distance", scratch, VIT, photos, "--count=300")
    for layer, heads in enumerate(found["distances"]):
        yield Figure(f"distance, layer {layer}", f"{min(heads):.0f} to {max(heads):.0f} px")
    yield Figure("distance, uniform attention", f"{found['uniform'][0]:.0f} px")
    for depth, flags in (("blocks", ()), ("every layer", ("--every-layer",))):
        for name, source in (("vit", VIT), ("resnet", RESNET)):
            out = scratch / f"{name}-{depth.replace(' ', '-')}"
            table = np.array(analyze("cka", out, source, photos, *flags)["similarity"])
            third, apart = len(table) // 3, ~np.eye(len(table), dtype=bool)
            means = table[apart].mean(), table[:third, -third:].mean()
            yield Figure(
                f"CKA, {name}, {depth}",
                "{:.2f} of all pairs, {:.2f} first to last third".format(*means),
            )
    yield outliers(data)
    across = np.array(analyze("cka", scratch, VIT, RESNET, photos)["similarity"])
    yield Figure("ViT's blocks, nearest of ResNet", " ".join(map(str, across.argmax(1))))
    for name, source in (("vit", VIT), ("resnet", RESNET)):
        radii = analyze("receptive-field", scratch / name, source, photos)["radii"]
        yield Figure(f"receptive field, {name}", " ".join(f"{radius:.0f}" for radius in radii))


def outliers(data: Path) -> Figure:
    """Linear CKA weighs a channel by its variance, so a few large ones can decide it."""
    net = vit_jax.load(VIT)
    maps = net.feature_maps(np.stack([net.preprocess(x) for x in IMAGES.find(data)[::19]]))
    variances = [np.sort(np.var(np.asarray(x), 0).sum((0, 1))) for x in maps]
    shares = (f"{each[-8:].sum() / each.sum():.2f}" for each in variances)
    return Figure("variance in ViT's top 8 channels", " ".join(shares))


def others(scratch: Path, data: Path) -> Iterator[Figure]:
    """On few examples: it shows that each runs on a real model, and what that costs."""
    small = {
        "attention": ["--count=2"],
        "robustness": ["--count=48"],
        "hessian": ["--count=8", "--batch=4"],
        "ntk": ["--count=24", "--outputs=1"],
        "landscape": ["--count=8", "--points=7"],
    }
    for kind in ("positions", "filters", *small):
        words = [f"--dataset={data}", *small[kind]] if kind in small else []
        found = analyze(kind, scratch, VIT, *words)
        yield Figure(kind, f"{found['seconds']:.0f} s, {found['peak_mib']:,.0f} MiB")


def sharpness(scratch: Path) -> Iterator[Figure]:
    """On all training digits, which the model learns by heart."""
    yield from with_and_without_sam(scratch, "pretrain:digits", "digits", (0, 0.1, 0.5), 2000)


def smoothed(scratch: Path) -> Iterator[Figure]:
    """On the digits again. Smoothed labels make all runs end equally sure of them."""
    fields: dict[str, Any] = dict(label_smoothing=0.1, epochs=30)
    yield from with_and_without_sam(scratch, "pretrain:digits", "digits", (0, 0.1), 2000, **fields)


def unfitted(scratch: Path, data: Path) -> Iterator[Figure]:
    """Under one pass over Fashion-MNIST, which leaves the loss far from 0, as ImageNet does."""
    fields: dict[str, Any] = dict(total_steps=400, base_lr=3e-3, eval_every=400, batch_eval=500)
    yield from with_and_without_sam(
        scratch, "pretrain:fashion_mnist", data, (0, 0.1), 720, **fields
    )


def with_and_without_sam(
    scratch: Path, config: str, data: object, rhos: Sequence[float], count: int, **fields: Any
) -> Iterator[Figure]:
    plain = {"optimizer": "adamw", "augment.shift": 0, "label_smoothing": 0, "dataset": data}
    fields = plain | fields
    for rho in rhos:
        values, accuracies = [], []
        for seed in SEEDS:
            run = scratch / f"{rho}-{seed}"
            result, _ = timed_training(
                "vit_jax", config, run, 5, seed=seed, **fields, **{"sam.rho": rho}
            )
            found = analyze(
                "hessian", run, run, f"--dataset={data}", f"--count={count}", "--batch=360"
            )
            values.append(f"{found['eigenvalue']:.3g}{'' if found['converged'] else '+'}")
            accuracies.append(f"{result['eval/accuracy']:.1%} at {result['train/loss']:.1e}")
        yield Figure(f"rho {rho}, top eigenvalue", ", ".join(values))
        yield Figure(f"rho {rho}, accuracy at a loss of", ", ".join(accuracies))


def memory(scratch: Path, data: Path) -> Iterator[Figure]:
    """The photos are repeated by links. The first launch only fills the compilation cache."""
    photos, folder = IMAGES.find(data.absolute()), scratch / "photos"
    folder.mkdir(parents=True)
    for number in range(3000):
        (folder / f"{number}.jpg").symlink_to(photos[number % len(photos)])
    _, few, many = (
        analyze("cka", scratch / str(n), RESNET, f"--dataset={folder}", f"--count={n}")["peak_mib"]
        for n in (32, 300, 3000)
    )
    yield Figure("300 images", f"{few:,.0f} MiB")
    yield Figure("3,000 images", f"{many:,.0f} MiB", "the same, to 5%", many < 1.05 * few)


if __name__ == "__main__":
    sys.exit(run_named(__doc__, raghu, others, sharpness, smoothed, unfitted, memory))
