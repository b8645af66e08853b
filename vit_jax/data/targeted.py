"""Examples whose target is more than a class, such as an image's objects or a hand's joints."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from vit_jax.data.dataset import ListedExamples


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class TargetedExamples(ListedExamples):
    """A sequence of (an input, its target). `labels` serves only to balance a holdout."""

    targets: Sequence[Any]

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.images[index], self.targets[index]

    def take(self, which: np.ndarray) -> Self:
        places = np.arange(len(self))[which].tolist()
        return dataclasses.replace(super().take(which), targets=[self.targets[n] for n in places])

    def relabel(self, new_index: np.ndarray) -> Self:
        return self
