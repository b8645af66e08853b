"""Noisy Student (Xie et al., 2020): learn a teacher's labels, but on augmented images."""

import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.core.fields import PositiveShare, Rate
from vit_jax.core.trees import Variables
from vit_jax.data.loader import Batch
from vit_jax.tasks.classification.distillation import Teacher
from vit_jax.tasks.classification.semisupervised.task import SemiSupervised, flat, side_by_side
from vit_jax.tasks.common import losses
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss, register_task
from vit_jax.weights.description import TEACHER


@register_task("noisy_student")
class NoisyStudent(SemiSupervised):
    class Config(SemiSupervised.Config):
        confidence: Rate = 0.3  # An image is left out if the teacher is less sure of its class.
        temperature: PositiveShare = 1.0  # Divides the teacher's logits, which sharpens its labels.

    def check_given(self) -> None:
        if self.config.dataset and not self.config.teacher.source:
            raise UserError(
                "A student needs a teacher. Train one on the labels alone, and name its workdir "
                "with --config.teacher.source."
            )
        super().check_given()

    def read_teacher(self) -> Teacher:
        return super().read_teacher() or self.teacher_like_student()  # The latter, in a plan.

    def loss(
        self, variables: Variables, batch: Batch, key: Array, step: Array | None = None
    ) -> Loss:
        config, labels, count = self.config, batch["label"], len(batch["label"])
        assert self.teacher
        taught = self.teacher.logits(variables[TEACHER], flat(batch["clean"]))
        is_sure = jax.nn.softmax(taught).max(-1) >= config.confidence
        images = self.preprocessing.normalize(side_by_side(batch))
        logits, collections = self.own_pass(variables, images, key=key)
        logits = jnp.float32(logits).reshape(count, -1, logits.shape[-1])
        targets = losses.as_targets(labels, logits.shape[-1], config.label_smoothing)
        own = self.example_losses(logits[:, 0], targets).sum()
        pseudo = self.example_losses(
            flat(logits[:, 1:]), jax.nn.softmax(taught / config.temperature)
        )
        pseudo, kept = jnp.where(is_sure, pseudo, 0).sum(), is_sure.sum()
        metrics = dict(
            accuracy=Mean(losses.top_is_right(logits[:, 0], labels).sum(), count),
            label_loss=Mean(own, count),
            teacher_loss=Mean(pseudo, kept),
            confident=Mean(kept, len(is_sure)),
        )
        return Loss(own + pseudo, count + kept, metrics, collections)
