"""STTN: filling the holes of a video, as a task and as a loaded model."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.core.fields import Count, Fields, PositiveShare, Share
from vit_jax.core.trees import Variables
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset
from vit_jax.data.loader import Batch
from vit_jax.data.restoration import holes as holing
from vit_jax.data.restoration.reading import open_videos
from vit_jax.data.video.decoding import open_video
from vit_jax.data.video.preprocessing import Clips
from vit_jax.tasks.common.adversarial import AdversarialTask, Made
from vit_jax.tasks.restoration.filling import SttnPredictor
from vit_jax.tasks.restoration.task import UNUSED
from vit_jax.training.task import register_task

_NEARBY = 10  # Frames, among which half of the clips are drawn.


class ClipAugmentation(Fields):
    # Train on a part of the frames, of at least this share of their sides.
    min_crop: PositiveShare = 0.5
    flip: bool = True  # Mirror half of the clips.
    recolour: bool = True  # Shuffle a clip's channels, so that the model cannot learn it by heart.
    moving_share: Share = 0.5  # Of the holes, those that move.


@register_task("video_inpainting")
class VideoInpainting(AdversarialTask):
    """Its batches hold frames as `input`, and their `holes`."""

    class Config(AdversarialTask.Config, without=(*UNUSED, "tfds_data_dir")):
        best_metric: str | None = "hole_psnr"
        augment: Fields = ClipAugmentation()
        frames: Count = 5  # Of a clip to train on.

    Predictor = SttnPredictor
    recipe = "restore:inpaint_video"
    input_format, unit = Clips, "clips"
    family, cpu_size, cpu_macs, rates = "sttn", (48, 80), 1.5e12, (1e-3, 1e-4)

    def open_data(self) -> Dataset:
        return open_videos(self.given_dataset(), Columns.of_run(self.config, self.saved))

    def make_preprocessing(self) -> Clips:
        return Clips(self.config.resolution, **self.config.preprocess, frames=self.config.frames)

    def as_row(self, example: tuple[Any, Any], rng: np.random.Generator) -> Batch:
        view, augment = self.preprocessing, self.augment
        with open_video(example[0]) as video:
            count = holing.frame_count(video)
            reach = min(count, max(_NEARBY, view.frames)) if rng.random() < 0.5 else count
            chosen = rng.choice(reach, view.frames, replace=reach < view.frames)
            numbers = np.sort(chosen) + rng.integers(count - reach + 1)
            pictures = [*map(view.decode, holing.frames_at(video, numbers))]
        place = rng.uniform(augment.min_crop, 1), *rng.random(2)
        frames = np.stack([view.resize(x, view.box(*x.size, *place)) for x in pictures])
        if augment.flip and rng.random() < 0.5:
            frames = frames[:, :, ::-1]
        if augment.recolour:
            frames = frames[..., rng.permutation(view.channels)]
        holes = holing.random_holes(
            numbers, view.resolution, rng, moving=rng.random() < augment.moving_share
        )
        return {"input": frames, "holes": holes}

    def make(self, variables: Variables, batch: Batch, key: Array) -> Made:
        real, holes = self.preprocessing.normalize(batch["input"]), batch["holes"]
        filled, collections = self.apply(variables, real, holes, key=key)
        return Made(
            real, jnp.where(holes, filled, real), hole_losses(filled, real, holes), collections
        )


def hole_losses(filled: Array, real: Array, holes: Array) -> dict[str, Array]:
    """The mean absolute error [N] within the holes, and that outside them."""
    errors, axes = jnp.abs(filled - real).mean(-1, keepdims=True), (1, 2, 3, 4)
    parts = dict(hole_loss=holes, valid_loss=~holes)
    return {k: errors.sum(axes, where=x) / jnp.maximum(x.sum(axes), 1) for k, x in parts.items()}
