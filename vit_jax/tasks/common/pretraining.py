"""A task that trains a backbone under a head of its own, and needs no classes."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from vit_jax.core.errors import Collapsed, UserError
from vit_jax.core.log import log
from vit_jax.core.machine import usable_cores
from vit_jax.data.dataset import Examples
from vit_jax.data.loader import Batch
from vit_jax.layers.directions import unit
from vit_jax.models.common.inheriting import backbone_in
from vit_jax.models.common.registry import split_name
from vit_jax.runtime import hardware
from vit_jax.tasks.common.budget import CPU_MACS_PER_CORE
from vit_jax.tasks.common.images import PASSES_PER_STEP, ImageTask
from vit_jax.training.config import set_unset
from vit_jax.training.metrics import Mean
from vit_jax.weights.description import Description

_SMALL_SIDE = 64  # Up to so many pixels, images get the small model.
_SMALL_VIT: dict[str, Any] = dict(width=96, depth=4, heads=3, mlp_dim=192, positions="sincos2d")
_SMALL_VIT |= dict(pool="average", keep_class_token=True)
_PATCHES_ALONG = 4  # At least.
_LEAST_SPREAD, _FIRST_CHECK = 3e-3, 50
_RATE_BATCH = 256


class PretrainingTask(ImageTask):
    """A subclass sets `head`, and logs `spread_of` its features among its metrics.

    Attributes:
      head: the name of the head, which `model.name` may leave out.
      usual_backbone: from scratch, unless the images are small or the run is on a CPU.
      small_options: what the head's options then are.
      usual_rate, usual_epochs: where the config leaves them open. The rate is for a batch of 256.
      cost: of training on an example, as a multiple of a classifier's.
    """

    class Config(ImageTask.Config, without=("num_classes", "reset_head", "keep_head")):
        pass

    head: ClassVar[str]
    usual_backbone: ClassVar[str] = "vit_s16"
    small_options: ClassVar[Mapping[str, Any]] = {}
    usual_rate: ClassVar[float] = 1.5e-4
    usual_epochs = 300
    cost: ClassVar[float] = 1.0

    def check_given(self) -> None:
        self.augment: Any = type(self.Config.augment)(**self.config.augment)
        self._is_open = not (self.config.model.name or self.config.init)
        if (head := split_name(self.config.model.name or "")[0]) not in (None, self.head):
            raise UserError(f"This task trains the head {self.head}, not {head}. Name a backbone.")

    def choose_model(self) -> str:
        named = split_name(self.config.model.name or "")[1]
        inherited = backbone_in(self.earlier)["model"] if self.earlier else self.usual_backbone
        return f"{self.head}_{named or inherited}"

    def resolve_input(self, train: Examples | None) -> None:
        if self._is_open and hardware.platform() == "cpu" and not (train and train.fixed_shape()):
            set_unset(self.config, resolution=_SMALL_SIDE)
        super().resolve_input(train)

    def new_description(self, **fields: Any) -> Description:
        if self._is_open and max(size := self.preprocessing.resolution) <= _SMALL_SIDE:
            name, options = self.small_backbone(size)
            given = self.config.model.to_dict() | {"name": f"{self.head}_{name}"}
            self.set_options(**{**options, **self.small_options, **given})
            log.info(
                "The model is a small one, at {}x{} px. For another, set model.name and "
                "resolution.".format(*size)
            )
        return super().new_description(**fields)

    def set_options(self, **options: Any) -> None:
        self.config.model = ConfigDict(self.config.model.to_dict() | options)

    def small_backbone(self, size: tuple[int, int]) -> tuple[str, Mapping[str, Any]]:
        """Its name and its options, for images of that `size`."""
        most = max(min(min(size) // _PATCHES_ALONG, 8), 1)
        patch = next(n for n in range(most, 0, -1) if math.gcd(*size) % n == 0)
        return "vit", _SMALL_VIT | {"patch_size": patch}

    def derive(self) -> None:
        config, devices = self.config, len(hardware.devices())
        on_cpu = hardware.platform() == "cpu"
        batch = min(128 if on_cpu else 128 * devices, 4096, max(config.train_size // 2, 2))
        set_unset(config, batch=math.ceil(batch / devices) * devices)
        if config.total_steps is None and config.epochs is None:
            examples = self.usual_epochs * config.train_size
            macs = PASSES_PER_STEP * self.cost * self.count_macs()
            if on_cpu and (most := int(CPU_MACS_PER_CORE * usable_cores() / macs)) < examples:
                log.info(
                    f"To suit a CPU, the run is kept to {most / config.train_size:.2g} passes over "
                    "the data. Set --config.epochs for more."
                )
                examples = most
            config.total_steps = math.ceil(examples / config.batch)
        set_unset(
            config, base_lr=float(f"{self.rate() * math.sqrt(config.batch / _RATE_BATCH):.3g}")
        )
        if self.whole_batch and config.batch > config.train_size:
            raise UserError(
                f"A batch of {config.batch} would hold some of the {config.train_size} images "
                "twice, as their own negatives. Lower --config.batch."
            )
        super().derive()

    def rate(self) -> float:
        """At a batch of 256. Narrower models take higher ones, and trained ones lower."""
        narrowness = 768 / self.description.options.get("width", 768)
        return self.usual_rate * narrowness / (10 if self.config.init else 1)

    def largest_batch(self) -> Batch:
        row = self.as_row((self.preprocessing.blank(), [""]), np.random.default_rng(0))
        return jax.tree.map(lambda x: np.asarray(x)[None], row)

    @classmethod
    def suits(cls, dataset: str, fields: Mapping[str, Any]) -> float:
        return 0

    def check_progress(self, step: int, means: Mapping[str, float]) -> None:
        config, spread = self.config, means.get("spread", 1)
        if step < max(config.warmup_steps, _FIRST_CHECK) or spread >= _LEAST_SPREAD:
            return
        pixels = np.float32(self.batches()[0]["input"])
        if len(pixels) > 1 and pixels.std(0).mean() < 1:
            cause = "The images themselves are all alike. Look at them with `vit-jax inspect`"
        else:
            cause = (
                f"The images differ, so base_lr ({config.base_lr:g}) or weight_decay "
                f"({config.weight_decay:g}) is too high, or the warm-up too short. Change that"
            )
        raise Collapsed(
            f"The features have collapsed by step {step}: they are the same for all images (their "
            f"spread is {spread:.1g}, of at most 1). {cause}, and train in a new workdir."
        )


def spread_of(features: Array) -> dict[str, Mean]:
    """How far the directions of [N, D] lie from their mean: 0 if all are one, and at most 1."""
    directions = unit(jax.lax.stop_gradient(features))
    spread = jnp.sqrt(directions.var(0).sum())
    return {"spread": Mean(spread, 1.0)} if len(features) > 1 else {}
