"""A loaded text-to-image model."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, checked
from vit_jax.core.log import log
from vit_jax.core.tokens import UNKNOWN, pad
from vit_jax.core.trees import Variables
from vit_jax.data.captions import reading
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset, Examples
from vit_jax.data.loader import Batch
from vit_jax.data.memory import Memory
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.data.sources.lazy import NoCaptions
from vit_jax.tasks.common import evaluating, vocabularies
from vit_jax.tasks.common.features import unit_length
from vit_jax.tasks.common.predictor import Program, Result, load_predictor
from vit_jax.tasks.generation.predictor import SHOWN, CodeGenerator, sampling
from vit_jax.training.evaluation import Evaluator


def open_described(dataset: Any, tfds_data_dir: Any, columns: Columns) -> Dataset:
    """Images with captions, or else with classes, whose names then serve as captions."""
    try:
        if "label" not in columns.given:
            return reading.open_captions(dataset, columns)
    except NoCaptions:
        if "caption" in columns.given:
            raise
    if (data := open_dataset(dataset, tfds_data_dir, columns=columns)).multi_label:
        raise UserError(f"{data.name} has several classes for an image. Give each image a caption.")
    return data


class TextGenerator(CodeGenerator):
    reads = ("bits of captioned codes",)

    def generate(
        self,
        count: int = 16,
        *,
        seed: int = 0,
        label: Any = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        text: str | None = None,
        rerank: Any = None,
        candidates: int = 8,
    ) -> np.ndarray:
        """Of so many `candidates` for each image, the model `rerank` picks the most like `text`."""
        if label is not None and text is not None:
            raise UserError("Give a label or a text, and not both.")
        text = text if (index := self.index_of(label)) is None else self.labels[index]
        self._check_text(text or "")
        judge = None if rerank is None else load_predictor(rerank)
        if judge and not (text and hasattr(judge, "embed_texts")):
            raise UserError("rerank needs a text, and a model of images and text such as CLIP.")
        tries = checked("candidates", candidates, Count) if judge else 1
        conditions = self.conditions([text]).repeat(checked("count", count, Count) * tries, 0)
        images = self.drawn(conditions, seed, **sampling(temperature, top_k))
        if not judge:
            return images
        scores = unit_length(judge.embed(images)) @ judge.embed_texts(text)[0]
        return images[tries * np.arange(count) + scores.reshape(count, tries).argmax(1)]

    def conditions(self, targets: Sequence[Any]) -> np.ndarray:
        """Of a photo's captions, the first counts."""
        firsts = (x[0] if isinstance(x, list) else x for x in targets)
        texts = [x or "" if isinstance(x, str | None) else self.labels[x] for x in firsts]
        length = self.model.text_length
        return np.stack([pad(ids[:-1][:length], length) for ids in self.vocabulary.encode(texts)])

    def open_data(self, dataset: Any, tfds_data_dir: Any = None, columns: Any = None) -> Dataset:
        chosen = Columns.of_model(self.description.columns, columns, (*reading.ROLES, "label"))
        return open_described(dataset, tfds_data_dir, chosen).knowing(
            self.description.memory or Memory(is_partial=True)
        )

    def to_score(
        self, data: Dataset, split: str | None, include_seen: bool
    ) -> tuple[Examples, int | None]:
        if not data.classes:
            return super().to_score(data, split, include_seen)
        if not self.labels:
            raise UserError(f"This model has learned from captions, and {data.name} has none.")
        return evaluating.to_score(self.description, data, split, include_seen)

    def evaluator(self, examples: Examples, batch: int | None) -> Callable[..., Result]:
        def row(example: tuple[Any, Any]) -> Batch:
            return {
                "input": self.preprocess.view(example[0]),
                "text": self.conditions([example[1]])[0],
            }

        return Evaluator(examples, row, self.measure, batch=self.usual_batch(batch))

    def measure(self, variables: Variables, batch: Batch) -> Mapping[str, Any]:
        return {
            self.output: self.model.apply(
                variables, self.preprocess.normalize(batch["input"]), batch["text"]
            )
        }

    def imitations(self, real: np.ndarray, targets: Sequence[Any]) -> np.ndarray:
        return self.drawn(self.conditions(targets), 0)

    def shown(self, examples: Examples) -> list[Any]:
        if self.labels or not len(examples):
            return super().shown(examples)
        return [examples[n % len(examples)][1] for n in range(SHOWN)]

    def program(self) -> Program:
        about, files = vocabularies.exported(self.vocabulary)
        return super().program()._replace(about=about, files=files)

    @functools.cached_property
    def vocabulary(self) -> Any:
        return vocabularies.of(self.description)

    def _check_text(self, text: str) -> None:
        (ids,) = self.vocabulary.encode([text])
        if len(ids) - 1 > self.model.text_length:
            log.warning(
                "The model reads only the start of the text: "
                f"{self.vocabulary.decode(ids[: self.model.text_length])!r}."
            )
        if UNKNOWN in ids:
            log.warning("The text has characters that the model has never seen.")
