"""A task whose model makes pictures. It needs no `init`, and suits its size to the machine."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import numpy as np

from vit_jax.core.log import log
from vit_jax.data.dataset import Examples
from vit_jax.data.loader import Batch
from vit_jax.models.common.registry import find_model
from vit_jax.runtime import hardware
from vit_jax.tasks.common.budget import derive_small_batches
from vit_jax.tasks.common.images import ImageTask
from vit_jax.training.config import set_unset
from vit_jax.weights.description import Description


class SynthesisTask(ImageTask):
    """
    Attributes:
      family: the model, unless the config or `init` names another. On a CPU it then has its
        `small_options`, and `is_small` is set.
      cpu_size: the height and the width of its input there.
      cpu_macs: of the forward passes on each core. A constant, so that a command gives one run.
      usual_batches: a factor on the batch.
      rates: the learning rate of a small model, and of another.
    """

    class Config(ImageTask.Config, without=("reset_head", "keep_head", "init_grid")):
        pass

    family: ClassVar[str]
    cpu_size: ClassVar[tuple[int, int]]
    cpu_macs: ClassVar[float]
    usual_batches: ClassVar[int] = 1
    usual_epochs: ClassVar[int] = 100
    rates: ClassVar[tuple[float, float]]
    is_small = False

    def check_given(self) -> None:
        self._is_named = bool(self.config.model.name)
        if not (self._is_named or self.config.init):
            self.config.model.name = self.family
        super().check_given()

    def is_sized(self) -> bool:
        return self.config.resolution is not None or self._is_named

    def choose_model(self) -> str:
        if not (self._is_named or self.continues):
            self.config.model.name, self.is_small = self.family, hardware.platform() == "cpu"
        return super().choose_model()

    def resolve_input(self, train: Examples | None) -> None:
        if not self.config.init:
            usual = find_model(self.config.model.name).kind.usual_shape[-3:-1]
            set_unset(
                self.config,
                resolution=self.input_size(self.cpu_size if self.is_small else usual, train),
            )
        super().resolve_input(train)

    def input_size(self, usual: tuple[int, int], train: Examples | None) -> tuple[int, ...]:
        return usual

    def new_description(self, **fields: Any) -> Description:
        if self.is_small:
            self.default_options(**find_model(self.config.model.name).kind.small_options)
            log.info(
                "To suit a CPU, the model is a small one at {}x{} px. ".format(
                    *self.preprocessing.resolution
                )
                + f"For the full size, set --config.model.name={self.family}."
            )
        return super().new_description(**fields)

    def derive(self) -> None:
        def on_cpu(cores: int) -> int:
            return min(int(cores * self.cpu_macs / self.count_macs()), usual)

        config = self.config
        usual = self.usual_epochs * max(config.train_size, 1000)
        derive_small_batches(config, self.unit, usual, on_cpu, scale=self.usual_batches)
        set_unset(config, base_lr=self.rates[not self.is_small])
        super().derive()

    def largest_batch(self) -> Batch:
        row = self.as_row((self.preprocessing.blank(), 0), np.random.default_rng(0))
        return jax.tree.map(lambda x: np.asarray(x)[None], row)

    @classmethod
    def suits(cls, dataset: str, fields: Mapping[str, Any]) -> float:
        return 0
