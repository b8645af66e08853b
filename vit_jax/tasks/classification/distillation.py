"""Learning from a teacher, as DeiT does (Touvron et al., 2021)."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from ml_collections import ConfigDict
from pydantic import Field

from vit_jax.core.errors import UserError, a_few
from vit_jax.core.fields import Number, Share, one_of
from vit_jax.core.trees import Variables
from vit_jax.data.classes import MISSING, match_names
from vit_jax.data.dataset import Dataset
from vit_jax.data.image.preprocessing import parse_size
from vit_jax.data.input_format import InputFormat
from vit_jax.models.formats.sources import read_source
from vit_jax.tasks.classification.predictor import Classifier
from vit_jax.tasks.common.classes import Classes, place_classes
from vit_jax.tasks.common.consulted import Consulted
from vit_jax.tasks.common.imitation import ImitationFields
from vit_jax.tasks.common.losses import LOSSES, as_targets
from vit_jax.tasks.common.predictor import find_predictor
from vit_jax.tasks.common.terms import divergences
from vit_jax.weights.description import Arrays, Description


class TeacherFields(ImitationFields):
    source: str | None = None  # A trained classifier of the same classes, to learn from.
    resolution: Any = None  # The size at which the teacher sees the images. None: its own.
    # `hard` learns the teacher's top class, and `soft` its probabilities.
    kind: Annotated[str, one_of(("hard", "soft"))] = "hard"
    alpha: Share = 0.5  # The teacher's share of the loss. The labels have the rest.
    temperature: Annotated[Number, Field(ge=1e-3)] = 3.0  # For `soft`: divides both models' logits.


@dataclasses.dataclass
class Teacher(Consulted):
    """`columns` has the teacher's class for each of the student's."""

    columns: tuple[int, ...]

    @classmethod
    def read(
        cls, config: ConfigDict, data: Dataset | None, head: Classes, student: InputFormat
    ) -> tuple["Teacher", Arrays]:
        """The teacher that `config` names for a student with `head`, and its arrays."""
        stored = read_source(source := config.teacher.source)
        if not issubclass(find_predictor(stored.description), Classifier):
            raise UserError(
                f"The teacher {source} is a {stored.description.model}, not a classifier."
            )
        size = config.teacher.resolution
        changes: Any = (
            {} if size is None else {"resolution": parse_size(size, "teacher.resolution")}
        )
        net = Classifier.from_stored(stored, **changes)
        if net.preprocess.kind != student.kind:
            raise UserError(
                f"The teacher {source} takes {net.preprocess.media.plural}, and the student "
                f"{student.media.plural}."
            )
        if not net.labels or net.head_is_zero:
            raise UserError(f"The teacher {source} has no trained head. Fine-tune it first.")
        try:
            columns = _columns(net.description, data, head)
        except UserError as error:
            raise UserError(
                f"The teacher {source} does not know the student's classes, so fine-tune it on "
                f"them first. {error}"
            ) from None
        return cls(net.description, config.dtype, tuple(columns.tolist())), cls.arrays_of(net)

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "columns": self.columns}

    @classmethod
    def from_json(cls, data: Mapping[str, Any], dtype: str) -> "Teacher":
        own = {name: value for name, value in data.items() if name != "columns"}
        return cls(Description.from_json(own), dtype, tuple(data["columns"]))

    def answer(self, variables: Variables, *inputs: Array, layers: bool) -> tuple[Array, Variables]:
        """For the student's uint8 [N, H, W, C], in the teacher's own size and normalisation."""
        logits, shown = super().answer(variables, *map(self.seen, inputs), layers=layers)
        return self._columns_of(logits), shown

    def logits(self, variables: Variables, pixels: Array) -> Array:
        return self.answer(variables, pixels, layers=False)[0]

    def training_pass(
        self, variables: Variables, pixels: Array, key: Array
    ) -> tuple[Array, Variables]:
        """The same with dropout, and the collections that it updates."""
        how: Any = dict(train=True, rngs={"dropout": key}, mutable=[*variables.keys() - {"params"}])
        logits, updated = self.model.apply(variables, self.seen(pixels), **how)
        return self._columns_of(logits), dict(updated)

    def _columns_of(self, logits: Any) -> Array:
        return jnp.float32(logits)[:, np.array(self.columns)]


def losses(student: Array, teacher: Array, config: ConfigDict, *, multi_label: bool) -> Array:
    """[N], from logits [N, classes]: to the teacher's choice if hard, and else to its odds."""
    if config.teacher.kind == "hard":
        choice = teacher > 0 if multi_label else teacher.argmax(-1)
        return LOSSES[config.loss](student, as_targets(choice, student.shape[-1]))
    if multi_label:
        student, teacher = (jnp.stack([x, jnp.zeros_like(x)], -1) for x in (student, teacher))
    return (
        divergences(student, teacher, config.teacher.temperature).reshape(len(student), -1).sum(1)
    )


def _columns(teacher: Description, data: Dataset | None, head: Classes) -> np.ndarray:
    if data is None:  # Of a plan, where only the shapes count.
        return np.arange(head.size) % teacher.num_classes
    if len(data.classes) == head.size:
        return place_classes(data, teacher)[np.argsort(head.index)]
    # The student kept a checkpoint's head, which has more classes than the data.
    if None in (head.labels, teacher.labels) and head.size == teacher.num_classes:
        return np.arange(head.size)
    labels = head.labels or [str(index) for index in range(head.size)]
    columns = match_names(labels, teacher.labels or ())
    if missing := [labels[index] for index in np.flatnonzero(columns == MISSING)]:
        raise UserError(f"It lacks {a_few(missing)}.")
    return columns
