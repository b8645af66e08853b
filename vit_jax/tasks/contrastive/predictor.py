"""A loaded model of images and text."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.core.intervals import wilson_interval
from vit_jax.core.log import log
from vit_jax.core.trees import Variables
from vit_jax.data.captions import reading
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset
from vit_jax.data.loader import Batch
from vit_jax.data.media import IMAGES
from vit_jax.data.memory import Memory
from vit_jax.data.sources.class_lists import given_names
from vit_jax.data.sources.lazy import NoCaptions
from vit_jax.data.text.tokenizer import Tokenizer
from vit_jax.io.files import PathLike
from vit_jax.layers.directions import unit
from vit_jax.runtime import hosts
from vit_jax.runtime.compiling import jit_forward
from vit_jax.tasks.common import evaluating, losses
from vit_jax.tasks.common.chances import answer_lines, likeliest, sigmoid, softmax
from vit_jax.tasks.common.features import unit_length
from vit_jax.tasks.common.predictor import Program, Result
from vit_jax.tasks.common.pretrained import Pretrained
from vit_jax.tasks.contrastive import prompts
from vit_jax.tasks.contrastive.retrieval import Pairs
from vit_jax.training.evaluation import Evaluator
from vit_jax.weights.description import Stored

_TEXTS_AT_ONCE = 16


class ImageText(Pretrained):
    """Call it on preprocessed images [N, H, W, C] for vectors to compare with `embed_texts`'."""

    reads = ("joint vectors",)
    metrics = ("text_to_image_r1", "image_to_text_r1", "accuracy")

    @classmethod
    def from_stored(cls, stored: Stored, *others: Any, **changes: Any) -> Self:
        labels = changes.pop("labels", stored.description.labels)
        bare = dataclasses.replace(stored, description=stored.description.replace(labels=None))
        net = super().from_stored(bare, *others, **changes)
        return dataclasses.replace(net, description=net.description.replace(labels=labels))

    def tokenize(self, texts: Sequence[str]) -> np.ndarray:
        """int32 [N, text_length], as the model takes them."""
        return self._tokenizer.rows(texts, self.model.text_length, self.model.pad_id)

    def embed_texts(self, texts: str | Sequence[str]) -> np.ndarray:
        """float32 [N, width], in the space of `embed`."""
        if not len(ids := self.tokenize([texts] if isinstance(texts, str) else texts)):
            raise UserError("There is no text to embed.")
        size = min(_TEXTS_AT_ONCE, len(ids))
        batches: Any = np.resize(ids, (-(-len(ids) // size), size, ids.shape[1]))
        batches = (
            hosts.progress(batches, "Reading the texts", len(batches))
            if len(ids) > 200
            else batches
        )
        return np.concatenate([self._texts(self.variables, x) for x in batches])[: len(ids)]

    def embed_query(self, query: Any) -> np.ndarray:
        """A text is a file only if it ends like an image's name, whatever lies in this folder."""
        if not isinstance(query, str) or IMAGES.owns(query):
            return super().embed_query(query)
        if not query.strip():
            raise UserError("The query is empty.")
        return self.embed_texts(query)

    def features(self, variables: Variables, inputs: Any) -> jax.Array:
        return jnp.float32(self.model.apply(variables, inputs, train=False))

    def text_features(self, variables: Variables, ids: Any) -> jax.Array:
        return jnp.float32(self.model.apply(variables, ids, method="embed_texts"))

    def predictions(
        self,
        inputs: Any,
        *,
        labels: Sequence[str] | PathLike | None = None,
        templates: prompts.Templates = None,
        top_k: int = 5,
    ) -> Iterator[Result]:
        """For each: `file`, and `top`, a list of `index`, `label` and `probability`.

        The `labels`, by default those given to `load`, are put into each of the `templates`. With
        the sigmoid loss each label is a yes or no of its own, so that they do not add up to 1.
        """
        if not (names := self.labels if labels is None else given_names(labels)):
            raise UserError(
                "This model chooses among the labels that you give it. Add --labels=a,b,c (in "
                "Python: labels=[...])."
            )
        items, classes = self.items_of(inputs), self._class_vectors(names, templates)
        params = jax.device_get(
            {k: self.variables["params"].get(k, 0) for k in ("log_scale", "bias")}
        )
        for file, vector in self.embeddings(items):
            logits = np.exp(params["log_scale"]) * classes @ unit_length(vector) + params["bias"]
            chances = (sigmoid if self.model.sigmoid else softmax)(logits)
            yield {"file": file, "top": likeliest(chances, top_k, "label", names)}

    def lines(self, result: Result) -> Iterable[str]:
        return [result["file"], *answer_lines(result)]

    def evaluate(
        self,
        dataset: PathLike,
        *,
        split: str | None = None,
        batch: int | None = None,
        templates: prompts.Templates = None,
        tfds_data_dir: PathLike | None = None,
        include_seen: bool = False,
        columns: Mapping[str, str] | None = None,
    ) -> Result:
        """On captions: `image_to_text_r1` and `text_to_image_r1`, and the same at 5 and 10.

        On labels: the zero-shot `accuracy`, among the data's classes or those given to `load`.
        Data that has both is scored by its captions, unless `templates` or a label is given.
        """
        given, batch = dict(columns or {}), self.usual_batch(batch)
        if "caption" in given or not (templates or self.labels or "label" in given):
            try:
                data = self._open_captions(dataset, given)
            except NoCaptions:
                if "caption" in given:
                    raise
            else:
                split = split or evaluating.default_split(data)
                examples, seen = evaluating.examples_for(data, split, include_seen=include_seen)
                log.info(
                    f"Retrieving among {len(examples):,} photos of {data.name}, split {split!r}."
                )
                return self.score(self.pairs(examples, batch).scores) | {"seen": seen}
        data = evaluating.open_for(
            self.description.replace(columns={}), dataset, tfds_data_dir, given
        )
        return self._zero_shot(data, split, templates, batch, include_seen)

    def pairs(self, examples: Any, batch: int) -> Pairs:
        return Pairs(
            examples, self.preprocess, self.tokenize, (self.features, self.text_features), batch
        )

    def summary(self, result: Result) -> Iterable[str]:
        if "accuracy" not in result:
            return super().summary(result)
        right, count = round(result["accuracy"] * result["count"]), result["count"]
        interval = "95% interval {:.1%} to {:.1%}".format(*wilson_interval(right, count))
        return [f"zero-shot accuracy {result['accuracy']:.2%} ({right} of {count}), {interval}"]

    def validation_split(self, dataset: Any, tfds_data_dir: PathLike | None) -> str:
        try:
            data = self._open_captions(dataset, {})
        except NoCaptions:
            return super().validation_split(dataset, tfds_data_dir)
        return data.first_split("val")

    def program(self) -> Program:
        """(images, ids) -> the vectors of both."""
        (images,) = super().program()[1]
        ids = jax.ShapeDtypeStruct((images.shape[0], self.model.text_length), np.int32)
        function = functools.partial(self.model.apply, method="embed_pairs")
        files = {"tokenizer.json": self._tokenizer.model.encode()}
        return Program(function, (images, ids), {"tokenizer": "tokenizer.json"}, files)

    def _open_captions(self, dataset: Any, given: Mapping[str, str]) -> Dataset:
        columns = Columns.of_model(self.description.columns, given, reading.ROLES)
        memory = self.description.memory or Memory(is_partial=True)
        return reading.open_captions(dataset, columns).knowing(memory)

    def _zero_shot(
        self,
        data: Dataset,
        split: str | None,
        templates: prompts.Templates,
        batch: int,
        include_seen: bool,
    ) -> Result:
        names = tuple(self.labels or prompts.names_of(data))
        if len(names) < 2:
            raise UserError(f"There is only the label {names[0]!r} to choose. Give at least two.")
        about = self.description.replace(
            num_classes=len(names), labels=names, multi_label=data.multi_label
        )
        examples, seen = evaluating.to_score(about, data, split, include_seen)
        classes, view = self._class_vectors(names, templates), self.preprocess

        def row(example: tuple[Any, Any]) -> Batch:
            return {"input": view.view(example[0]), "label": losses.as_row(example[1], about)}

        def measure(variables: Variables, batch: Batch) -> dict[str, jax.Array]:
            scores = unit(self.features(variables, view.normalize(batch["input"]))) @ classes.T
            return {"accuracy": losses.top_is_right(scores, batch["label"])}

        return self.score(Evaluator(examples, row, measure, batch=batch)) | {"seen": seen}

    def _class_vectors(self, labels: Sequence[str], templates: prompts.Templates) -> np.ndarray:
        """[labels, width], each the mean direction of its prompts."""
        texts = prompts.prompts(labels, prompts.read_templates(templates))
        vectors = unit_length(self.embed_texts(texts))
        return unit_length(vectors.reshape(len(labels), -1, vectors.shape[1]).mean(1))

    def _facts(self) -> list[str]:
        return [*super()._facts()[:1], f"texts of {self.model.text_length} tokens"]

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self.description.extras["tokenizer"])

    @functools.cached_property
    def _texts(self) -> Any:
        return jit_forward(self.text_features)
