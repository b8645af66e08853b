"""A task on text that can also learn from a teacher, as TinyBERT does (Jiao et al., 2020)."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import jax
from jax import Array
from pydantic import Field

from seq2seq.tasks.common.task import TextTask
from vit_jax.core.errors import UserError, a_few
from vit_jax.core.fields import Number, Rate, Share
from vit_jax.core.trees import Variables, named_leaves
from vit_jax.layers.intermediates import IMITATED
from vit_jax.models.formats.sources import read_source
from vit_jax.tasks.common import imitation
from vit_jax.tasks.common.consulted import Consulted
from vit_jax.tasks.common.predictor import find_predictor
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss
from vit_jax.weights.adapt import TEACHER
from vit_jax.weights.description import Arrays, Description


class TeacherFields(imitation.ImitationFields):
    source: str | None = None  # A model that is trained for the same task, to learn from.
    # The share of the run in which the student imitates the teacher's layers, before its logits.
    layers_share: Rate = 0.6
    alpha: Share = 1.0  # The teacher's share of the loss after that. The labels have the rest.
    temperature: Annotated[Number, Field(ge=1e-3)] = 1.0  # Divides both models' logits.


class Student(TextTask):
    """Its `Config` has `TeacherFields` as `teacher`. A student takes its teacher's vocabulary."""

    _teachers_arrays: Arrays | None = None

    @functools.cached_property
    def teacher(self) -> Consulted | None:
        if self.saved:
            known = self.saved.get(TEACHER)
            return Consulted(Description.from_json(known), self.config.dtype) if known else None
        if not (source := self.config.teacher.source):
            return None
        stored = read_source(source)
        if not issubclass(find_predictor(stored.description), self.Predictor):
            raise self.unfit_teacher(f"is a {stored.description.model}, which is for another task")
        self._teachers_arrays = {f"{TEACHER}/{name}": x for name, x in stored.arrays.items()}
        extras = {k: x for k, x in stored.description.extras.items() if k != TEACHER}
        return Consulted(stored.description.replace(memory=None, extras=extras), self.config.dtype)

    def unfit_teacher(self, why: str) -> UserError:
        return UserError(f"The teacher {self.config.teacher.source} {why}.")

    def pretrained(self) -> Arrays:
        arrays, self._teachers_arrays = self._teachers_arrays, None
        if not (arrays and self.teacher):
            return super().pretrained()
        wanted = named_leaves({TEACHER: jax.eval_shape(self.teacher.placeholders)})
        if missing := sorted(wanted.keys() - arrays.keys()):
            raise self.unfit_teacher(f"lacks {a_few(missing)}. Fine-tune it first")
        return super().pretrained() | {name: arrays[name] for name in wanted}

    def init(self, key: Array) -> Variables:
        variables = super().init(key)
        if not self.teacher:
            return variables
        if self.config.teacher.layers_share:
            variables = imitation.with_projection(variables, self.model, self.teacher.model, key)
        return variables | {TEACHER: self.teacher.placeholders()}

    def metadata(self) -> dict[str, Any]:
        teacher = {TEACHER: self.teacher.description.to_json()} if self.teacher else {}
        return super().metadata() | teacher

    def learn(
        self,
        variables: Variables,
        inputs: tuple[Array, ...],
        key: Array,
        step: Array | None,
        *,
        from_labels: Callable[[Array], Loss],
        from_teacher: Callable[[Array, Array], Array],
        weights: Mapping[str, Array],
    ) -> Loss:
        """
        Args:
          from_labels: the loss of the student's logits, which is all there is without a teacher.
          from_teacher: the total for the student's logits and the teacher's.
          weights: see `imitation.layer_terms`.
        """
        settings = self.config.teacher
        sown = [IMITATED] if self.teacher and settings.layers_share else []
        own = {name: tree for name, tree in variables.items() if name != TEACHER}
        logits, collections = self.apply(own, *inputs, key=key, sown=sown)
        own_layers = collections.pop(IMITATED, {})
        loss = dataclasses.replace(from_labels(logits), collections=collections)
        if not (self.teacher and (settings.alpha or sown)):
            return loss
        taught, layers = self.teacher.with_layers(variables[TEACHER], *inputs)
        sums = dict(label_loss=loss.total, teacher_loss=from_teacher(logits, taught))
        means = {name: Mean(value, loss.weight) for name, value in sums.items()}
        total = (1 - settings.alpha) * loss.total + settings.alpha * sums["teacher_loss"]
        loss = Loss(total, loss.weight, {**loss.metrics, **means}, collections)
        if not sown:
            return loss
        terms = imitation.layer_terms(own_layers, layers, variables["params"], weights)
        return imitation.layers_first(loss, terms, self.config, step)
