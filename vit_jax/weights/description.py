"""A model as a source holds it, already under this package's names."""

# These imports also define the kinds of input that a description may name.
import collections
import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from vit_jax.data.image.depth import WHOLE
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.input_format import InputFormat
from vit_jax.data.memory import Memory
from vit_jax.data.pose import inputs as _points_and_keypoints  # noqa: F401
from vit_jax.data.video import audiovisual as _video_and_sound  # noqa: F401
from vit_jax.weights import checksums

Arrays = dict[str, np.ndarray]  # By names such as "params/head/kernel".

HEAD = "params/head/"
TEACHER = "teacher"  # A collection that a run keeps, or a module that it trains beside the model.


@dataclasses.dataclass(frozen=True)
class Description:
    """What gives a model's weights their meaning. Every checkpoint and export holds one.

    Attributes:
      model, options: its name in the registry, and its fields.
      labels: None where the source does not name its classes.
      preprocessing: an `InputFormat`; None if the input is not read from files.
      task: the task whose predictor uses the model; None for another library's weights.
      backbone: if the model is a head on a backbone, how to take that one out.
      extras: what else that task needs, as JSON data.
      multi_label: each class is a yes or no of its own.
      regression: each output is a value, and no class's logit.
      data_fingerprint: of the data that this package trained it on, if it did.
      memory: what it was trained on, if that is known.
      columns: of the data that it was trained on, by their roles.
      kept_a_holdout: False if it has no `memory`, and its workdir shows that it held nothing out.
    """

    model: str
    options: Mapping[str, Any]
    num_classes: int = 0
    labels: tuple[str, ...] | None = None
    preprocessing: Any = None
    task: str | None = None
    backbone: Mapping[str, Any] | None = None
    extras: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    multi_label: bool = False
    regression: bool = False
    data_fingerprint: str | None = None
    memory: Memory | None = dataclasses.field(default=None, compare=False, repr=False)
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    kept_a_holdout: bool = True

    def __post_init__(self) -> None:
        options = {k: tuple(v) if isinstance(v, list) else v for k, v in self.options.items()}
        object.__setattr__(self, "options", options)
        if self.num_classes == 1 and not self.regression:  # Its softmax would always be 1.
            object.__setattr__(self, "multi_label", True)

    @property
    def names(self) -> tuple[str, ...]:
        """Of the classes; their indices as text where the source has none."""
        return self.labels or tuple(map(str, range(self.num_classes)))

    @property
    def input_shape(self) -> Any:
        return getattr(self.preprocessing, "shape", None)

    def replace(self, **changes: Any) -> "Description":
        return dataclasses.replace(self, **changes)

    def to_json(self) -> dict[str, Any]:
        data = dataclasses.asdict(self.replace(memory=None))
        if self.preprocessing:
            data["preprocessing"]["kind"] = self.preprocessing.kind
        return data.pop("extras") | data | {"memory": self.memory and self.memory.as_json}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Description":
        """A checkpoint also describes its run's teacher, which is no part of the model."""
        extras = {name: x for name, x in data.items() if x is not None and name != TEACHER}
        own = {x.name: extras.pop(x.name) for x in dataclasses.fields(cls) if x.name in extras}
        if fields := dict(own.get("preprocessing", {})):
            input_format = InputFormat.kinds[fields.pop("kind", Preprocessing.kind)]
            if issubclass(input_format, Preprocessing):
                fields.setdefault("value_range", WHOLE)  # What 0.1.0 did.
            own["preprocessing"] = input_format(**fields)
        own["labels"] = tuple(own["labels"]) if "labels" in own else None
        own["columns"] = dict(own.get("columns", {}))
        own["memory"] = Memory.from_json(own.get("memory"))
        return cls(**own, extras=extras)


@dataclasses.dataclass(frozen=True)
class Stored:
    """`notes` tell what the reader ignored or assumed. `averaged` counts the checkpoints in it."""

    source: str
    description: Description
    arrays: Arrays = dataclasses.field(repr=False)
    notes: tuple[str, ...] = ()
    averaged: int = 1


# Loaded models that a config names. Each is kept by its model, and the last two here too.
IN_MEMORY = weakref.WeakValueDictionary[str, Stored]()
_latest = collections.deque[Stored](maxlen=2)


def hold(description: Description, arrays: Arrays) -> Stored:
    """The same weights get the same name, so a run that starts from them can resume."""
    digest = checksums.of_json([description.to_json(), *map(checksums.of_numpy, arrays.values())])
    name = f"{description.model} in memory ({digest[:12]})"
    _latest.append(IN_MEMORY.setdefault(name, Stored(name, description, arrays)))
    return _latest[-1]
