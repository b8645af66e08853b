"""What every analysis returns."""

import abc
import dataclasses
from typing import Any

from matplotlib.figure import Figure

from vit_jax.io.files import as_json


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result(abc.ABC):
    """Its numbers are attributes, in NumPy. `model` is the name of what was analysed."""

    model: str

    @abc.abstractmethod
    def plot(self) -> Figure:
        """A labelled figure. A notebook shows it, and `savefig` writes it."""

    @abc.abstractmethod
    def summary(self) -> str:
        """The finding, in a line."""

    def to_json(self) -> dict[str, Any]:
        """The attributes as plain data, with None for a number that is not finite."""
        return as_json({k: v for k, v in vars(self).items() if not k.startswith("_")})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model}: {self.summary()})"
