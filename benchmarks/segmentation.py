"""Segments CamVid from google/vit-base-patch16-224, through the commands.

python benchmarks/segmentation.py camvid FOLDER     # The recipe `segment` as it is.
python benchmarks/segmentation.py decoders FOLDER   # SETR's three, for as many steps each.
python benchmarks/segmentation.py memory            # Predicting one image of 1024x2048.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from figures import Figure, run_named, timed_training
from PIL import Image

VIT = "google/vit-base-patch16-224"
STEPS = 150
# In a process of its own, since a child's peak counts what its parent held.
WRITE_RANDOM = """
import sys, pathlib, jax, vit_jax
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.models.common.shapes import initializer
from vit_jax.io.publishing import publish
from vit_jax.core.trees import named_leaves
from vit_jax.weights import native
from vit_jax.weights.description import Description
folder, name, classes, crop = *sys.argv[1:3], *map(int, sys.argv[3:])
view = Preprocessing(crop)
variables = initializer(vit_jax.create_model(name, classes), view.shape)
arrays = named_leaves(jax.device_get(jax.jit(variables)(jax.random.key(0))))
known = Description(name, {}, classes, None, view, extras={"segmenting": {"window": "slide"}})
publish(pathlib.Path(folder), native.pack(known.to_json(), arrays))
"""


def train(data: Path, workdir: Path, least: float = 0, /, **fields: object) -> Iterator[Figure]:
    fields |= dict(init=VIT, dataset=data, ignore_label=11)
    result, duration = timed_training("vit_jax", "segment", workdir, 30, **fields)
    miou = result["eval/miou"]
    measured = f"{100 * miou:.1f}; {result['eval/pixel_accuracy']:.1%} of pixels"
    yield Figure(
        f"{workdir.name}, mIoU", measured, f"{100 * least:.0f}" * (least > 0), miou >= least
    )
    yield duration


def camvid(scratch: Path, data: Path) -> Iterator[Figure]:
    yield from train(data, scratch / "segment", 0.63)


def decoders(scratch: Path, data: Path) -> Iterator[Figure]:
    for name in ("setr_naive", "setr_pup", "setr_mla"):
        yield from train(data, scratch / name, total_steps=STEPS, **{"model.name": name})


def memory(scratch: Path) -> Iterator[Figure]:
    """With random weights, and the image at its full size."""
    pixels = np.random.default_rng(0).integers(256, size=(1024, 2048, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(image := scratch / "street.png")
    for name, classes, crop in (("setr_pup_vit_l16", 19, 768), ("setr_mla_vit_b16", 150, 512)):
        model = scratch / name
        subprocess.check_call(
            [sys.executable, "-c", WRITE_RANDOM, model, name, f"{classes}", f"{crop}"]
        )
        words = ["-m", "vit_jax.main", "predict", f"{model}", f"{image}", f"--out={model}-out"]
        job = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL)
        _pid, status, usage = os.wait4(job.pid, 0)
        peak = usage.ru_maxrss * 1024 / 1e9
        yield Figure(f"{name}, {classes}", f"{peak:.2f} GB", "4 GB", peak < 4 and not status)


if __name__ == "__main__":
    sys.exit(run_named(__doc__, camvid, decoders, memory))
