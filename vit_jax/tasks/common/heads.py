"""A task that puts a head on any backbone, and makes a new one small enough for a CPU."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax

from vit_jax.core.log import log
from vit_jax.core.trees import Variables
from vit_jax.data.loader import Batch
from vit_jax.layers.kernels.choosing import plain_only
from vit_jax.models.common.inheriting import backbone_in
from vit_jax.models.common.registry import find_model, split_name
from vit_jax.runtime import hardware
from vit_jax.runtime.macs import count_macs
from vit_jax.tasks.common.images import ImageTask
from vit_jax.training.config import set_unset
from vit_jax.weights.description import Description


class HeadTask(ImageTask):
    """The head's class may state its `small_options` and its `cpu_side`.

    Attributes:
      head: the name of the head, where `model.name` leaves it out.
      usual_resolution: for a new head on a GPU or TPU. None: the backbone's own.
      head_options: those of a small head, which the user's own override.
    """

    class Config(ImageTask.Config, without=("preprocess.crop_fraction",)):
        small_head: bool | None = False  # Fewer and narrower layers. None: for a new head on a CPU.

    head: ClassVar[str]
    usual_resolution: ClassVar[Any] = None
    has_new_head = False
    head_options: Mapping[str, Any] = {}

    def choose_model(self) -> str:
        head, backbone = split_name(super().choose_model())
        name = f"{head or self.choose_head()}_{backbone}".rstrip("_")
        self._suit_machine(name)
        return name

    def choose_head(self) -> str:
        return self.head

    def cpu_resolution(self, side: int) -> tuple[int, int]:
        return side, side

    def new_description(self, **fields: Any) -> Description:
        self.default_options(**self.head_options)
        return super().new_description(**fields)

    def count_macs(self) -> int:
        """Of one example's forward pass in training."""

        def loss(variables: Variables, batch: Batch) -> Any:
            key = jax.random.key(0)
            return self.loss(variables, self.prepare(batch, key), key).total

        with plain_only(True):
            traced = jax.make_jaxpr(loss)(self.abstract_variables, self.largest_batch())
        return count_macs(traced.jaxpr)

    @classmethod
    def suits(cls, dataset: str, fields: Mapping[str, Any]) -> float:
        return 0

    def _suit_machine(self, name: str) -> None:
        config, spec, is_cpu = self.config, find_model(name), hardware.platform() == "cpu"
        is_new = not (self.earlier and spec.takes_head(backbone_in(self.earlier)["head"]))
        self.has_new_head = is_new
        if config.resolution is None and (is_new or not self.earlier.task):
            side = getattr(spec.kind, "cpu_side", 0)
            if is_cpu and side and not spec.body.exact_input:
                config.resolution = self.cpu_resolution(side)
                log.info(f"To suit a CPU, images get {side} px. Set --config.resolution for more.")
            elif is_new:
                config.resolution = self.usual_resolution
        set_unset(config, small_head=is_cpu and is_new)
        if config.small_head:
            self.head_options = getattr(spec.kind, "small_options", {})
            log.info("The head is a small one. For the paper's, set --config.small_head=false.")
