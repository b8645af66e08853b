"""Weighted means that stay right however a batch is divided."""

from collections.abc import Iterable, Mapping
from typing import Any

import flax.struct
import jax
import numpy as np
from clu import metrics


@flax.struct.dataclass
class Mean(metrics.Metric):
    """`total / weight`. clu's own Average would read the weights as booleans."""

    total: Any
    weight: Any

    @classmethod
    def empty(cls) -> "Mean":
        return cls(np.float64(0), np.float64(0))

    def merge(self, other: "Mean") -> "Mean":
        return Mean(self.total + other.total, self.weight + other.weight)

    def compute(self) -> Any:
        return self.total / self.weight if self.weight else 0.0


def average(steps: Iterable[Mapping[str, Mean]]) -> dict[str, float]:
    """Merges the means of several steps on the host, in float64."""
    merged: dict[str, Mean] = {}
    for means in jax.device_get(list(steps)):
        for name, mean in means.items():
            merged[name] = merged.get(name, Mean.empty()).merge(mean)
    return {name: float(mean.compute()) for name, mean in merged.items()}
