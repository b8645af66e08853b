"""What the tasks that make new images share."""

from typing import Any

import numpy as np

from vit_jax.core.fields import Fields
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset, Examples
from vit_jax.data.loader import Batch
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.tasks.common.synthesis import SynthesisTask
from vit_jax.training.config import set_unset


class Mirroring(Fields):
    flip: bool = False  # Mirror half of the images. The model then makes mirrored ones too.


class GenerationTask(SynthesisTask):
    """Its batches hold `input`. Each evaluation puts samples into TensorBoard."""

    class Config(SynthesisTask.Config, without=("preprocess.mean", "preprocess.std")):
        augment: Fields = Mirroring()

    usual_batches = 4

    def open_data(self) -> Dataset:
        columns = Columns.of_run(self.config, self.saved).aiming_at(None)
        return open_dataset(self.given_dataset(), self.config.tfds_data_dir, columns=columns)

    def resolve_input(self, train: Examples | None) -> None:
        if not self.config.init:
            set_unset(self.config.preprocess, crop_fraction=1.0, interpolation="bicubic")
        super().resolve_input(train)

    def input_size(self, usual: tuple[int, int], train: Examples | None) -> tuple[int, ...]:
        shape = train and train.fixed_shape()
        return (
            shape[:2] if shape and shape[0] * shape[1] <= max(usual[0] * usual[1], 32**2) else usual
        )

    def random_view(self, item: Any, rng: np.random.Generator) -> np.ndarray:
        return self.preprocessing.view(item)[
            :, :: -1 if self.augment.flip and rng.random() < 0.5 else 1
        ]

    def as_row(self, example: tuple[Any, Any], rng: np.random.Generator) -> Batch:
        return {"input": self.random_view(example[0], rng)}

    def evaluators(self) -> list[Any]:
        net = self.Predictor(self.model, {}, self.description)
        return (
            [
                *super().evaluators(),
                net.painter(self.held_out if len(self.held_out) else self.train),
            ]
            if self.data
            else []
        )
