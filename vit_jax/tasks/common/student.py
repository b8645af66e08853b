"""The base of the tasks that can learn from a teacher: its logits, and first its layers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import Array

from vit_jax.core.trees import Variables
from vit_jax.layers.intermediates import IMITATED
from vit_jax.tasks.common import imitation
from vit_jax.tasks.common.consulted import without_teacher
from vit_jax.tasks.common.task import ModelTask
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss
from vit_jax.weights.description import TEACHER


class Student(ModelTask):
    """A subclass sets `teacher`, a `Consulted`, and adds its arrays to `first_arrays`."""

    teacher: Any = None

    def init(self, key: Array) -> Variables:
        variables = super().init(key)
        if self._imitates:
            variables = imitation.with_projection(variables, self.model, self.teacher.model, key)
        return variables | ({TEACHER: self.teacher.placeholders()} if self.teacher else {})

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | ({TEACHER: self.teacher.to_json()} if self.teacher else {})

    def own_pass(
        self, variables: Variables, *inputs: Array, key: Array, sown: Sequence[str] = ()
    ) -> tuple[Any, Variables]:
        """As `apply`. The collections also have the layers that `taught` compares."""
        own = without_teacher(variables)
        return self.apply(own, *inputs, key=key, sown=[*sown, *[IMITATED] * self._imitates])

    def taught(
        self,
        alone: Loss,
        variables: Variables,
        *inputs: Array,
        step: Array | None,
        distance: Callable[[Array], Array],
        weights: Mapping[str, Array] = {},
    ) -> Loss:
        """Adds the teacher's share, if there is a teacher.

        Args:
          alone: the loss on the labels, with the collections of `own_pass`.
          inputs: the teacher's.
          distance: the teacher's logits -> the student's total loss for them.
          weights: see `imitation.layer_terms`.
        """
        if not self.asks_teacher:
            return alone
        logits, layers = self.teacher.answer(variables[TEACHER], *inputs, layers=self._imitates)
        sums = dict(label_loss=alone.total, teacher_loss=distance(logits))
        alpha = self.config.teacher.alpha
        total = (1 - alpha) * alone.total + alpha * sums["teacher_loss"]
        means = {name: Mean(value, alone.weight) for name, value in sums.items()}
        collections = dict(alone.collections)
        own_layers = collections.pop(IMITATED, {})
        loss = Loss(total, alone.weight, {**alone.metrics, **means}, collections)
        if not self._imitates:
            return loss
        terms = imitation.layer_terms(own_layers, layers, variables["params"], weights)
        return imitation.layers_first(loss, terms, self.config, step)

    @property
    def asks_teacher(self) -> bool:
        """Also where its share is 0, since the loss for its logits is still logged."""
        return bool(self.teacher)

    @property
    def _imitates(self) -> bool:
        return bool(self.teacher and self.config.get("teacher.layers_share"))
