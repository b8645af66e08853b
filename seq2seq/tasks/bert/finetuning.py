"""Classification and regression of texts or pairs, as a task for the shared trainer."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import grain
import numpy as np
from jax import Array
from ml_collections import ConfigDict

from seq2seq.data import buckets, splits
from seq2seq.data.labelled import Labelled, LabelledSet
from seq2seq.data.rows import Rows
from seq2seq.data.targets import Targets
from seq2seq.models.bert.extras import BertExtras
from seq2seq.tasks.bert import scoring
from seq2seq.tasks.bert.task import BertTask
from seq2seq.tasks.common.student import TeacherFields, TextStudent
from vit_jax.core.errors import UserError, a_few, check_choice
from vit_jax.core.fields import Count, Several
from vit_jax.core.log import log
from vit_jax.core.machine import usable_cores
from vit_jax.core.trees import Variables
from vit_jax.data.columns import Columns, LabelColumns
from vit_jax.data.loader import Batch
from vit_jax.data.sources.places import locate
from vit_jax.data.sources.tables import roles
from vit_jax.data.sources.tfds import is_tfds
from vit_jax.data.summary import Inspection
from vit_jax.data.text.wordpiece import WordPiece
from vit_jax.io.cells import SUFFIXES
from vit_jax.io.files import files_in
from vit_jax.io.table import Table
from vit_jax.io.text_files import suffix_of
from vit_jax.runtime import hardware
from vit_jax.tasks.common.terms import divergences
from vit_jax.training.config import check_stated, set_unset
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss, register_task

_EPOCHS, _LEAST_STEPS, _MOST_EPOCHS = 3, 200, 20
_CPU_MACS_PER_CORE = 12e12  # Forward. A constant, so that the same command gives the same run.


@register_task("text_classification")
class Finetuning(TextStudent, BertTask):
    class Config(BertTask.Config):
        tfds_data_dir: str | None = None  # Where TFDS keeps its data sets.
        columns: LabelColumns = LabelColumns()
        # The one or two columns of text. By default they are guessed.
        text_columns: Several[Any] | None = ()
        label_column: str | None = None  # The same as `columns.label`.
        # Predict numbers, not classes. None: if labels have fractions.
        regression: bool | None = None
        metric: str | None = None  # `accuracy`, `f1`, `matthews`, `spearman` or `pearson`.
        # The most lengths that batches are padded to. The step is compiled for each.
        length_buckets: Count = buckets.MOST_BUCKETS
        teacher: TeacherFields = TeacherFields()

    recipe = "bert:classify"

    @classmethod
    def suits(cls, dataset: str, fields: Mapping[str, Any]) -> float:
        if fields.keys() & {"columns.label", "label_column", "text_columns"}:
            return 3
        if is_tfds(dataset):
            return 2
        files = files_in(path) if (path := locate(dataset, "")).is_dir() else [path]
        for table in [file for file in files if suffix_of(file) in SUFFIXES][:1]:
            with contextlib.suppress(UserError):
                names = {*Table.read(table, LabelledSet.NAMES).names}
                return 2 * bool(names & {*roles.LABELS, *LabelledSet.NAMES})
        return 0

    @classmethod
    def inspect(cls, config: ConfigDict) -> Inspection:
        def text_of(data: Labelled, index: int) -> str:
            return " | ".join(filter(None, (data.texts.sources[index], data.texts.targets[index])))

        def classes_of(data: Labelled) -> Sequence[str]:
            return data.labels if Targets.of(data, (), config.regression).classes else ()

        return splits.inspect(_open(config, None), text_of, classes_of)

    def open_data(self) -> LabelledSet:
        self.given_dataset()
        config, data = self.config, _open(self.config, self.saved)
        set_unset(config, train_split="train", eval_split=data.validation_split() or "holdout")
        if self.saved:
            self._targets = Targets(**self.saved["targets"])
            return data
        whole = data.read(config.train_split)
        self._targets = Targets.of(whole, data.classes, config.regression)
        if not data.is_slice_of_train(config.eval_split):  # Refuses a label that is not trained.
            self._targets.encode(data.read(config.eval_split))
        return data

    def encode_data(self) -> tuple[BertExtras, dict[str, Any]]:
        config, targets = self.config, self._targets
        train, held_out, about = self.divide(self.data)
        if targets.classes:
            log.info(f"  {len(targets.classes):,} classes: {a_few(targets.classes, 10)}.")
        if not self.saved:
            check_stated(config, train_size=len(train))
        old = self.start and self.start.targets
        if old and old.classes and set(old.classes) == set(targets.classes):
            targets = old  # In its order, so that its head is kept.
        if self.teacher:
            vocabulary, targets = self._as_the_teacher(
                BertExtras.of(self.teacher.description), targets
            )
        else:
            vocabulary = self.choose_vocabulary(train.texts.interleaved)
        rows, self.held_out = (
            Rows.encode(each, targets.encode(each), vocabulary, config.max_length)
            for each in (train, held_out)
        )
        self.buckets = buckets.into_buckets(rows, "examples", config.length_buckets)
        self._longest = max(bucket.length for bucket in self.buckets)
        self._resolve_metric(targets)
        self._derive_steps(sum(len(each) * each.length for each in self.buckets) / len(rows))
        reading = {name: config[name] for name in ("metric", "text_columns", "label_column")}
        reading["is_paired"] = train.is_paired
        return self.extras(vocabulary, targets=targets, reading=reading), about

    def _as_the_teacher(self, taught: BertExtras, targets: Targets) -> tuple[WordPiece, Targets]:
        if not taught.targets or set(taught.targets.classes) != set(targets.classes):
            raise self.unfit_teacher("does not know the data's labels. Fine-tune it on them first")
        if self.start and self.start.vocabulary.pieces != taught.vocabulary.pieces:
            raise self.unfit_teacher(f"has another vocabulary than {self.config.init}")
        return taught.vocabulary, taught.targets

    def planned(self) -> tuple[BertExtras, dict[str, Any]]:
        self._longest = self.config.max_length
        self._derive_steps(self._longest)
        log.info(f"Planning rows of {self._longest} tokens, so the times are upper bounds.")
        if self.teacher:
            return dataclasses.replace(
                BertExtras.of(self.teacher.description), max_length=self._longest
            ), {}
        targets = Targets(() if self.config.regression else ("0", "1"))
        return dataclasses.replace(super().planned()[0], targets=targets), {}

    def _resolve_metric(self, targets: Targets) -> None:
        config = self.config
        set_unset(config, regression=not targets.classes)
        set_unset(config, metric=scoring.metric_of(config.dataset, targets))
        known = scoring.CLASS_METRICS if targets.classes else scoring.REGRESSION_METRICS
        check_choice("metric", config.metric, known)
        set_unset(config, best_metric=config.metric)

    def _derive_steps(self, tokens: float) -> None:
        """Three epochs, more of a small set, and on a CPU no more than a fixed amount of work."""
        config, size = self.config, self.config.train_size
        if config.total_steps is not None or config.epochs is not None:
            return
        examples = max(_EPOCHS * size, min(_LEAST_STEPS * config.batch, _MOST_EPOCHS * size))
        macs = _macs(config.model, tokens)
        if self.teacher:  # It has no backward pass.
            macs += _macs(self.teacher.model, tokens) / 3
        affordable = _CPU_MACS_PER_CORE * usable_cores() / macs
        if hardware.platform() == "cpu" and affordable < examples:
            examples = affordable
            log.info(
                f"To suit a CPU, the run is kept to {examples / size:.2g} passes over the data. "
                "Set --config.epochs for more."
            )
        config.total_steps = math.ceil(examples / config.batch)

    def batches(self) -> grain.MapDataset[Batch]:
        batch, seed = self.config.batch, self.config.seed
        return buckets.bucketed_batches(self.buckets, batch=batch, seed=seed, to_row=_as_it_is)

    def largest_batch(self) -> Batch:
        assert self.text.targets
        ids = np.zeros((1, self._longest), np.int32)
        label = np.zeros(1, np.int32 if self.text.targets.classes else np.float32)
        return dict(ids=ids, segments=ids, label=label)

    def loss(
        self, variables: Variables, batch: Batch, key: Array, step: Array | None = None
    ) -> Loss:
        labels, inputs = batch["label"], (batch["ids"], batch["segments"])
        logits, collections = self.own_pass(variables, *inputs, key=key)
        is_number = logits.shape[1] == 1
        right = Mean((logits.argmax(-1) == labels).sum(), len(labels))
        means = {} if is_number else {"accuracy": right}
        alone = Loss(scoring.label_losses(logits, labels).sum(), len(labels), means, collections)

        def distance(taught: Array) -> Array:
            if is_number:
                return scoring.label_losses(logits, taught[:, 0]).sum()
            return divergences(logits, taught, self.config.teacher.temperature).sum()

        is_real = batch["ids"] != self.model.pad_id
        weights = {"encoder": is_real / is_real.sum(1, keepdims=True)}
        return self.taught(alone, variables, *inputs, step=step, distance=distance, weights=weights)

    def evaluators(self) -> list[Any]:
        if not len(self.held_out):
            log.warning(f"{self.config.dataset} is too small to hold any example out.")
            return []
        return [scoring.label_evaluator(self.model, self.held_out, self.config.batch_eval)]


def _macs(model: Any, tokens: float) -> float:
    return tokens * model.depth * model.width * (4 * model.width + 2 * (model.mlp_dim + tokens))


def _open(config: ConfigDict, saved: Mapping[str, Any] | None) -> LabelledSet:
    columns = Columns.of_run(config, saved)
    if config.label_column is not None:
        if columns.given.get("label", label := str(config.label_column)) != label:
            raise UserError("label_column and columns.label contradict each other. Set one.")
        columns = dataclasses.replace(columns, given={**columns.given, "label": label})
    return LabelledSet(config.dataset, config.text_columns, columns, config.tfds_data_dir)


def _as_it_is(shape: buckets.Shape, row: Batch, rng: np.random.Generator) -> Batch:
    return row
