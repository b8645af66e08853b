"""Scenes of a red and a blue box on green, whose masks a tiny model can learn."""

import numpy as np
from helpers import SMALL
from PIL import Image

import vit_jax

NAMES = ["grass", "brick", "water"]
COLOURS = [(40, 200, 40), (200, 40, 40), (40, 40, 200)]
TINY_SEGMENTER = {
    **{f"model.{option}": value for option, value in SMALL.items()},
    **{"model.name": "setr_naive_vit", "model.depth": 1, "model.patch_size": 2},
    **{"model.decoder_width": 8, "model.auxiliary_width": 4},
    **dict(resolution="12x16", short_side=0, dtype="float32", batch=4, accum_steps=1),
    **dict(total_steps=40, checkpoint_every=20, base_lr=3e-3),
}


def scene(size=(20, 28), seed=0):
    """The pixels and the mask, whose first row is ignored."""
    rng, mask = np.random.default_rng(seed), np.zeros(size, np.uint8)
    for label in (1, 2):
        top, left = (2 * rng.integers(max(side // 2 - 3, 1)) for side in size)
        mask[top : top + 8, left : left + 8] = label
    pixels = np.uint8(np.array(COLOURS)[mask] + rng.integers(-20, 20, (*size, 3)))
    mask[0] = 255
    return pixels, mask


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    (array if isinstance(array, Image.Image) else Image.fromarray(array)).save(path)
    return path


def write_scenes(root, sizes, seed=0):
    for n, size in enumerate(sizes):
        pixels, mask = scene(size, 100 * seed + n)
        save(root / f"images/{n}.png", pixels)
        save(root / f"masks/{n}.png", mask)
    return root


def write_data_set(root):
    write_scenes(root / "train", [(20, 28)] * 8)
    write_scenes(root / "val", [(20, 28), (11, 15), (33, 19)], seed=1)
    (root / "classes.txt").write_text("\n".join(NAMES))
    return root


def train_segmenter(workdir, dataset, **overrides):
    return vit_jax.train("segment", workdir, dataset=dataset, **TINY_SEGMENTER | overrides)
