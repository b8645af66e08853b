"""Captions for photos, and for the events of videos.

A recipe for a public set needs `dataset`, and a trained backbone in `init`. None has been run at
that scale here.
"""

from ml_collections import ConfigDict

from vit_jax.core.errors import check_choice
from vit_jax.tasks.captioning.events import DenseCaptioning
from vit_jax.tasks.captioning.task import Captioning


def own_data() -> ConfigDict:
    """Write captions for the photos of `dataset`, over the frozen backbone in `init`."""
    config = _own_data(Captioning)
    config.augment.crop_jitter = 0.1  # No flip, since a caption may say "left".
    return config


def events() -> ConfigDict:
    """Find and describe the events in the videos of `dataset`, over the frozen backbone `init`."""
    return _own_data(DenseCaptioning)


def coco() -> ConfigDict:
    """A decoder of six blocks on ViT-B/16, on COCO's captions for 20 epochs, on v3-8."""
    config = Captioning.default_config()
    config.model.name = "captioner_vit_b16"
    config.augment.crop_jitter = 0.1
    config.update(train_size=118_287, resolution=384, batch=128, epochs=20, accum_steps=None)
    config.update(base_lr=3e-5, head_lr_scale=10.0, weight_decay=0.05, warmup_share=0.05)
    return config


def activitynet() -> ConfigDict:
    """Masked Transformer over a frozen ResNet-50 on ActivityNet Captions for 20 epochs, on v3-8.

    Zhou et al. (2018). The paper's, with features of optical flow too: 9.56 METEOR.
    """
    config = DenseCaptioning.default_config()
    config.model.update(name="masked_transformer_resnet50", caption_dropout=0.2)
    config.update(train_size=10_009, resolution=224, batch=32, epochs=20, accum_steps=None)
    config.update(frozen=("backbone",), optimizer="nesterov", momentum=0.95, base_lr=0.1)
    config.update(label_smoothing=0.0, captions=1)
    return config


def _own_data(task: type[Captioning]) -> ConfigDict:
    config = task.default_config()
    config.update(batch=None, accum_steps=None, small_head=None, base_lr=None, head_lr_scale=None)
    config.update(frozen=None, freeze_batch_norm=None, warmup_share=0.05, weight_decay=0.1)
    return config


RECIPES = {"": own_data, **{x.__name__: x for x in (events, coco, activitynet)}}


def get_config(recipe: str = "") -> ConfigDict:
    check_choice("recipe", recipe, RECIPES)
    return RECIPES[recipe]().lock()
