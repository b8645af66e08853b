"""TransGAN, as a task for the shared trainer."""

from typing import Any

import jax
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Amount
from vit_jax.core.trees import Variables
from vit_jax.data.loader import Batch
from vit_jax.tasks.common.adversarial import AdversarialTask, Made
from vit_jax.tasks.generation.base import GenerationTask
from vit_jax.tasks.generation.diff_augment import diff_augment
from vit_jax.tasks.generation.predictor import Generator
from vit_jax.training.config import derive_steps, set_unset
from vit_jax.training.task import register_task

_UNUSED = ("num_classes", "columns.label", "perceptual", "perceptual_weight", "critic_from")
_MANY_EPOCHS = 50


@register_task("transgan")
class GanTraining(GenerationTask, AdversarialTask):
    class Config(AdversarialTask.Config, GenerationTask.Config, without=_UNUSED):
        adversarial: Amount = 1.0  # The weight of the critic's verdict.
        # Change what the critic sees, lest it learn the images by heart. None: beyond 50 epochs.
        diff_augment: bool | None = None

    Predictor = Generator
    recipe = "generate:transgan"
    family, cpu_size, cpu_macs, rates = "transgan", (32, 32), 1e12, (1e-3, 1e-4)
    usual_batches, wasserstein = 8, True

    def check_given(self) -> None:
        if not self.config.adversarial:
            raise UserError("A GAN learns from its critic alone, so adversarial must be above 0.")
        super().check_given()

    def derive(self) -> None:
        super().derive()
        epochs = derive_steps(self.config) * self.config.batch / self.config.train_size
        set_unset(self.config, diff_augment=epochs > _MANY_EPOCHS)

    def make(self, variables: Variables, batch: Batch, key: Array) -> Made:
        real = self.preprocessing.normalize(batch["input"])
        noise = jax.random.normal(key, (len(real), self.model.noise_width))
        fake, collections = self.apply(variables, noise, real.shape[1:], key=key, method="paint")
        return Made(real, fake, {}, collections)

    def verdict(self, variables: Variables, pictures: Array, key: Array) -> Any:
        return super().verdict(
            variables, diff_augment(pictures, key) if self.config.diff_augment else pictures, key
        )
