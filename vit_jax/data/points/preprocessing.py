"""How a point cloud becomes a model's input."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from vit_jax.core.errors import check_choice, check_count, check_number, check_share
from vit_jax.data.input_format import InputFormat, pad_with_nan
from vit_jax.data.media import CLOUDS, Media
from vit_jax.data.points.decoding import FEWEST_POINTS, read_cloud

_AXES = ("x", "y", "z")


@dataclasses.dataclass(frozen=True)
class Cloud(InputFormat):
    """Call it on a file or an array for float32 [count, 3], whose box is centred and fills [-1, 1].

    A larger cloud is thinned, and a smaller one filled up with NaN.
    """

    kind: ClassVar[str] = "points"
    media: ClassVar[Media] = CLOUDS

    count: int = 512

    def __post_init__(self) -> None:
        check_count("points", self.count, FEWEST_POINTS)

    @property
    def shape(self) -> tuple[int, int]:
        return self.count, 3

    def read(self, item: Any) -> np.ndarray:
        """All its points, and of a mesh enough that training can draw others each time."""
        return read_cloud(item, 4 * self.count)

    def view(self, item: Any) -> np.ndarray:
        points = fit_box(self.read(item))
        # Sorted first, so that the choice does not depend on their order in the file.
        order = np.lexsort(points.T)[np.random.RandomState(0).permutation(len(points))]
        return pad_with_nan(points[order], self.count)


@dataclasses.dataclass(frozen=True)
class CloudAugmentation:
    """
    Attributes:
      rotation: turn about the axis `up` by up to so many degrees each way; 180 for any heading.
      scale: stretch each axis by up to this share, up or down.
      jitter: the deviation of the noise on each coordinate.
      drop: leave out up to this share of the points.
    """

    rotation: float = 0.0
    up: str = "z"
    scale: float = 0.0
    jitter: float = 0.0
    drop: float = 0.0

    def __post_init__(self) -> None:
        for field in ("rotation", "jitter"):
            check_number(f"augment.{field}", getattr(self, field))
        check_number("augment.scale", self.scale, below=1)
        check_share("augment.drop", self.drop)
        check_choice("augment.up", self.up, _AXES)

    def __call__(self, item: Any, cloud: Cloud, rng: np.random.Generator) -> np.ndarray:
        points = cloud.read(item) * (1 + self.scale * rng.uniform(-1, 1, 3))
        level = [axis for axis, name in enumerate(_AXES) if name != self.up]
        turn = np.exp(1j * np.radians(self.rotation * rng.uniform(-1, 1)))
        turned = (points[:, level[0]] + 1j * points[:, level[1]]) * turn
        points[:, level] = np.stack([turned.real, turned.imag], 1)
        kept = round(min(len(points), cloud.count) * (1 - self.drop * rng.random()))
        points = fit_box(points)[rng.permutation(len(points))[: max(kept, FEWEST_POINTS)]]
        return pad_with_nan(points + rng.normal(0, self.jitter, points.shape), cloud.count)


def fit_box(points: np.ndarray) -> np.ndarray:
    low, high = points.min(0), points.max(0)
    return (points - (low + high) / 2) / ((high - low).max() / 2)
