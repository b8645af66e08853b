"""How a point cloud becomes a model's input."""

import dataclasses
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from vit_jax.core.fields import Amount, Count, Fields, Rate, Share, one_of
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
    free_axes = "P"

    count: Annotated[Count, Field(ge=FEWEST_POINTS)] = 512

    def check_batch(self, batch: Any, *, exact: bool) -> None:
        super().check_batch(batch, exact=False)  # Any number of points will do.

    @property
    def shape(self) -> tuple[int, int]:
        return self.count, 3

    def read(self, item: Any) -> np.ndarray:
        """All its points, and of a mesh enough that training can draw others each time."""
        return read_cloud(item, 4 * self.count)

    @staticmethod
    def place(points: np.ndarray) -> np.ndarray:
        return fit_box(points)

    def view(self, item: Any) -> np.ndarray:
        points = self.place(self.read(item))
        # Sorted first, so that the choice does not depend on their order in the file.
        order = np.lexsort(points.T)[np.random.RandomState(0).permutation(len(points))]
        return pad_with_nan(points[order], self.count)


class CloudAugmentation(Fields):
    rotation: Amount = 0.0  # Turn by up to this many degrees each way. 180 gives any heading.
    up: Annotated[str, one_of(_AXES)] = "z"  # The axis to turn about.
    scale: Rate = 0.0  # Stretch or shrink each axis by up to this share.
    jitter: Amount = 0.0  # The standard deviation of the noise on each coordinate.
    drop: Share = 0.0  # Leave out up to this share of the points.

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
