"""Panoptic segmentation, as a task for the shared trainer."""

from collections.abc import Mapping
from typing import Any

from vit_jax.tasks.detection.panoptic.predictor import STUFF, PanopticPredictor
from vit_jax.tasks.detection.task import Detection
from vit_jax.training.task import register_task


@register_task("panoptic")
class Panoptic(Detection):
    """To its loader, each segment is an object with a mask."""

    class Config(Detection.Config, without=("masks", "mask_lr_scale", "columns.box")):
        best_metric: str | None = "pq"

    Predictor = PanopticPredictor
    recipe = "detect:panoptic"

    def choose_head(self) -> str:
        return "max_deeplab"

    def extras(self) -> dict[str, Any]:
        return super().extras() | {STUFF: sorted(self.data.stuff)}

    @classmethod
    def suits(cls, dataset: str, fields: Mapping[str, Any]) -> float:
        return 0
