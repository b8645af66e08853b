"""A task on text that can also learn from a teacher, as TinyBERT does (Jiao et al., 2020)."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from seq2seq.tasks.common.task import TextTask
from vit_jax.core.errors import UserError, a_few
from vit_jax.core.fields import Number, Rate, Share
from vit_jax.core.trees import named_leaves
from vit_jax.tasks.common import imitation
from vit_jax.tasks.common.consulted import Consulted
from vit_jax.tasks.common.predictor import load_predictor
from vit_jax.tasks.common.student import Student
from vit_jax.weights.description import TEACHER, Arrays, Description


class TeacherFields(imitation.ImitationFields):
    source: str | None = None  # A model that is trained for the same task, to learn from.
    # The share of the run in which the student imitates the teacher's layers, before its logits.
    layers_share: Rate = 0.6
    alpha: Share = 1.0  # The teacher's share of the loss after that. The labels have the rest.
    temperature: Annotated[Number, Field(ge=1e-3)] = 1.0  # Divides both models' logits.


class TextStudent(Student, TextTask):
    """Its `Config` has `TeacherFields` as `teacher`. A student takes its teacher's vocabulary."""

    _teachers_arrays: Arrays | None = None

    @functools.cached_property
    def teacher(self) -> Consulted | None:
        if self.saved:
            known = self.saved.get(TEACHER)
            return Consulted(Description.from_json(known), self.config.dtype) if known else None
        if not (source := self.config.teacher.source):
            return None
        net = load_predictor(source)
        if not isinstance(net, self.Predictor):
            raise self.unfit_teacher(f"is a {net.description.model}, which is for another task")
        if net.fresh:
            raise self.unfit_teacher(f"lacks {a_few(sorted(net.fresh))}. Fine-tune it first")
        self._teachers_arrays = Consulted.arrays_of(net)
        return Consulted(net.description.replace(memory=None), self.config.dtype)

    @property
    def asks_teacher(self) -> bool:
        """With no share in the loss, it only lends its vocabulary."""
        settings = self.config.teacher
        return bool(self.teacher and (settings.alpha or settings.layers_share))

    def unfit_teacher(self, why: str) -> UserError:
        return UserError(f"The teacher {self.config.teacher.source} {why}.")

    def pretrained(self) -> Arrays:
        taught, self._teachers_arrays = self._teachers_arrays or {}, None
        own = super().pretrained()
        if self.config.teacher.layers_share and not self.config.init:
            own = _narrowed_tables(taught, named_leaves(self.abstract_variables)) | own
        return own | taught


def _narrowed_tables(taught: Arrays, wanted: Mapping[str, Any]) -> Arrays:
    """The teacher's embeddings in the student's width, along their main directions.

    The loss on embeddings would teach only the tokens of the training data. This gives all.
    """
    tables = {
        name: table
        for name, own in wanted.items()
        if name.endswith("/embedding")
        and (table := taught.get(f"{TEACHER}/{name}")) is not None
        and len(table) == own.shape[0]
        and table.shape[1] >= own.shape[1]
    }
    if not tables:
        return {}
    axes = np.linalg.eigh(np.sum([x.T @ x for x in tables.values()], 0)).eigenvectors[:, ::-1]
    return {name: x @ axes[:, : wanted[name].shape[1]] for name, x in tables.items()}
