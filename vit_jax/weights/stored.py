"""A model as a source holds it, already under this package's names."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vit_jax.data.audio.preprocessing import Sound
from vit_jax.data.image.depth import WHOLE
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.input_format import InputFormat
from vit_jax.data.memory import Memory
from vit_jax.data.points.preprocessing import Cloud
from vit_jax.data.video.audiovisual import Audiovisual
from vit_jax.data.video.preprocessing import Clips

Arrays = dict[str, np.ndarray]  # By names such as "params/head/kernel".

HEAD = "params/head/"
GRID = "params/positions/grid"
CLASSIFIERS = HEAD + "classifier"  # Starts the names of a decoder's last layers.
TEACHER = "teacher"  # The collection in which a student's checkpoint holds it.

_INTAKES: dict[str, Any] = {x.kind: x for x in (Preprocessing, Clips, Sound, Cloud, Audiovisual)}


@dataclasses.dataclass(frozen=True)
class Segmenting:
    """How a segmenter was trained, and so how it is used.

    Attributes:
      short_side: images are scaled to have this shorter side; 0 leaves them as they are.
      window: "slide" or "whole".
      colours: of the classes, if the data gave them.
      ignored_class: one that only holds the place of `ignore_label`, and is never predicted.
    """

    ignore_label: int | None = 255
    short_side: int = 0
    window: str = "slide"
    colours: Sequence[Sequence[int]] | None = None
    ignored_class: int | None = None


@dataclasses.dataclass(frozen=True)
class Description:
    """What gives a model's weights their meaning.

    Attributes:
      model: a name in the registry.
      options: for `create_model`.
      labels: None where the source does not name its classes.
      data_fingerprint: of the data that this package trained it on, if it did.
      multi_label: each class is a yes or no of its own.
      segmenting: None for a classifier.
      regression: each output is a value, and no class's logit.
      memory: what it was trained on, if that is known.
      columns: of the data that it was trained on, by their roles.
      kept_a_holdout: False if it has no `memory`, and its workdir shows that it held nothing out.
    """

    model: str
    options: Mapping[str, Any]
    num_classes: int
    labels: tuple[str, ...] | None
    preprocessing: InputFormat
    data_fingerprint: str | None = None
    multi_label: bool = False
    segmenting: Segmenting | None = None
    regression: bool = False
    memory: Memory | None = dataclasses.field(default=None, compare=False, repr=False)
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    kept_a_holdout: bool = True

    def __post_init__(self) -> None:
        if self.num_classes == 1 and not self.regression:  # Its softmax would always be 1.
            object.__setattr__(self, "multi_label", True)

    @property
    def names(self) -> tuple[str, ...]:
        """Of the classes; their indices as text where the source has none."""
        return self.labels or tuple(map(str, range(self.num_classes)))

    @property
    def picture(self) -> Preprocessing:
        """`preprocessing`, of a model that is known to take images or clips."""
        assert isinstance(self.preprocessing, Preprocessing)
        return self.preprocessing

    def to_json(self) -> dict[str, Any]:
        data = dataclasses.asdict(dataclasses.replace(self, memory=None))
        data["memory"] = self.memory and self.memory.as_json
        data["preprocessing"]["kind"] = self.preprocessing.kind
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Description":
        options = {k: tuple(v) if isinstance(v, list) else v for k, v in data["options"].items()}
        fields = dict(data["preprocessing"])
        input_format = _INTAKES[fields.pop("kind", "image")]
        if issubclass(input_format, Preprocessing):
            fields.setdefault("value_range", WHOLE)  # What 0.1.0 did.
        return cls(
            data["model"],
            options,
            data["num_classes"],
            None if data["labels"] is None else tuple(data["labels"]),
            input_format(**fields),
            data["data_fingerprint"],
            data.get("multi_label", False),
            Segmenting(**data["segmenting"]) if data.get("segmenting") else None,
            data.get("regression", False),
            Memory.from_json(data.get("memory")),
            dict(data.get("columns", {})),
            data.get("kept_a_holdout", True),
        )


@dataclasses.dataclass(frozen=True)
class Stored:
    """`notes` tell the user what the reader ignored or had to assume."""

    source: str
    description: Description
    arrays: Arrays = dataclasses.field(repr=False)
    notes: tuple[str, ...] = ()
