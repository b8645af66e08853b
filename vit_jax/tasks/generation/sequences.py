"""The tasks of the models that write an image token by token."""

import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, Rate
from vit_jax.core.trees import Variables
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset, Examples
from vit_jax.data.loader import Batch
from vit_jax.data.sources.partly_labelled import open_partly_labelled
from vit_jax.models.common.inheriting import backbone_in
from vit_jax.models.common.registry import find_model
from vit_jax.models.generators.vqgan.model import Vqgan
from vit_jax.tasks.common import vocabularies
from vit_jax.tasks.common.classes import Classes
from vit_jax.tasks.common.images import FileColumns
from vit_jax.tasks.common.terms import as_loss
from vit_jax.tasks.generation.base import GenerationTask
from vit_jax.tasks.generation.predictor import CodeGenerator, PixelGenerator
from vit_jax.tasks.generation.texts import TextGenerator, open_described
from vit_jax.training.task import Loss, Objective, register_task
from vit_jax.weights.description import Description

_SAMPLED = 200_000  # Photos, whose captions give the vocabulary.


class _SequenceTask(GenerationTask):
    """Its batches hold a `condition` too."""

    class Config(GenerationTask.Config):
        conditional: bool | None = None  # Learn the classes too. None: if the data has them.
        unconditional_share: Rate = 0.1  # Of the images, those that come without class or text.

    def is_stated(self) -> bool:
        return self.has_fields("train_size") and (self.is_sized() or bool(self.config.init))

    def open_data(self) -> Dataset:
        config = self.config
        if config.conditional is not False:
            data = open_partly_labelled(
                self.given_dataset(), config.tfds_data_dir, Columns.of_run(config, self.saved)
            )
            is_labelled = bool(data.data.classes) and not data.data.multi_label
            if config.conditional and not is_labelled:
                raise UserError(
                    f"conditional needs one class for each image, unlike {data.data.name}."
                )
            # Unasked, no image is left out for want of a label.
            if is_labelled and (config.conditional or data.every is None):
                config.conditional = True
                return data.data
        config.conditional = False
        return super().open_data()

    def find_classes(self, data: Dataset, train: Examples) -> Classes:
        if data.classes:
            return super().find_classes(data, train)
        return Classes(
            0, None, np.zeros(0, int), kept=self.continues and not self.earlier.num_classes
        )

    def new_description(self, **fields: Any) -> Description:
        self.config.num_classes = self.config.num_classes or None
        return super().new_description(**fields | {"num_classes": fields["num_classes"] or 0})

    def as_row(self, example: tuple[Any, Any], rng: np.random.Generator) -> Batch:
        target = None if rng.random() < self.config.unconditional_share else example[1]
        if isinstance(target, list):
            target = target[rng.integers(len(target))]
        return super().as_row(example, rng) | {"condition": self._net.conditions([target])[0]}

    def largest_batch(self) -> Batch:
        return {
            "input": self.preprocessing.blank()[None],
            "condition": self._net.conditions([None]),
        }

    def loss(self, variables: Variables, batch: Batch, key: Array) -> Loss:
        inputs = self.preprocessing.normalize(batch["input"]), batch["condition"]
        losses, collections = self.apply(variables, *inputs, key=key, method="losses")
        return as_loss(self.terms(losses), collections)

    def terms(self, losses: Array) -> dict[str, Array]:
        """[N] each, from the tokens' losses [N, T]."""
        return {"image_loss": losses.mean(1)}

    @functools.cached_property
    def _net(self) -> Any:
        return self.Predictor(self.model, {}, self.description)


@register_task("pixel_generation")
class PixelGeneration(_SequenceTask):
    class Config(_SequenceTask.Config):
        best_metric: str | None = "-bits_per_dim"

    Predictor = PixelGenerator
    recipe = "generate:pixels"
    family, cpu_size, cpu_macs, rates = "image_transformer", (16, 16), 2.5e12, (4e-3, 5e-4)
    usual_batches = 2

    def new_description(self, **fields: Any) -> Description:
        if self.is_small:
            self.default_options(span=self.preprocessing.shape[1] * self.preprocessing.channels)
        return super().new_description(**fields)


class _CodeTask(_SequenceTask):
    """The VQ-GAN of `init` stays as it is."""

    class Config(_SequenceTask.Config):
        best_metric: str | None = "-bits_per_code"

    cpu_macs, rates, usual_batches = 4e12, (3e-3, 3e-4), 8

    def read_inputs(self, *, planning: bool) -> None:
        if not (self.config.init or planning):
            raise UserError(
                "This model writes a VQ-GAN's codes. Train --config=generate:vqgan, and add "
                "--config.init=WORKDIR."
            )
        super().read_inputs(planning=planning)

    def choose_model(self) -> str:
        if self.earlier and not issubclass(
            find_model(backbone_in(self.earlier)["model"]).kind, Vqgan
        ):
            raise UserError(
                f"init must be a VQ-GAN, or a model on one, and not this {self.earlier.model}."
            )
        return super().choose_model()

    def input_size(self, usual: tuple[int, int], train: Examples | None) -> tuple[int, ...]:
        return Vqgan.usual_shape[:2]

    def objectives(self) -> Mapping[str, Objective]:
        return {
            "loss": Objective(
                self.loss, sorted(self.abstract_variables["params"].keys() - {"backbone"})
            )
        }


@register_task("code_generation")
class CodeGeneration(_CodeTask):
    Predictor = CodeGenerator
    recipe, family = "generate:prior", "prior"


class TextColumns(FileColumns):
    caption: str | None = None  # The column of the captions. None: found by its name.


@register_task("text_to_image")
class TextToImageGeneration(_CodeTask):
    class Config(_CodeTask.Config, without=("conditional",)):
        columns: TextColumns = TextColumns()
        # The most pieces of a new vocabulary. None: up to 8,000, and fewer for little text.
        vocab_size: Count | None = None
        # The text's share of the loss. None: all tokens count alike.
        text_share: Rate | None = 0.125

    Predictor = TextGenerator
    recipe, family = "generate:text_to_image", "text_to_image"
    train: Any

    def open_data(self) -> Dataset:
        return open_described(
            self.given_dataset(), self.config.tfds_data_dir, Columns.of_run(self.config, self.saved)
        )

    def new_description(self, **fields: Any) -> Description:
        if self.continues:
            return super().new_description(**fields, extras=self.earlier.extras)
        texts = [*self.data.classes] if self.data else []
        if self.data and not texts:
            texts = self.train.sample(_SAMPLED).captions()[0]
        return super().new_description(
            **fields, extras=vocabularies.learn(self, texts, "text_vocabulary", "text_length")
        )

    def terms(self, losses: Array) -> dict[str, Array]:
        text, image = jnp.split(losses, [length := self.model.text_length], 1)
        share = (
            length / losses.shape[1] if self.config.text_share is None else self.config.text_share
        )
        return {"text_loss": share * text.mean(1), "image_loss": (1 - share) * image.mean(1)}
