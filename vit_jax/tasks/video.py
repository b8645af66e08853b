"""Video classification, from an image ViT, from a video model or from scratch."""

import dataclasses
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from vit_jax.data.video.preprocessing import CLIP_FIELDS, Clips
from vit_jax.models import segmenters
from vit_jax.tasks import budget
from vit_jax.tasks.classification import Classification, classification_config
from vit_jax.training.config import set_unset
from vit_jax.training.task import register_task
from vit_jax.weights.stored import Description


def video_config() -> ConfigDict:
    """Classification's fields and those of `Clips`. Unset ones come from a video `init`."""
    config = classification_config()
    config.task = "video"
    config.frames = placeholder(int)
    config.stride = placeholder(int)
    config.fps = placeholder(float)
    config.views = placeholder(str)
    return config


@register_task("video")
class VideoClassification(Classification):
    unit = "clips"
    input_format = Clips
    preprocessing: Clips

    @classmethod
    def default_config(cls) -> ConfigDict:
        return video_config()

    def check_given(self) -> None:
        super().check_given()
        Clips(**{name: self.config[name] for name in CLIP_FIELDS if self.config[name] is not None})

    def choose_model(self, init: Description | None) -> str:
        config, own = self.config, segmenters.split_name(init.model if init else "")[1]
        if init and isinstance(init.preprocessing, Clips):
            usual, name = init.preprocessing, config.model.name or own
        else:
            usual, name = Clips(views=budget.clip_views()), config.model.name or "timesformer"
            set_unset(config.preprocess, crop_fraction=1.0)
            if init:
                set_unset(config, resolution=budget.clip_size(init))
        set_unset(config, **{field: getattr(usual, field) for field in CLIP_FIELDS})
        return name

    def make_preprocessing(self) -> Clips:
        spatial = dataclasses.asdict(super().make_preprocessing())
        return Clips(**spatial, **{field: self.config[field] for field in CLIP_FIELDS})

    def derive_budget(self) -> None:
        budget.derive_for_clips(self.config, self.count_macs)

    def random_view(self, item: Any, rng: np.random.Generator) -> np.ndarray:
        seed = rng.integers(2**63)  # Every frame draws the same from it.
        return self.preprocessing.view_at(
            item,
            rng.random(),
            lambda x: self.augment(x, self.preprocessing, np.random.default_rng(seed)),
        )
