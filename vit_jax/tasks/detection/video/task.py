"""Video instance segmentation, as a task for the shared trainer."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.data.boxes.augment import blank_objects
from vit_jax.data.boxes.canvas import Size
from vit_jax.data.loader import Batch
from vit_jax.tasks.detection.drawing import with_labels
from vit_jax.tasks.detection.task import Detection
from vit_jax.tasks.detection.video.linking import clip_at
from vit_jax.tasks.detection.video.predictor import TrackPredictor
from vit_jax.training.task import register_task


@register_task("tracking")
class Tracking(Detection):
    """An example is a random clip of a video. A track has the same slot in all its frames."""

    class Config(
        Detection.Config, without=("masks", "mask_lr_scale", "columns.box", "columns.frame")
    ):
        pass

    Predictor = TrackPredictor
    recipe = "detect:video"
    unit = "clips"
    usual_resolution = 300, 540

    def choose_head(self) -> str:
        return "vistr"

    def count_views(self) -> int:
        """Each frame may start a clip."""
        frames = sum(len(each.frames) for each in self.train.objects) if self.data else 0
        return frames or self.config.train_size

    def row_on(self, canvas: Size, example: Any, rng: np.random.Generator) -> Batch:
        video, frames, side = example[1], self.model.clip_frames, self.model.mask_side
        start = int(rng.integers(max(len(video.frames) - frames, 0) + 1))
        slot_of, seed, rows = np.cumsum(~video.ignored) - 1, rng.integers(2**32), []
        for moment in clip_at(start, len(video.frames), frames):
            alike = np.random.default_rng(seed)  # All frames get the same crop and colours.
            frame = video.frames[moment], video.at(moment)
            view = self.augment(frame, self.preprocessing, canvas, self._slots, side, alike)
            tracks = view["labels"][view["labels"] >= 0]
            row = blank_objects(self._slots, side)
            for name, values in (view | {"labels": video.labels[tracks]}).items():
                if name in row:
                    row[name][slot_of[tracks]] = values[: len(tracks)]
            rows.append(row | {"input": view["input"]})
        return {name: np.stack([x[name] for x in rows]) for name in rows[0]} | {
            "size": view["size"]
        }

    def largest_batch(self) -> Batch:
        batch, frames = super().largest_batch(), self.model.clip_frames
        clip = {
            k: batch[k][:, None].repeat(frames, 1) for k in ("input", "boxes", "labels", "masks")
        }
        return clip | {"size": batch["size"]}

    @staticmethod
    def draw_label(picture: Image.Image, label: Any, data: Any) -> Image.Image:
        return with_labels(picture, label.at(0).relabel(label.labels), data.classes)

    @classmethod
    def suits(cls, dataset: str, fields: Mapping[str, Any]) -> float:
        return 0
