"""Classification, from scratch or from `init`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from vit_jax.core.errors import UserError, check_choice, check_count, check_number
from vit_jax.core.log import log
from vit_jax.core.trees import Variables
from vit_jax.data.columns import Columns, columns_config
from vit_jax.data.dataset import Dataset
from vit_jax.data.image import mixing
from vit_jax.data.image.augment import Augmentation
from vit_jax.data.loader import Batch, training_batches
from vit_jax.data.sources.layouts import ROLES, open_dataset
from vit_jax.io.files import is_here
from vit_jax.models import segmenters
from vit_jax.models.backbone import BOTH_HEADS
from vit_jax.tasks import (
    budget,
    distillation,
    fewshot,
    heads,
    logistic,
    losses,
    probe,
    rates,
    scoring,
)
from vit_jax.tasks.distillation import Teacher
from vit_jax.tasks.images import ImageTask, image_config
from vit_jax.training.config import set_unset
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss, Task, register_task
from vit_jax.weights.stored import TEACHER, Arrays, Description


def classification_config() -> ConfigDict:
    """The trainer's fields and this task's."""
    config = image_config("classification")
    config.tfds_data_dir = placeholder(str)
    config.columns = columns_config(ROLES)
    config.best_metric = "accuracy"
    config.augment = ConfigDict(dataclasses.asdict(Augmentation()))
    config.loss = placeholder(str)
    config.label_smoothing = 0.0
    config.probe = False
    config.probe_examples = placeholder(int)
    config.teacher = distillation.teacher_config()
    config.fewshot = ConfigDict(dict(shots=(), datasets=()))
    return config


@register_task("classification")
class Classification(ImageTask):
    """Of images. A subclass for other inputs may leave out the teacher and the mixing."""

    augmentation: ClassVar[Any] = Augmentation

    @classmethod
    def default_config(cls) -> ConfigDict:
        return classification_config()

    @classmethod
    def for_plan(cls, config: ConfigDict) -> Task:
        if (teacher := (config.get("teacher") or {}).get("source")) and not is_here(teacher):
            raise UserError(f"A plan downloads nothing, and {teacher} is not on this machine.")
        return super().for_plan(config)

    def check_given(self) -> None:
        super().check_given()
        config = self.config
        self.augment = self.augmentation(**config.augment)
        if segmenters.split_name(config.model.name or "")[0]:
            raise UserError(f"{config.model.name} is a segmenter. Train it with --config=segment.")
        if config.loss is not None:
            check_choice("loss", config.loss, losses.LOSSES)
        if config.label_smoothing is not None:
            check_number("label_smoothing", config.label_smoothing, below=1)
        if config.probe_examples is not None:
            check_count("probe_examples", config.probe_examples, least=2)
        set_unset(config, freeze_batch_norm=bool(config.init))
        if "teacher" in config:
            distillation.check_given(config.teacher)

    def open_data(self) -> Dataset:
        config, columns = self.config, Columns.of_run(self.config, self.saved)
        return open_dataset(config.dataset, config.tfds_data_dir, self.input_format.media, columns)

    def choose_model(self, init: Description | None) -> str:
        return self.config.model.name or segmenters.split_name(init.model if init else "")[1]

    def derive_budget(self) -> None:
        budget.derive(self.config, self.count_macs, self.held_out_size)

    def derive_optimizer(self) -> None:
        self._rate_is_derived = self.config.base_lr is None
        rates.derive(self.config, self._pretrained)

    def check_built(self) -> None:
        config = self.config
        if config.probe is None and (config.keep_head or not config.init):
            config.probe = False
        if config.probe is False:
            return
        obstacle = probe.obstacle(self.abstract_variables, config.frozen or ())
        if obstacle and config.probe:
            raise UserError(f"No probe can be fitted, since {obstacle}.")
        if obstacle:
            log.info(f"The run does not start from a probe, since {obstacle}.")
        config.probe = not obstacle

    def build(self, head: heads.Head, data: Dataset | None) -> None:
        super().build(head, data)
        config = self.config
        if config.probe:
            self.start_name = "probe"
            budget.derive_probe(config)
        _resolve_loss(config, self.description.multi_label)
        self._episodes = fewshot.episodes(config, data, self.input_format.media) if data else {}
        if self._episodes:
            fewshot.check_model(self.model, self.preprocessing)
        self.teacher: Teacher | None = None
        if self.saved and TEACHER in self.saved:
            self.teacher = Teacher.from_json(self.saved[TEACHER], config.dtype)
        elif config.get("teacher.source"):
            self.teacher, self._pretrained = Teacher.read(config, data, head, self.preprocessing)
        elif config.model.get("pool") == "distilled" and not config.init:
            log.warning("A distilled model has no teacher.source, so it learns the labels alone.")

    def init(self, key: jax.Array) -> Variables:
        return super().init(key) | ({TEACHER: self.teacher.placeholders()} if self.teacher else {})

    def warm_start(self) -> Callable[[Variables, Mesh], Arrays] | None:
        return self._fit_probe if self.config.probe else None

    def _fit_probe(self, variables: Variables, mesh: Mesh) -> Arrays:
        config = self.config
        is_all = config.probe_examples >= len(self.train)
        examples = self.train if is_all else self.train.sample(config.probe_examples)
        criterion = logistic.Criterion(config.loss == "sigmoid", config.label_smoothing)
        fit = probe.Probe(self.model, self.description, examples, config.batch_eval, criterion)
        arrays, accuracy = fit(variables, mesh)
        if self._rate_is_derived:
            rates.follow_probe(config, 1 - accuracy)
        return arrays

    def random_view(self, item: Any, rng: np.random.Generator) -> Any:
        return self.augment(item, self.preprocessing, rng)

    def batches(self) -> grain.MapDataset[Batch]:
        def transform(example: tuple[Any, Any], rng: np.random.Generator) -> Batch:
            item, label = example
            return {
                "input": self.random_view(item, rng),
                "label": losses.as_row(label, self.description),
            }

        batch, seed, repeats = (
            self.config.batch,
            self.config.seed,
            getattr(self.augment, "repeats", 1),
        )
        return training_batches(self.train, transform, batch=batch, seed=seed, repeats=repeats)

    def largest_batch(self) -> Batch:
        return {
            "input": jax.tree.map(lambda x: x[None], self.preprocessing.blank()),
            "label": np.array([losses.as_row(np.int32(0), self.description)]),
        }

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        if not (self.config.augment.get("mixup") or self.config.augment.get("cutmix")):
            return batch
        labels = batch["label"]
        pixels, share = mixing.mix(batch["input"], key, self.augment.mixup, self.augment.cutmix)
        shares = jnp.full((len(labels), 1), share)
        return dict(input=pixels, label=labels, other=mixing.partners(labels), share=shares)

    def loss(self, variables: Variables, batch: Batch, key: jax.Array) -> Loss:
        config, labels, multi_label = self.config, batch["label"], self.description.multi_label
        student = {name: value for name, value in variables.items() if name != TEACHER}
        logits, both, collections = self.apply(student, batch["input"], key, BOTH_HEADS)
        for_labels, for_teacher = both if both and self.teacher else (logits, logits)

        def mixed(function: Callable[[jax.Array], jax.Array]) -> jax.Array:
            """`function` of the labels, weighted by their shares in the images."""
            if "share" not in batch:
                return function(labels)
            share = batch["share"]
            return share * function(labels) + (1 - share) * function(batch["other"])

        targets = mixed(lambda y: losses.as_targets(y, logits.shape[-1], config.label_smoothing))
        right = mixed(lambda y: losses.top_is_right(logits, y)[:, None])
        sums = {losses.top_metric(multi_label): right.sum()}
        total = losses.LOSSES[config.loss](for_labels, targets).sum()
        if self.teacher:
            taught = self.teacher.logits(variables[TEACHER], batch["input"])
            apart = distillation.losses(for_teacher, taught, config, multi_label=multi_label).sum()
            sums |= dict(label_loss=total, teacher_loss=apart)
            total = (1 - config.teacher.alpha) * total + config.teacher.alpha * apart
        means = {name: Mean(value, len(labels)) for name, value in sums.items()}
        return Loss(total, len(labels), means, collections)

    def evaluators(self) -> list[Callable[..., Mapping[str, float]]]:
        model, batch = self.model, self.config.batch_eval
        few = fewshot.evaluators(self._episodes, model, self.preprocessing, batch)
        if not len(self.held_out):
            return few
        return [
            scoring.evaluator(model, self.description, self.held_out, batch, self.config.loss),
            *few,
        ]

    def metadata(self) -> dict[str, Any]:
        teacher = {TEACHER: self.teacher.to_json()} if self.teacher else {}
        return super().metadata() | teacher


def _resolve_loss(config: ConfigDict, multi_label: bool) -> None:
    if multi_label and config.loss == "softmax":
        raise UserError(f"{config.dataset} has several labels an image. Set --config.loss=sigmoid.")
    config.loss = config.loss or ("sigmoid" if multi_label else "softmax")
    # Under a sigmoid, smoothing would give each of many absent classes a share of its own.
    set_unset(config, label_smoothing=0.1 if config.loss == "softmax" else 0.0)
    if multi_label and config.best_metric == "accuracy":
        config.best_metric = "map"
