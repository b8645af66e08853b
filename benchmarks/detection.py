"""Object detection, through the commands. `finetune`, `coco` and `speed` need the parity extra.

python benchmarks/detection.py finetune BCCD     # DETR from COCO, and transformers' as long.
python benchmarks/detection.py heads BCCD        # Each other detector, on a pretrained ResNet-18.
python benchmarks/detection.py masks PENN_FUDAN  # Cascade Mask R-CNN on the same.
python benchmarks/detection.py crops PHOTOS      # UP-DETR, against an untrained one.
python benchmarks/detection.py coco COCO         # The hub's DETR here and in transformers.
python benchmarks/detection.py speed             # DETR against transformers'.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from contenders.protocol import Case
from figures import Figure, at_least, command, run_named, timed_training
from race import against_transformers

from vit_jax.layers.boxes.geometry import iou
from vit_jax.runtime.precision import compute_dtype
from vit_jax.tasks.detection.updetr import random_crops

DETR, BACKBONE = "facebook/detr-resnet-50", "timm/resnet18.a1_in1k"
HEADS = ("atss", "reppoints", "cascade_rcnn", "sparse_rcnn", "deformable_detr")


def in_transformers(*arguments: object) -> Any:
    script = Path(__file__).with_name("contenders") / "detr_in_torch.py"
    words = [os.environ.get("TORCH_PYTHON", sys.executable), script, *arguments]
    return json.loads(subprocess.check_output([*map(str, words)]))


def finetune(scratch: Path, data: Path) -> Iterator[Figure]:
    result, duration = timed_training(
        "vit_jax", "detect", scratch / "detr", 30, init=DETR, dataset=data
    )
    yield from (at_least("DETR, AP50", result["eval/ap50"], 0.78), duration)
    minutes = f"--minutes={int(duration.measured.split()[0]) / 60}"
    for name, flags in (("transformers'", ()), ("with auxiliary losses", ("--auxiliary",))):
        peer = in_transformers(data, minutes, *flags)
        yield at_least(f"against {name}", result["eval/ap50"], peer["ap50"])


def heads(scratch: Path, data: Path) -> Iterator[Figure]:
    for head in HEADS:
        fields = {"init": BACKBONE, "dataset": data, "model.name": head}
        result, duration = timed_training("vit_jax", "detect", scratch / head, 20, **fields)
        yield from (at_least(f"{head}, AP50", result["eval/ap50"], 0.6), duration)


def masks(scratch: Path, data: Path) -> Iterator[Figure]:
    fields = {"init": BACKBONE, "dataset": data, "model.name": "cascade_rcnn"}
    result, duration = timed_training(
        "vit_jax", "detect:instances", scratch / "masks", 20, **fields
    )
    yield from (at_least("mask AP", result["eval/mask_ap"], 0.35), duration)


def crops(scratch: Path, data: Path) -> Iterator[Figure]:
    runs: Any = {"untrained": dict(total_steps=1, base_lr=0.0), "trained": {}}
    found = {}
    for name, fields in runs.items():
        fields = dict(fields, init=BACKBONE, dataset=data, eval_split="holdout")
        found[name], duration = timed_training(
            "vit_jax", "detect:updetr", scratch / name, 20, **fields
        )
    before, after = (found[name]["eval/iou"] for name in runs)
    yield Figure("IoU, untrained", f"{before:.3f}")
    yield from (at_least("IoU, trained", after, 1.5 * before), duration)
    boxes: Any = random_crops(100_000, np.random.default_rng(0))
    fixed = max(iou(jnp.array([x, x, 1 - x, 1 - x]), boxes).mean() for x in np.arange(0, 0.4, 0.02))
    yield at_least("against the best fixed box", after, float(fixed))


def coco(scratch: Path, data: Path) -> Iterator[Figure]:
    (ours,), _ = command("vit_jax", "evaluate", DETR, f"--dataset={data}", "--json")
    theirs = in_transformers(data, "--score-coco")
    measured = f"{100 * ours['ap']:.2f}, {100 * theirs['ap']:.2f}"
    yield Figure(
        "AP, ours and theirs", measured, "within 0.5", abs(ours["ap"] - theirs["ap"]) <= 0.005
    )


def speed(scratch: Path) -> Iterator[Figure]:
    for work, batch, side in (("inference", 1, 640), ("training", 2, 384)):
        for dtype in dict.fromkeys(("float32", compute_dtype("auto"))):
            figures = against_transformers(Case(work, "detr", batch, dtype, resolution=side))
            yield from (each._replace(name=f"{work}, {each.name}") for each in figures)


if __name__ == "__main__":
    sys.exit(run_named(__doc__, finetune, heads, masks, crops, coco, speed))
