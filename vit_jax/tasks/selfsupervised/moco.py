"""MoCo v3 (Chen et al., 2021): one view of an image must pick the other out of the whole batch."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from pydantic import Field

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Fields, Number, Rate
from vit_jax.core.trees import Variables, named_leaves
from vit_jax.data.loader import Batch
from vit_jax.layers.directions import unit
from vit_jax.tasks.common.contrast import softmax_sums
from vit_jax.tasks.common.pretraining import spread_of
from vit_jax.tasks.selfsupervised.task import SelfSupervisedTask
from vit_jax.tasks.selfsupervised.views import TwoViews
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss, register_task

MOMENTUM = "momentum"  # The collection of the slow copy, which gives the keys.
_COPIED = ("backbone", "projector")


@register_task("moco")
class MomentumContrast(SelfSupervisedTask):
    class Config(
        SelfSupervisedTask.Config, without=("augment.mixup", "augment.cutmix", "augment.repeats")
    ):
        temperature: Annotated[Number, Field(ge=1e-3)] = 0.2  # Divides the cosines.
        key_momentum: Rate = 0.99  # Of the slow copy at the start. It rises to 1 by a cosine.
        # Keep a ViT's patch embedding as it starts, which the paper finds to steady training.
        freeze_patches: bool = True
        augment: Fields = TwoViews(min_crop_area=0.2, flip=True, color_jitter=0.4)

    recipe = "selfsupervised:moco"
    head, whole_batch = "moco", True
    small_options: ClassVar[Mapping[str, Any]] = dict(projector_width=256, key_width=64)
    usual_rate, cost = 3e-4, 2.7

    def derive(self) -> None:
        config = self.config
        super().derive()
        if config.batch < 2:
            raise UserError("MoCo compares the images of a batch, so it needs at least two.")
        has_patches = "backbone/embedding/kernel" in named_leaves(self.abstract_variables["params"])
        if config.freeze_patches and has_patches and not self.saved:
            config.frozen = (*(config.frozen or ()), "backbone/embedding")
        starts = tuple(f"params/{part}/" for part in _COPIED)
        copied = {k: x.copy() for k, x in self.first_arrays.items() if k.startswith(starts)}
        self.first_arrays |= {k.replace("params", MOMENTUM, 1): x for k, x in copied.items()}

    def init(self, key: Array) -> Variables:
        variables = super().init(key)
        return variables | {MOMENTUM: {part: variables["params"][part] for part in _COPIED}}

    def random_view(self, item: Any, rng: np.random.Generator) -> Any:
        return self.augment.both(item, self.preprocessing, rng)

    def loss(self, variables: Variables, batch: Batch, key: Array) -> Loss:
        own = {name: tree for name, tree in variables.items() if name != MOMENTUM}
        slow, count = own | {"params": variables[MOMENTUM]}, len(batch["input"])
        # Each image's two views stay side by side, and so on its device.
        views = self.preprocessing.normalize(batch["input"]).reshape(-1, *self.preprocessing.shape)
        first, second = jax.random.split(key)
        features, collections = self.apply(own, views, key=first)
        targets = jax.lax.stop_gradient(self.apply(slow, views, key=second)[0])
        features, targets = (x.reshape(count, 2, -1) for x in (features, targets))
        temperature, total, right = self.config.temperature, jnp.float32(0), jnp.int32(0)
        for view in (0, 1):
            queries = unit(self.model.apply(own, features[:, view], method="queries"))
            keys = unit(self.model.apply(slow, targets[:, 1 - view], method="keys"))
            losses, found = softmax_sums(queries / temperature, keys)
            total, right = total + 2 * temperature * losses, right + found
        metrics = spread_of(features[:, 0]) | {"matched": Mean(right, 2 * count)}
        return Loss(total, count, metrics, collections)

    def after_step(self, variables: Variables, step: Array) -> Variables:
        left = (1 + jnp.cos(np.pi * step / self.config.total_steps)) / 2
        fast = {part: variables["params"][part] for part in _COPIED}
        share = (1 - self.config.key_momentum) * left
        return variables | {MOMENTUM: optax.incremental_update(fast, variables[MOMENTUM], share)}
