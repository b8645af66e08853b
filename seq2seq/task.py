"""Translation, as a task for the shared trainer."""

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
from seq2seq.data import buckets
from seq2seq.data.encoded import EncodedPairs
from seq2seq.data.parallel import Corpus, Pairs
from seq2seq.data.vectors import read_vectors
from seq2seq.data.vocabulary import Vocabulary
from seq2seq.models import registry
from seq2seq.sources import read_source
from seq2seq.tokens import PAD, START, UNKNOWN
from seq2seq.translator import Description, Translator
from vit_jax.data.loader import Batch
from vit_jax.errors import UserError, check_count, check_number
from vit_jax.files import local_path
from vit_jax.log import log
from vit_jax.training.config import check_stated, require_exact_fields, set_unset, trainer_config
from vit_jax.training.evaluation import Evaluator
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss, Task, register_task
from vit_jax.trees import Variables
from vit_jax.weights.stored import Arrays

_SAMPLES = 3
_MOST_UNKNOWN = 0.05


def translation_config() -> ConfigDict:
    """The trainer's fields and this task's."""
    config = trainer_config("translation")
    config.dataset = placeholder(str)
    config.source_lang = "en"
    config.target_lang = "de"
    config.eval_split = placeholder(str)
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
        known = Description.from_json(saved) if saved else None
        self._pretrained: Arrays = {}
        if config.init and not saved:
            known, self._pretrained = read_source(config.init)
            _report_init(config, known)
        options = _resolve_model(config, known)
        create = partial(registry.create_model, config.model.name, dtype=config.dtype, **options)
        if config.max_length > create(vocab_size=1).max_positions:
            raise UserError(f"max_length ({config.max_length}) exceeds model.max_positions.")

        train, self.held_out = _read_data(config)
        fingerprint = train.fingerprint()
        if saved and saved["data_fingerprint"] != fingerprint:
            log.warning(f"{config.dataset} has changed since the checkpoint. The run goes on.")
        if known:
            vocabulary = known.vocabulary
        else:
            vocabulary = Vocabulary.train((train.sources, train.targets), config.vocab_size)
        self.buckets = _bucket(EncodedPairs.encode(train, vocabulary), config.max_length)
        if not saved:
            check_stated(config, train_size=sum(map(len, self.buckets)))
        config.dataset = str(local_path(config.dataset).absolute())  # For a resume elsewhere.

        self.model = create(vocab_size=len(vocabulary))
        languages = (config.source_lang, config.target_lang)
        longest = max(buckets.shape_of(bucket)[0] for bucket in self.buckets)
        longest = max(longest, known.max_length if known else 0)
        self.description = Description(
            config.model.name, options, *languages, longest, fingerprint, vocabulary
        )
        if config.vectors and not saved:
            self._pretrained = self._word_vectors()
        if config.base_lr is None:
            config.base_lr = (self.model.width * config.warmup_steps) ** -0.5  # The paper's peak.

    def init(self, key: Array) -> Variables:
        ids = jnp.ones((1, 2), jnp.int32)
        return dict(self.model.init(key, ids, ids))

    def pretrained(self) -> Arrays:
        return self._pretrained

    def batches(self) -> grain.MapDataset[Batch]:
        config = self.config
        return buckets.bucketed_batches(self.buckets, batch=config.batch, seed=config.seed)

    def largest_batch(self) -> Batch:
        longest = max(self.buckets, key=lambda bucket: sum(buckets.shape_of(bucket)))
        return buckets.bucketed_batches([longest], batch=self.config.batch, seed=0)[0]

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
    for field in ("dataset", "source_lang", "target_lang"):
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
    """A checkpoint decides the architecture; then only the config's training options count."""
    given = config.model.to_dict()
    name = given.pop("name")
    if init:
        name, training = init.model, ("dropout", "remat", "scan")
        kept = {k: v for k, v in given.items() if k.endswith(training) and k in init.options}
        given = {**init.options, **kept}
    options = registry.resolve_options(name, given)
    config.model = ConfigDict({"name": name, **options})
    return options


def _read_data(config: ConfigDict) -> tuple[Pairs, Pairs]:
    """The pairs to train on, and those to evaluate on."""
    corpus = Corpus(config.dataset, config.source_lang, config.target_lang)
    set_unset(config, eval_split="val" if "val" in corpus.splits else "holdout")
    train = corpus.read("train")
    if config.eval_split == "holdout" and "holdout" not in corpus.splits:
        return train.hold_out()
    return train, corpus.read(config.eval_split)


def _bucket(pairs: EncodedPairs, max_length: int) -> list[EncodedPairs]:
    if (unknown := np.mean(pairs.ids == UNKNOWN)) > _MOST_UNKNOWN:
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
    groups = [pairs.take(members) for members in buckets.choose_buckets(pairs.lengths)]
    share = buckets.padding_share(groups)
    log.info(
        f"{len(pairs):,} pairs in {len(groups)} length bucket(s), with {share:.1%} of padding."
    )
    return groups
