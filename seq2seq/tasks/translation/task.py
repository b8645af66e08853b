"""Translation, as a task for the shared trainer."""

import base64
import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

import grain
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from ml_collections import ConfigDict
from pydantic import Field

from seq2seq.data import buckets, splits
from seq2seq.data.corpus import Corpus
from seq2seq.data.encoded import EncodedPairs
from seq2seq.data.pairs import Pairs
from seq2seq.data.vectors import read_vectors
from seq2seq.tasks.common.student import TeacherFields, TextStudent
from seq2seq.tasks.translation import scoring
from seq2seq.tasks.translation.predictor import Translator, vocabulary_of
from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, Rate, Several
from vit_jax.core.log import log
from vit_jax.core.tokens import PAD, START, UNKNOWN
from vit_jax.core.trees import Variables
from vit_jax.data.columns import ColumnFields, Columns
from vit_jax.data.loader import Batch
from vit_jax.data.sources.tfds import is_tfds
from vit_jax.data.summary import Inspection
from vit_jax.data.text.vocabulary import Vocabulary
from vit_jax.tasks.common.terms import divergences, token_losses
from vit_jax.training.config import check_stated, set_unset
from vit_jax.training.evaluation import Evaluator
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss, register_task
from vit_jax.weights.description import Arrays, Description

_SAMPLES = 3
_MOST_UNKNOWN = 0.05


class PairColumns(ColumnFields):
    source: str | None = None  # The column of the sentences to translate. None: by its language.
    target: str | None = None  # The column of their translations.


@register_task("translation")
class Translation(TextStudent):
    class Config(TextStudent.Config):
        tfds_data_dir: str | None = None  # Where TFDS keeps its data sets.
        columns: PairColumns = PairColumns()
        source_lang: str = "en"  # The language to translate from.
        target_lang: str = "de"  # The language to translate into.
        best_metric: str | None = "bleu"
        eval_beam: Count = 1  # The beam of the BLEU that is logged during training.
        vocab_size: Annotated[Count, Field(ge=5)] = 8000  # The most tokens in a new vocabulary.
        max_length: Annotated[Count, Field(ge=2)] = 128  # Longer training sentences are left out.
        vectors: Several[str] | None = ()  # Files of word vectors to start the embeddings from.
        label_smoothing: Rate = 0.1  # The share of each target that goes to the whole vocabulary.
        teacher: TeacherFields = TeacherFields()

    Predictor = Translator
    recipe = "translate:transformer_small"
    unit = "pairs"
    keeps_head = True

    def check_given(self) -> None:
        super().check_given()
        config = self.config
        if config.source_lang == config.target_lang or not (
            config.source_lang and config.target_lang
        ):
            raise UserError(
                f"source_lang ({config.source_lang!r}) and target_lang must be two languages."
            )
        if config.init and config.vectors:
            raise UserError("init and vectors would both set the embeddings. Give one of them.")
        if config.base_lr is None and not config.warmup_steps:
            raise UserError(
                "The paper's rate (base_lr=None) is derived from warmup_steps. Set that."
            )

    def open_data(self) -> Corpus:
        config, columns = self.config, Columns.of_run(self.config, self.saved)
        languages = config.source_lang, config.target_lang
        return Corpus(self.given_dataset(), *languages, config.tfds_data_dir, columns)

    def describe(self) -> Description:
        config, earlier, description = self.config, self.earlier, self.new_description()
        if earlier and not self.saved:
            _compare_languages(config, earlier)
        worded = self._check_teacher(self.teacher.description) if self.teacher else earlier
        if self.data is None:
            self._largest: tuple[int, ...] = (config.max_length, config.max_length)
            log.info(
                f"Planning the largest bucket there can be, of {config.max_length} tokens a side. "
                "Most steps are shorter, so the times are upper bounds."
            )
            blank = {"vocab_size": config.vocab_size}
            return description.replace(extras=worded.extras if worded else blank)
        set_unset(config, eval_split="val" if "val" in self.data.splits else "holdout")
        train, self.held_out, about = self.divide(self.data)
        if not self.saved:
            check_stated(config, train_size=len(train))
        size = config.vocab_size
        self.vocabulary = vocabulary_of(worded) if worded else _train_vocabulary(train, size)
        self.buckets = _bucket(EncodedPairs.encode(train, self.vocabulary), config.max_length)
        shapes = [buckets.shape_of(bucket) for bucket in self.buckets]
        self._largest = max(shapes, key=sum)
        extras = dict(
            source_lang=config.source_lang,
            target_lang=config.target_lang,
            max_length=max(*(n for n, _ in shapes), earlier.extras["max_length"] if earlier else 0),
            vocabulary=base64.b64encode(self.vocabulary.model).decode(),
        )
        return description.replace(extras=extras, **about)

    def _check_teacher(self, taught: Description) -> Description:
        source, target = taught.extras["source_lang"], taught.extras["target_lang"]
        if (source, target) != (self.config.source_lang, self.config.target_lang):
            raise self.unfit_teacher(f"translates {source} to {target}")
        if self.earlier and self.earlier.extras["vocabulary"] != taught.extras["vocabulary"]:
            raise self.unfit_teacher(f"has another vocabulary than {self.config.init}")
        return taught

    def derive(self) -> None:
        config = self.config
        if config.base_lr is None:
            config.base_lr = (self.model.width * config.warmup_steps) ** -0.5  # The paper's peak.
        if config.vectors and self.data and not self.saved:
            self.first_arrays = self._word_vectors()

    @classmethod
    def suits(cls, dataset: str, fields: Mapping[str, Any]) -> float:
        if fields.keys() & {"source_lang", "target_lang", "columns.source", "columns.target"}:
            return 4
        with contextlib.suppress(UserError):
            if is_tfds(dataset) and Corpus(dataset, "en", "de"):
                return 2.5
        return 1

    @classmethod
    def inspect(cls, config: ConfigDict) -> Inspection:
        def text_of(pairs: Pairs, index: int) -> str:
            return f"{pairs.sources[index]} -> {pairs.targets[index]}"

        return splits.inspect(cls(config).open_data(), text_of, lambda _: ())

    def batches(self) -> grain.MapDataset[Batch]:
        config = self.config
        return buckets.bucketed_batches(self.buckets, batch=config.batch, seed=config.seed)

    def largest_batch(self) -> Batch:
        source, target = (np.zeros((1, length), np.int32) for length in self._largest)
        return {"source": source, "target": target}

    def loss(
        self, variables: Variables, batch: Batch, key: Array, step: Array | None = None
    ) -> Loss:
        config, inputs, is_real = self.config, _inputs(batch), batch["target"] != PAD
        logits, collections = self.own_pass(variables, *inputs, key=key)
        losses = token_losses(logits, batch["target"], config.label_smoothing)
        alone = Loss(losses.sum(), is_real.sum(), {}, collections)

        def distance(taught: Array) -> Array:
            return divergences(logits, taught, config.teacher.temperature).sum(where=is_real)

        weights = dict(encoder=batch["source"] != PAD, decoder=is_real)
        return self.taught(alone, variables, *inputs, step=step, distance=distance, weights=weights)

    def evaluators(self) -> list[Any]:
        pairs = EncodedPairs.encode(self.held_out, self.vocabulary)
        pairs = pairs.take(pairs.lengths.max(1) <= self.config.max_length)
        if not len(pairs):
            log.warning(f"{self.config.dataset} has no pairs to evaluate on.")
            return []
        transform = partial(buckets.padded, buckets.shape_of(pairs))
        loss = Evaluator(pairs, transform, self._measure, batch=self.config.batch_eval)
        return [loss, self._bleu]

    def _measure(self, variables: Variables, batch: Batch) -> dict[str, Mean]:
        losses = token_losses(self.model.apply(variables, *_inputs(batch)), batch["target"], 0)
        return {"loss": Mean(losses.sum(1), (batch["target"] != PAD).sum(1))}

    def _bleu(self, variables: Variables, mesh: Mesh) -> dict[str, float | str]:
        sources, references = self.held_out.sources, self.held_out.targets
        translator = Translator(self.model, variables, self.description, mesh=mesh)
        translations = translator.translate(sources, beam=self.config.eval_beam)
        scores = scoring.score(translations, references)
        shown = zip(sources[:_SAMPLES], translations, strict=False)
        samples = "\n".join(f"{source} -> {translation}" for source, translation in shown)
        return {name: scores[name] for name in ("bleu", "chrf", "count")} | {"samples": samples}

    def _word_vectors(self) -> Arrays:
        vocabulary, width = self.vocabulary, self.model.width
        table = np.random.default_rng(self.config.seed).normal(size=(len(vocabulary), width))
        vectors = read_vectors(self.config.vectors, vocabulary, width)
        table *= np.sqrt(np.mean(np.square(list(vectors.values()))))  # The rest get their scale.
        table[list(vectors)] = list(vectors.values())
        names = ("shared",) if self.model.tie_embeddings else ("source", "target")
        table = (table * width**-0.5).astype(np.float32)  # The model multiplies this back.
        return {f"params/embedding/{name}/embedding": table.copy() for name in names}


def _inputs(batch: Batch) -> tuple[Array, Array]:
    """The source, and the target after a start token."""
    shifted = jnp.pad(batch["target"][:, :-1], ((0, 0), (1, 0)), constant_values=START)
    return batch["source"], shifted


def _compare_languages(config: ConfigDict, init: Description) -> None:
    source, target = init.extras["source_lang"], init.extras["target_lang"]
    if (source, target) != (config.source_lang, config.target_lang):
        log.warning(
            f"{config.init} translates {source} to {target}, and is now trained on "
            f"{config.source_lang} to {config.target_lang}. See source_lang and target_lang."
        )


def _train_vocabulary(train: Pairs, size: int) -> Vocabulary:
    vocabulary = Vocabulary.train((train.sources, train.targets), size)
    if len(vocabulary) < size:
        log.info(f"The text gives {len(vocabulary):,} pieces, of the {size:,} of vocab_size.")
    return vocabulary


def _bucket(pairs: EncodedPairs, max_length: int) -> list[EncodedPairs]:
    sample = pairs.ids[:: len(pairs.ids) // 10**6 + 1]
    if (unknown := np.mean(sample == UNKNOWN)) > _MOST_UNKNOWN:
        raise UserError(
            f"{unknown:.0%} of the training tokens are characters that the checkpoint's vocabulary "
            "lacks, and the model could never write. Train without init."
        )
    empty, long = pairs.lengths.min(1) == 1, pairs.lengths.max(1) > max_length
    reasons = {"with an empty side": empty, f"longer than max_length ({max_length} tokens)": long}
    for reason, which in reasons.items():
        if which.any():
            log.warning(f"Left out {which.sum():,} of {len(pairs):,} training pairs {reason}.")
    pairs = pairs.take(~empty & ~long)
    if not len(pairs):
        raise UserError(
            f"Every training pair has an empty side or exceeds max_length ({max_length})."
        )
    return buckets.into_buckets(pairs, "pairs")
