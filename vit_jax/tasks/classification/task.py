"""Classification, from scratch or from `init`."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from ml_collections import ConfigDict
from pydantic import Field

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, Fields, Rate, Several, one_of
from vit_jax.core.log import log
from vit_jax.core.trees import Variables, named_leaves
from vit_jax.data.image import mixing
from vit_jax.data.image.augment import Augmentation
from vit_jax.data.loader import Batch
from vit_jax.layers.roles import Roles
from vit_jax.models.common.backbone import BOTH_HEADS
from vit_jax.tasks.classification import (
    budget,
    distillation,
    fewshot,
    logistic,
    probe,
    rates,
    scoring,
)
from vit_jax.tasks.classification.distillation import Teacher, TeacherFields
from vit_jax.tasks.classification.predictor import Classifier
from vit_jax.tasks.common import losses
from vit_jax.tasks.common.images import ImageTask
from vit_jax.tasks.common.student import Student
from vit_jax.training.config import set_unset
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss, register_task
from vit_jax.weights.description import TEACHER, Arrays


class FewShotFields(Fields):
    shots: Several[Count] | None = ()  # For few-shot evaluation: the images of each class to fit.
    datasets: Several[Any] | None = ()  # The data sets to do that on. By default the run's own.


@register_task("classification")
class Classification(Student, ImageTask):
    """A subclass that overrides `example_losses` or `random_view` keeps all else."""

    class Config(ImageTask.Config):
        best_metric: str | None = "accuracy"
        augment: Fields = Augmentation()
        # `softmax` or `sigmoid`. None takes `sigmoid` for multi-label data.
        loss: Annotated[str, one_of(losses.LOSSES)] | None = None
        label_smoothing: Rate | None = 0.0  # The share of each target that goes to all classes.
        # Start the head from a linear probe on the frozen features. With None, if that is possible.
        probe: bool | None = False
        probe_examples: Annotated[Count, Field(ge=2)] | None = None  # The probe's most examples.
        teacher: TeacherFields = TeacherFields()
        fewshot: FewShotFields = FewShotFields()

    Predictor = Classifier
    teacher: Teacher | None
    recipe: ClassVar[str | None] = "finetune"
    may_change = (*ImageTask.may_change, "fewshot.datasets", "fewshot.shots", "views")

    def derive(self) -> None:
        config = self.config
        roles = self.roles().among(named_leaves(self.abstract_variables["params"]))
        set_unset(config, freeze_batch_norm=bool(config.init))
        self._choose_probe(roles)
        self.derive_budget()
        super().derive()
        if config.probe:
            self.start_name = "probe"
            budget.derive_probe(config)
        _resolve_loss(config, self.description.multi_label)
        media = self.input_format.media
        self._episodes = fewshot.episodes(config, self.data, media) if self.data else {}
        if self._episodes:
            fewshot.check_model(self.model, self.preprocessing)
        self._rate_is_derived = config.base_lr is None
        rates.derive(config, self.first_arrays, roles)
        self.teacher = self.read_teacher()

    def derive_budget(self) -> None:
        budget.derive(self.config, self.count_macs, len(self.held_out))

    def _choose_probe(self, roles: Roles) -> None:
        config = self.config
        if config.probe is None and (config.keep_head or not config.init):
            config.probe = False
        if config.probe is False:
            return
        obstacle = probe.obstacle(self.abstract_variables, config.frozen or (), roles)
        if obstacle and config.probe:
            raise UserError(f"No probe can be fitted, since {obstacle}.")
        if obstacle:
            log.info(f"The run does not start from a probe, since {obstacle}.")
        config.probe = not obstacle

    def read_teacher(self) -> Teacher | None:
        config = self.config
        if self.saved and TEACHER in self.saved:
            return Teacher.from_json(self.saved[TEACHER], config.dtype)
        if config.get("teacher.source"):
            teacher, arrays = Teacher.read(config, self.data, self.classes, self.preprocessing)
            self.first_arrays |= arrays
            return teacher
        if config.model.get("pool") == "distilled" and not config.init:
            log.warning("A distilled model has no teacher.source, so it learns the labels alone.")
        return None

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

    def prepare(self, batch: Batch, key: jax.Array) -> Batch:
        if not (self.config.augment.get("mixup") or self.config.augment.get("cutmix")):
            return batch
        labels = batch["label"]
        pixels, share = mixing.mix(batch["input"], key, self.augment.mixup, self.augment.cutmix)
        shares = jnp.full((len(labels), 1), share)
        return dict(input=pixels, label=labels, other=mixing.partners(labels), share=shares)

    def loss(
        self, variables: Variables, batch: Batch, key: jax.Array, step: jax.Array | None = None
    ) -> Loss:
        config, labels, multi_label = self.config, batch["label"], self.description.multi_label
        inputs = self.preprocessing.normalize(batch["input"])
        logits, collections = self.own_pass(variables, inputs, key=key, sown=[BOTH_HEADS])
        logits, both = jnp.float32(logits), jax.tree.leaves(collections.pop(BOTH_HEADS, ()))
        for_labels, for_teacher = both if both and self.teacher else (logits, logits)

        def mixed(function: Callable[[jax.Array], jax.Array]) -> jax.Array:
            """`function` of the labels, weighted by their shares in the images."""
            if "share" not in batch:
                return function(labels)
            share = batch["share"]
            return share * function(labels) + (1 - share) * function(batch["other"])

        targets = mixed(lambda y: losses.as_targets(y, logits.shape[-1], config.label_smoothing))
        right = mixed(lambda y: losses.top_is_right(logits, y)[:, None])
        total = self.example_losses(for_labels, targets).sum()
        means = {losses.top_metric(multi_label): Mean(right.sum(), len(labels))}

        def distance(taught: jax.Array) -> jax.Array:
            return distillation.losses(for_teacher, taught, config, multi_label=multi_label).sum()

        alone = Loss(total, len(labels), means, collections)
        return self.taught(alone, variables, batch["input"], step=step, distance=distance)

    def example_losses(self, logits: jax.Array, targets: jax.Array) -> jax.Array:
        """[N], from two arrays [N, classes]. The targets are already smoothed and mixed."""
        return losses.LOSSES[self.config.loss](logits, targets)

    def evaluators(self) -> list[Callable[..., Mapping[str, float]]]:
        model, batch = self.model, self.config.batch_eval
        few = fewshot.evaluators(self._episodes, model, self.preprocessing, batch)
        if not len(self.held_out):
            return few
        own = scoring.evaluator(model, self.description, self.held_out, batch, self.config.loss)
        return [own, *few]


def _resolve_loss(config: ConfigDict, multi_label: bool) -> None:
    if multi_label and config.loss == "softmax":
        raise UserError(f"{config.dataset} has several labels an image. Set --config.loss=sigmoid.")
    config.loss = config.loss or ("sigmoid" if multi_label else "softmax")
    # Under a sigmoid, smoothing would give each of many absent classes a share of its own.
    set_unset(config, label_smoothing=0.1 if config.loss == "softmax" else 0.0)
    if multi_label and config.best_metric == "accuracy":
        config.best_metric = "map"
