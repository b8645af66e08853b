"""Video classification, from an image ViT, from a video model or from scratch."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from vit_jax.core.fields import Amount, Count, Whole
from vit_jax.data.dataset import Examples
from vit_jax.data.video.preprocessing import CLIP_FIELDS, Clips
from vit_jax.models.common.inheriting import computing_options
from vit_jax.runtime import hardware
from vit_jax.tasks.classification.task import Classification
from vit_jax.tasks.common.budget import derive_small_batches
from vit_jax.training.config import set_unset
from vit_jax.training.task import register_task

_CPU_MACS_PER_CORE = 8e12  # Of the forward passes. A constant, so that a command gives one run.
_CPU_PATCHES = 6  # Along a side.


@register_task("video")
class VideoClassification(Classification):
    class Config(Classification.Config):
        frames: Count | None = None  # The frames of a clip. None: as in a video `init`, or else 8.
        # The distance between a clip's frames. 0 spans the whole video.
        stride: Whole | None = None
        fps: Amount | None = None  # The rate at which `stride` counts frames. 0: each video's own.
        views: str | None = None  # Evaluation averages this many clips x crops, as in 4x3.

    unit = "clips"
    input_format: ClassVar[Any] = Clips
    recipe: ClassVar[str | None] = "video"

    def check_given(self) -> None:
        super().check_given()
        Clips(**{name: self.config[name] for name in CLIP_FIELDS if self.config[name] is not None})

    def choose_model(self) -> str:
        had_clips = self.earlier and isinstance(self.earlier.preprocessing, Clips)
        return super().choose_model() if had_clips or self.config.model.name else "timesformer"

    def resolve_input(self, train: Examples | None) -> None:
        config, init, on_cpu = self.config, self.earlier, hardware.platform() == "cpu"
        if not (init and isinstance(usual := init.preprocessing, Clips)):
            usual = Clips(views="1x1" if on_cpu else "4x3")
            set_unset(config.preprocess, crop_fraction=1.0)
            if init and on_cpu:
                most = _CPU_PATCHES * computing_options(init).get("patch_size", 16)
                height, width = init.preprocessing.resolution
                set_unset(config, resolution=(min(height, most), min(width, most)))
        set_unset(config, **{field: getattr(usual, field) for field in CLIP_FIELDS})
        super().resolve_input(train)

    def make_preprocessing(self) -> Clips:
        if self.saved:  # A launch may change it, and so has not taken it from the stored config.
            set_unset(self.config, views=self.earlier.preprocessing.views)
        spatial = dataclasses.asdict(super().make_preprocessing())
        return Clips(**spatial, **{field: self.config[field] for field in CLIP_FIELDS})

    def derive_budget(self) -> None:
        def on_cpu(cores: int) -> int:
            return min(int(_CPU_MACS_PER_CORE * cores / self.count_macs()), clips)

        clips = min(max(15 * self.config.train_size, 8_000), 50 * self.config.train_size)
        derive_small_batches(self.config, self.unit, clips, on_cpu)

    def random_view(self, item: Any, rng: np.random.Generator) -> np.ndarray:
        seed = rng.integers(2**63)  # Every frame draws the same from it.
        return self.preprocessing.view_at(
            item,
            rng.random(),
            lambda x: self.augment(x, self.preprocessing, np.random.default_rng(seed)),
        )
