"""A task whose pictures may be judged by a critic that learns too, and by a trained backbone."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Amount, Count, Rate
from vit_jax.core.trees import Variables
from vit_jax.data.image.preprocessing import to_pixel_range
from vit_jax.data.loader import Batch
from vit_jax.models.common.criticised import CRITIC
from vit_jax.tasks.common.consulted import without_teacher
from vit_jax.tasks.common.perceptual import Perception
from vit_jax.tasks.common.synthesis import SynthesisTask
from vit_jax.tasks.common.terms import as_loss
from vit_jax.training.task import Loss, Objective
from vit_jax.weights.description import TEACHER, Description

Terms = dict[str, Array]  # [N] each, with their weights.

_PERCEPTION = "perception"  # Among a description's extras.
_PENALTY, _DRIFT = 10.0, 1e-3


class Made(NamedTuple):
    """`real` and `fake` are alike in shape. `more` is for the task's own use."""

    real: Array
    fake: Array
    terms: Terms
    collections: Variables
    more: Any = None


class AdversarialTask(SynthesisTask):
    """A subclass defines `make`. Each step trains any critic, and then the model.

    Attributes:
      wasserstein: the critic's loss has a gradient penalty. Otherwise it is the hinge loss.
    """

    class Config(SynthesisTask.Config):
        adversarial: Amount = 0.0  # The weight of the critic's verdict. With 0 there is no critic.
        critic_from: Rate = 0.0  # The share of the run after which the critic joins.
        # The model is updated once in so many steps, and the critic in each.
        critic_steps: Count = 1
        critic_lr_scale: Amount = 1.0  # A factor on the critic's learning rate.
        # A trained backbone, whose features of both images must agree.
        perceptual: str | None = None
        perceptual_weight: Amount = 1.0  # The weight of that loss.

    wasserstein: ClassVar[bool] = False
    perception: Perception | None = None

    @abc.abstractmethod
    def make(self, variables: Variables, batch: Batch, key: Array) -> Made: ...

    def new_description(self, **fields: Any) -> Description:
        config, self._perceiving = self.config, dict[str, np.ndarray]()
        if config.get("perceptual"):
            if self.saved:
                self.perception = Perception(
                    Description.from_json(self.earlier.extras[_PERCEPTION]), config.dtype
                )
            else:
                self.perception, self._perceiving = Perception.read(config.perceptual, config.dtype)
            fields["extras"] = {_PERCEPTION: self.perception.description.to_json()}
        self.default_options(has_critic=config.adversarial > 0)
        if config.model.has_critic != (config.adversarial > 0):
            raise UserError("model.has_critic follows from adversarial. Leave it unset.")
        return super().new_description(**fields)

    def init(self, key: Array) -> Variables:
        return {
            **super().init(key),
            **({TEACHER: self.perception.placeholders()} if self.perception else {}),
        }

    def pretrained(self) -> dict[str, np.ndarray]:
        arrays, self._perceiving = self._perceiving, {}
        return super().pretrained() | arrays

    def objectives(self) -> Mapping[str, Objective]:
        config, own = self.config, Objective(self.own_loss, whole_batch=self.whole_batch)
        if not config.adversarial:
            return {"loss": own}
        rates = {name: config.critic_lr_scale * config[name] for name in ("base_lr", "end_lr")}
        parts = sorted(self.abstract_variables["params"].keys() - {CRITIC})
        return {
            CRITIC: Objective(
                self.critic_loss, CRITIC, rates, self.whole_batch, start=self._critic_start
            ),
            "generator": dataclasses.replace(own, params=parts, every=config.critic_steps),
        }

    def own_loss(self, variables: Variables, batch: Batch, key: Array, step: Array) -> Loss:
        making, judging = jax.random.split(key)
        made = self.make(without_teacher(variables), batch, making)
        terms = made.terms | self.likeness(variables, made.real, made.fake)
        if self.config.adversarial:
            weight = self.config.adversarial * self.balance(variables, made, judging)
            verdict = self.verdict(variables, made.fake, judging).mean(1)
            terms["adversarial_loss"] = -jnp.where(step >= self._critic_start, weight, 0) * verdict
        return as_loss(terms, made.collections)

    def critic_loss(self, variables: Variables, batch: Batch, key: Array) -> Loss:
        making, first, second, mixing = jax.random.split(key, 4)
        real, fake = jax.lax.stop_gradient(self.make(without_teacher(variables), batch, making)[:2])
        on_real, on_fake = (
            self.verdict(variables, real, first),
            self.verdict(variables, fake, second),
        )
        if not self.wasserstein:
            return as_loss({"hinge_loss": hinge_loss(on_real, on_fake)}, {})
        share = jax.random.uniform(mixing, (len(real), *[1] * (real.ndim - 1)))
        slopes = jax.grad(lambda x: self.verdict(variables, x, first).mean(1).sum())(
            fake + share * (real - fake)
        )
        return as_loss(wasserstein_terms(on_real.mean(1), on_fake.mean(1), slopes), {})

    def likeness(self, variables: Variables, real: Array, fake: Array) -> Terms:
        """The terms that compare the two pictures and nothing else."""
        if not self.perception:
            return {}
        pixels = (
            to_pixel_range(x.reshape(-1, *x.shape[-3:]), self.preprocessing) for x in (real, fake)
        )
        distance = (
            self.perception.distance(variables[TEACHER], *pixels).reshape(len(real), -1).mean(1)
        )
        return {"perceptual_loss": self.config.perceptual_weight * distance}

    def verdict(self, variables: Variables, pictures: Array, key: Array) -> Any:
        """[N, patches]."""
        return self.model.apply(without_teacher(variables), pictures, method="criticise")

    def balance(self, variables: Variables, made: Made, key: Array) -> Array | float:
        """A further factor on the critic's verdict."""
        return 1.0

    @property
    def _critic_start(self) -> int:
        return int(self.config.get("critic_from", 0) * self.config.total_steps)


def hinge_loss(on_real: Array, on_fake: Array) -> Array:
    return (jax.nn.relu(1 - on_real) + jax.nn.relu(1 + on_fake)).mean(1) / 2


def wasserstein_terms(on_real: Array, on_fake: Array, slopes: Array) -> Terms:
    """`slopes` is the score's gradient at pictures between the two (Gulrajani et al., 2017)."""
    steepness = jnp.sqrt(jnp.square(slopes).reshape(len(slopes), -1).sum(1) + 1e-12)
    penalty = _PENALTY * jnp.square(steepness - 1) + _DRIFT * jnp.square(on_real)
    return {"wasserstein_loss": on_fake - on_real, "penalty": penalty}


def mean_error(first: Array, second: Array) -> Array:
    """[N]: the mean absolute difference."""
    return jnp.abs(first - second).reshape(len(first), -1).mean(1)
