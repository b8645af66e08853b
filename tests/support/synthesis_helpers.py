"""Tiny models that restore or make images, without any training."""

import jax
import numpy as np
from PIL import Image

from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.models.common.registry import find_model
from vit_jax.models.common.shapes import abstract_variables
from vit_jax.tasks.common.predictor import find_predictor
from vit_jax.weights.description import Description

VQGAN = dict(widths=(4, 4), stage_depth=1, groups=2, latent_width=2, code_width=2, codes=8)
BLOCKS = dict(width=8, depth=2, heads=2, mlp_dim=8)
TINY = dict(
    ipt=dict(
        features=2,
        patch_size=2,
        head_kernel=3,
        encoder_depth=1,
        decoder_depth=1,
        heads=2,
        mlp_dim=4,
    ),
    ttsr=dict(features=2, texture_width=2, depths=(1,), reference_margin=1, scale=2),
    sttn=dict(width=8, depth=1, splits=(1, 2)),
    vqgan=VQGAN,
    image_transformer=BLOCKS | dict(span=5),
    prior_vqgan=BLOCKS | VQGAN,
    text_to_image_vqgan=BLOCKS | VQGAN | dict(text_length=3, text_vocabulary=30),
)


def tiny_net(name, view=None, labels=None, extras=None, std=0.3, **options):
    """As `load` gives it, with random weights."""
    view = view or Preprocessing((8, 8))
    options = find_model(name).resolve(TINY[name] | options)
    description = Description(name, options, len(labels or ()), labels, view, extras=extras or {})
    kind, rng = find_predictor(description), np.random.default_rng(0)
    shapes = abstract_variables(model := kind.create_model(description, "float32"), view.shape)
    variables = jax.tree.map(lambda x: np.float32(rng.normal(0, std, x.shape)), shapes)
    return kind(model, jax.device_put(variables), description)


def smooth_photo(height, width, seed=0, channels=3):
    coarse = np.random.default_rng(seed).integers(
        0, 256, (height // 3 + 2, width // 3 + 2, 3), np.uint8
    )
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))[
        ..., :channels
    ]


def save(path, pixels, **how):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **how)
    return path
