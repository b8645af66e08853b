"""What the tasks without labels share: their data, and how a run is watched."""

from typing import Any, ClassVar

import numpy as np

from vit_jax.core.fields import Count
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset, Examples
from vit_jax.data.loader import Batch
from vit_jax.data.sources.partly_labelled import open_partly_labelled
from vit_jax.tasks.common.pretraining import PretrainingTask
from vit_jax.tasks.selfsupervised.predictor import NEIGHBOURS, SelfSupervised


class SelfSupervisedTask(PretrainingTask):
    """Its batches hold only `input`. Any labels serve only to score the features."""

    class Config(PretrainingTask.Config):
        # Where there are labels: the training images among which evaluation finds neighbours.
        neighbour_examples: Count = 10_000

    Predictor: ClassVar[Any] = SelfSupervised
    may_change = (*PretrainingTask.may_change, "neighbour_examples")

    def open_data(self) -> Dataset:
        columns, folder = Columns.of_run(self.config, self.saved), self.config.tfds_data_dir
        self._opened = open_partly_labelled(self.given_dataset(), folder, columns)
        return self._opened.data

    def divide(self, data: Dataset) -> tuple[Examples, Examples]:
        # A training split of its own, such as STL-10's `unlabelled`, may lack the labels.
        train, held_out = super().divide(data)
        self._labelled = self._opened.data.whole_train() if self.config.train_split else train
        if self.config.train_split:
            return train.unlabelled(), held_out
        return self._opened.with_unlabelled(train), held_out

    def as_row(self, example: tuple[Any, Any], rng: np.random.Generator) -> Batch:
        return {"input": self.random_view(example[0], rng)}

    def evaluators(self) -> list[Any]:
        if not len(self.held_out):
            return []
        config, known = self.config, None
        if self.data.classes and not self.data.multi_label:
            known = self._labelled.unseen(self.held_out.remembered())
            known = known.sample(min(config.neighbour_examples, len(known))) if len(known) else None
        net = self.Predictor(self.model, {}, self.description)
        scorer = net.scorer(self.held_out, known, NEIGHBOURS, config.batch_eval)
        return [scorer, *net.painters(self.held_out)]
