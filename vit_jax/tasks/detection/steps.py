"""What training a detector and pretraining one share: the loss of a batch."""

from typing import Any

import jax
import jax.numpy as jnp

from vit_jax.core.trees import Variables
from vit_jax.data.loader import Batch
from vit_jax.models.heads.detectors.base import Targets
from vit_jax.tasks.common.heads import HeadTask
from vit_jax.tasks.common.terms import as_loss
from vit_jax.tasks.detection.predictor import model_input
from vit_jax.training.task import Loss


class BoxTask(HeadTask):
    """Its batches hold `input` and its `size`, `boxes`, `labels`, and perhaps more."""

    usual_resolution = 800, 1333

    def cpu_resolution(self, side: int) -> tuple[int, int]:
        return side, side * 5 // 3

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        canvas = batch["input"].shape[-3:-1]
        return batch | {
            "usual": self.model.with_usual(canvas, batch["size"], _targets(batch)).usual
        }

    def more_inputs(self, batch: Batch) -> dict[str, Any]:
        """For the model's `losses`."""
        return {}

    def loss(self, variables: Variables, batch: Batch, key: jax.Array) -> Loss:
        def losses(model: Any, batch: Batch, train: bool) -> Any:
            inputs = model_input(self.preprocessing, batch), batch["size"], _targets(batch)
            return model.losses(*inputs, train, **self.more_inputs(batch))

        return as_loss(*self.apply(variables, batch, key=key, method=losses))


def _targets(batch: Batch) -> Targets:
    masks = batch["masks"].astype(jnp.float32) / 255 if "masks" in batch else None
    return Targets(batch["boxes"], batch["labels"], batch.get("usual"), masks, batch.get("seed"))
