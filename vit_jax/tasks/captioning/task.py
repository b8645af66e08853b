"""Captions for photos, as a task for the shared trainer."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from vit_jax.core.fields import Count, Fields, Rate
from vit_jax.core.tokens import PAD, START, pad
from vit_jax.core.trees import Variables
from vit_jax.data.captions.reading import CaptionColumns
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset
from vit_jax.data.loader import Batch
from vit_jax.data.text.vocabulary import Vocabulary
from vit_jax.tasks.captioning.predictor import CaptionPredictor
from vit_jax.tasks.common import vocabularies
from vit_jax.tasks.common.budget import derive_small_batches
from vit_jax.tasks.common.heads import HeadTask
from vit_jax.tasks.common.terms import token_losses
from vit_jax.training.config import set_unset
from vit_jax.training.task import Loss, register_task
from vit_jax.weights.description import Description

_CPU_MACS_PER_CORE = 12e12  # Of the forward passes. A constant, so that a command gives one run.
_SAMPLED = 200_000


@register_task("captioning")
class Captioning(HeadTask):
    """Its batches hold `input`, and `ids` [K, T] for up to K of that photo's captions."""

    class Config(
        HeadTask.Config,
        without=("num_classes", "reset_head", "keep_head", "tfds_data_dir", "augment.repeats"),
    ):
        best_metric: str | None = "cider"
        columns: Fields = CaptionColumns()  # type: ignore[assignment]
        captions: Count | None = None  # Of one input, to learn at once. None: up to 5.
        # The most pieces of a new vocabulary. None: up to 8,000, and fewer for little text.
        vocab_size: Count | None = None
        label_smoothing: Rate = 0.1  # The share of each target that goes to the whole vocabulary.

    Predictor = CaptionPredictor
    recipe = "caption"
    head = "captioner"
    usual_epochs, usual_batches = 15, 4
    train: Any

    def open_data(self) -> Dataset:
        columns = Columns.of_run(self.config, self.saved) if "columns" in self.config else Columns()
        return self.Predictor.reader(self.given_dataset(), columns)

    def texts(self) -> list[list[str]]:
        """The captions of some training examples."""
        return [lines.split("\n") for lines in self.train.sample(_SAMPLED).lines]

    def new_description(self, **fields: Any) -> Description:
        config, texts = self.config, self.texts() if self.data and not self.saved else []
        set_unset(config, captions=min(max(map(len, texts), default=5), 5))
        if not self.has_new_head:
            return super().new_description(**fields, extras=self.earlier.extras)
        every = [caption for own in texts for caption in own]
        extras = vocabularies.learn(self, every, "caption_vocabulary", "caption_length")
        return super().new_description(**fields, extras=extras)

    def derive(self) -> None:
        def on_cpu(cores: int) -> int:
            return min(int(cores * _CPU_MACS_PER_CORE / self.count_macs()), usual)

        config = self.config
        usual = self.usual_epochs * max(config.train_size, 200)
        derive_small_batches(config, self.unit, usual, on_cpu, scale=self.usual_batches)
        set_unset(config, frozen=("backbone",) if config.init and not config.lora.rank else ())
        rate = 0.2 / self.model.caption_width / (1 if self.has_new_head else 5)
        set_unset(
            config, freeze_batch_norm=bool(config.init), head_lr_scale=10.0 if config.init else 1.0
        )
        set_unset(config, base_lr=float(f"{rate / config.head_lr_scale:.3g}"))
        super().derive()

    def as_row(self, example: tuple[Any, Any], rng: np.random.Generator) -> Batch:
        photo, captions = example
        ids = self.as_ids([captions[n] for n in rng.permutation(len(captions))])
        return {"input": self.random_view(photo, rng), "ids": ids}

    def as_ids(self, captions: Sequence[str]) -> np.ndarray:
        """[K, 1 + caption_length], from the start token on. A spare row is all padding."""
        count, length = self.config.captions, self.model.caption_length
        rows = [[START, *ids][: length + 1] for ids in self._vocabulary.encode(captions[:count])]
        return np.stack([pad(row, length + 1) for row in rows + [[]] * (count - len(rows))])

    def largest_batch(self) -> Batch:
        return {"input": self.preprocessing.blank()[None], "ids": self.as_ids([])[None]}

    def loss(self, variables: Variables, batch: Batch, key: jax.Array) -> Loss:
        images, ids = self.preprocessing.normalize(batch["input"]), batch["ids"]
        logits, collections = self.apply(variables, images, ids[..., :-1], key=key)
        losses = token_losses(logits, ids[..., 1:], self.config.label_smoothing)
        return Loss(losses.sum(), (ids[..., 1:] != PAD).sum(), collections=collections)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return self.Predictor(self.model, {}, self.description).vocabulary
