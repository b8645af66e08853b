"""Translation, as a task for the shared trainer."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from seq2seq import scoring
from seq2seq.data import buckets, splits
from seq2seq.data.corpus import Corpus
from seq2seq.data.encoded import EncodedPairs
from seq2seq.data.pair_files import ROLES
from seq2seq.data.pairs import Pairs
from seq2seq.data.vectors import read_vectors
from seq2seq.models import registry
from seq2seq.sources import read_source
from seq2seq.translator import Description, Translator
from vit_jax.core.errors import UserError, check_choice, check_count, check_number
from vit_jax.core.log import log
from vit_jax.core.tokens import PAD, START, UNKNOWN
from vit_jax.core.trees import Variables
from vit_jax.data.columns import Columns, columns_config
from vit_jax.data.leaks import Past
from vit_jax.data.loader import Batch
from vit_jax.data.sources.tfds import for_any_directory
from vit_jax.data.summary import Inspection
from vit_jax.data.text.vocabulary import Vocabulary
from vit_jax.io.files import is_here
from vit_jax.training.config import (
    check_stated,
    is_stated,
    require_exact_fields,
    set_unset,
    trainer_config,
)
from vit_jax.training.evaluation import Evaluator
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss, Task, register_task
from vit_jax.weights.stored import Arrays

_SAMPLES = 3
_MOST_UNKNOWN = 0.05


def translation_config() -> ConfigDict:
    """The trainer's fields and this task's."""
    config = trainer_config("translation")
    config.dataset = placeholder(str)
    config.tfds_data_dir = placeholder(str)
    config.columns = columns_config(ROLES)
    config.source_lang = "en"
    config.target_lang = "de"
    config.train_split = placeholder(str)
    config.eval_split = placeholder(str)
    config.best_metric = "bleu"
    config.eval_beam = 1
    config.vocab_size = 8000
    config.max_length = 128

    config.model = ConfigDict(dict(name=placeholder(str)))
    config.init = placeholder(str)
    config.vectors = ()
    config.label_smoothing = 0.1
    return config


def token_losses(logits: Array, labels: Array, smoothing: float) -> Array:
    """Cross-entropy [N, T], zero at padding; `smoothing` is spread over the whole vocabulary."""
    # Written without a one-hot target, which would be as large as the logits.
    right = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    expected = (1 - smoothing) * right + smoothing * logits.mean(-1)
    return jnp.where(labels != PAD, jax.nn.logsumexp(logits, -1) - expected, 0)


@register_task("translation")
class Translation(Task):
    unit = "pairs"

    def __init__(self, config: ConfigDict, saved: Mapping[str, Any] | None = None) -> None:
        super().__init__(config, saved)
        _check_given(config)
        if not config.dataset:
            raise UserError("The config has no dataset. Add --config.dataset=...")
        known = Description.from_json(saved) if saved else None
        self._pretrained: Arrays = {}
        if config.init and not saved:
            known, self._pretrained = read_source(config.init)
            _report_init(config, known)
        options = _resolve_model(config, known)
        self._create_model(1)  # Checks the options before the data is read.

        corpus = _open(config, saved)
        set_unset(config, eval_split="val" if "val" in corpus.splits else "holdout")
        train, checked = splits.for_run(
            corpus, config, Past.of(saved, known.memory if known else None)
        )
        self.held_out, self.seen = checked.scored, checked.seen
        if not saved:
            check_stated(config, train_size=len(train))
        vocabulary = known.vocabulary if known else _train_vocabulary(train, config.vocab_size)
        self.buckets = _bucket(EncodedPairs.encode(train, vocabulary), config.max_length)
        config.dataset = for_any_directory(config.dataset)

        self._create_model(len(vocabulary))
        shapes = [buckets.shape_of(bucket) for bucket in self.buckets]
        self._largest = max(shapes, key=sum)
        languages = (config.source_lang, config.target_lang)
        longest = max(*(source for source, _ in shapes), known.max_length if known else 0)
        self.description = Description(
            config.model.name, options, *languages, longest, checked.fingerprint, vocabulary
        )
        self.description = dataclasses.replace(
            self.description, memory=checked.memory, columns=corpus.summary({}).columns
        )
        if config.vectors and not saved:
            self._pretrained = self._word_vectors()

    @classmethod
    def default_config(cls) -> ConfigDict:
        return translation_config()

    @classmethod
    def inspect(cls, config: ConfigDict) -> Inspection:
        def text_of(pairs: Pairs, index: int) -> str:
            return f"{pairs.sources[index]} -> {pairs.targets[index]}"

        return splits.inspect(_open(config, None), text_of, lambda _: ())

    @classmethod
    def for_plan(cls, config: ConfigDict) -> Task:
        _check_given(config)
        if config.init and not is_here(config.init):
            raise UserError(f"A plan downloads nothing, and {config.init} is not on this machine.")
        if not is_stated(config, "train_size"):
            return cls(config)
        task = cls.__new__(cls)
        Task.__init__(task, config)
        known = read_source(config.init)[0] if config.init else None
        _resolve_model(config, known)
        task._create_model(len(known.vocabulary) if known else config.vocab_size)
        task._largest = (config.max_length, config.max_length)
        log.info(
            f"Planning the largest bucket there can be, of {config.max_length} tokens a side. Most "
            "steps are shorter, so the times are upper bounds."
        )
        return task

    def _create_model(self, vocab_size: int) -> None:
        config = self.config
        options = {key: value for key, value in config.model.items() if key != "name"}
        self.model = registry.create_model(
            config.model.name, vocab_size, dtype=config.dtype, **options
        )
        if config.max_length > self.model.max_positions:
            raise UserError(f"max_length ({config.max_length}) exceeds model.max_positions.")
        if config.base_lr is None:
            config.base_lr = (self.model.width * config.warmup_steps) ** -0.5  # The paper's peak.

    def init(self, key: Array) -> Variables:
        ids = jnp.ones((1, 2), jnp.int32)
        return dict(self.model.init(key, ids, ids))

    def pretrained(self) -> Arrays:
        arrays, self._pretrained = self._pretrained, {}  # The host's copy is needed only once.
        return arrays

    def batches(self) -> grain.MapDataset[Batch]:
        config = self.config
        return buckets.bucketed_batches(self.buckets, batch=config.batch, seed=config.seed)

    def largest_batch(self) -> Batch:
        source, target = (np.zeros((1, length), np.int32) for length in self._largest)
        return {"source": source, "target": target}

    def loss(self, variables: Variables, batch: Batch, key: Array) -> Loss:
        logits = self._logits(variables, batch, train=True, rngs={"dropout": key})
        losses = token_losses(logits, batch["target"], self.config.label_smoothing)
        return Loss(losses.sum(), (batch["target"] != PAD).sum())

    def evaluators(self) -> list[Any]:
        pairs = EncodedPairs.encode(self.held_out, self.description.vocabulary)
        pairs = pairs.take(pairs.lengths.max(1) <= self.config.max_length)
        if not len(pairs):
            log.warning(f"{self.config.dataset} has no pairs to evaluate on.")
            return []
        transform = partial(buckets.padded, buckets.shape_of(pairs))
        return [
            Evaluator(pairs, transform, self._measure, batch=self.config.batch_eval),
            self._bleu,
        ]

    def metadata(self) -> dict[str, Any]:
        return self.description.to_json()

    def _logits(self, variables: Variables, batch: Batch, **arguments: Any) -> Any:
        shifted = jnp.pad(batch["target"][:, :-1], ((0, 0), (1, 0)), constant_values=START)
        return self.model.apply(variables, batch["source"], shifted, **arguments)

    def _measure(self, variables: Variables, batch: Batch) -> dict[str, Mean]:
        losses = token_losses(self._logits(variables, batch), batch["target"], 0)
        return {"loss": Mean(losses.sum(1), (batch["target"] != PAD).sum(1))}

    def _bleu(self, variables: Variables, mesh: Mesh) -> dict[str, float | str]:
        sources, references = self.held_out.sources, self.held_out.targets
        translator = Translator(self.model, variables, self.description, mesh)
        translations = translator.translate(sources, beam=self.config.eval_beam)
        scores = scoring.score(translations, references)
        shown = zip(sources[:_SAMPLES], translations, strict=False)
        samples = "\n".join(f"{source} -> {translation}" for source, translation in shown)
        return {name: scores[name] for name in ("bleu", "chrf", "count")} | {"samples": samples}

    def _word_vectors(self) -> Arrays:
        vocabulary, width = self.description.vocabulary, self.model.width
        table = np.random.default_rng(self.config.seed).normal(size=(len(vocabulary), width))
        vectors = read_vectors(self.config.vectors, vocabulary, width)
        table *= np.sqrt(np.mean(np.square(list(vectors.values()))))  # The rest get their scale.
        table[list(vectors)] = list(vectors.values())
        names = ("shared",) if self.model.tie_embeddings else ("source", "target")
        table = (table * width**-0.5).astype(np.float32)  # The model multiplies this back.
        return {f"params/embedding/{name}/embedding": table.copy() for name in names}


def _check_given(config: ConfigDict) -> None:
    require_exact_fields(config, translation_config())
    for field in ("source_lang", "target_lang"):
        if not config[field]:
            raise UserError(f"The config has no {field}. Add --config.{field}=...")
    if config.source_lang == config.target_lang:
        raise UserError(f"source_lang and target_lang are both {config.source_lang!r}.")
    if config.init and config.vectors:
        raise UserError("init and vectors would both set the embeddings. Give one of them.")
    if config.base_lr is None and not config.warmup_steps:
        raise UserError("The paper's rate (base_lr=None) is derived from warmup_steps. Set that.")
    check_count("vocab_size", config.vocab_size, least=5)
    check_count("max_length", config.max_length, least=2)
    check_count("eval_beam", config.eval_beam)
    check_number("label_smoothing", config.label_smoothing, below=1)


def _report_init(config: ConfigDict, init: Description) -> None:
    log.info(f"Starting from {config.init}, which sets the model ({init.model}) and vocabulary.")
    if (init.source_lang, init.target_lang) != (config.source_lang, config.target_lang):
        log.warning(
            f"It translates {init.source_lang} to {init.target_lang}, and is now trained on "
            f"{config.source_lang} to {config.target_lang}. See source_lang and target_lang."
        )


def _resolve_model(config: ConfigDict, init: Description | None) -> dict[str, Any]:
    if not init:
        check_choice("translation model", config.model.name, registry.TRANSLATORS)
    return registry.resolve_config(config, init)


def _open(config: ConfigDict, saved: Mapping[str, Any] | None) -> Corpus:
    languages, columns = (config.source_lang, config.target_lang), Columns.of_run(config, saved)
    return Corpus(config.dataset, *languages, config.tfds_data_dir, columns)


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
