"""What training a detector and pretraining one share: the loss of a batch, and the CPU's share."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from vit_jax.core.log import log
from vit_jax.core.trees import Variables
from vit_jax.data.loader import Batch
from vit_jax.layers.kernels.choosing import plain_only
from vit_jax.models.common.inheriting import backbone_in
from vit_jax.models.common.registry import find_model
from vit_jax.models.heads.detectors.base import Targets
from vit_jax.runtime import hardware
from vit_jax.runtime.macs import count_macs
from vit_jax.tasks.common.images import ImageTask
from vit_jax.tasks.detection.predictor import model_input
from vit_jax.training.config import set_unset
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss
from vit_jax.weights.description import Description

_PAPERS_SIZE = (800, 1333)


class BoxTask(ImageTask):
    """Its batches hold `input` and its `size`, `boxes`, `labels`, and perhaps more."""

    has_new_head = False
    head_options: Mapping[str, Any] = {}  # Those of a small head, which the user's own override.

    def suit_machine(self, name: str, on_cpu: Mapping[str, Any] = {}) -> None:
        """Fills in the resolution for the model `name`, and makes a new head small on a CPU."""
        config, spec, is_cpu = self.config, find_model(name), hardware.platform() == "cpu"
        is_new = not (self.earlier and spec.takes_head(backbone_in(self.earlier)["head"]))
        self.has_new_head = is_new
        if config.resolution is None and (is_new or not self.earlier.task):
            side = getattr(spec.kind, "cpu_side", 0)
            if is_cpu and side:
                config.resolution = side, side * 5 // 3
                log.info(f"To suit a CPU, images get {side} px. Set --config.resolution for more.")
            elif is_new:
                config.resolution = _PAPERS_SIZE
        set_unset(config, small_head=is_cpu and is_new)
        if config.small_head:
            self.head_options = {**getattr(spec.kind, "small_options", {}), **on_cpu}
            log.info("The head is a small one. For the paper's, set --config.small_head=false.")

    def new_description(self, **fields: Any) -> Description:
        self.default_options(**self.head_options)
        return super().new_description(**fields)

    def default_options(self, **options: Any) -> None:
        self.config.model = ConfigDict(options | self.config.model.to_dict())

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        canvas = batch["input"].shape[1:3]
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

        terms, collections = self.apply(variables, batch, key=key, method=losses)
        means = {name: Mean(x.sum(), len(x)) for name, x in terms.items()}
        return Loss(sum(terms.values()).sum(), len(batch["size"]), means, collections)

    def count_macs(self) -> int:
        """Of one image's forward pass in training."""

        def loss(variables: Variables, batch: Batch) -> Any:
            key = jax.random.key(0)
            return self.loss(variables, self.prepare(batch, key), key).total

        with plain_only(True):
            traced = jax.make_jaxpr(loss)(self.abstract_variables, self.largest_batch())
        return count_macs(traced.jaxpr)


def _targets(batch: Batch) -> Targets:
    masks = batch["masks"].astype(jnp.float32) / 255 if "masks" in batch else None
    return Targets(batch["boxes"], batch["labels"], batch.get("usual"), masks, batch.get("seed"))
