"""How a cloud and a list of keypoints become a pose model's input."""

import dataclasses
import os
from typing import Any, ClassVar

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count
from vit_jax.data.input_format import InputFormat
from vit_jax.data.media import Media
from vit_jax.data.points.preprocessing import Cloud
from vit_jax.data.sources.arrays import read_npy
from vit_jax.io.files import any_path, parse_json

LARGEST = 4.0  # Metres across a body. Anything larger is in another unit.


@dataclasses.dataclass(frozen=True)
class MetricCloud(Cloud):
    """A cloud that keeps its size, and is moved so that its mean is 0."""

    kind: ClassVar[str] = "points in metres"

    def read(self, item: Any) -> np.ndarray:
        if (extent := np.ptp(points := super().read(item), axis=0).max()) > LARGEST:
            name = item if isinstance(item, str | os.PathLike) else "The cloud"
            raise UserError(
                f"{name} is {extent:g} across. Cut it to the hand, and give it in metres."
            )
        return points

    @staticmethod
    def place(points: np.ndarray) -> np.ndarray:
        return points - points.mean(0)


@dataclasses.dataclass(frozen=True)
class Keypoints(InputFormat):
    """Call it on pixels [count, 2], or on a `.json` or `.npy` file of them.

    They are moved so that the first is 0, and scaled to a root mean square of 1.
    """

    kind: ClassVar[str] = "keypoints"
    media: ClassVar[Media] = Media("lists of keypoints", (".json", ".npy"))

    count: Count = 21

    @property
    def shape(self) -> tuple[int, int]:
        return self.count, 2

    def read(self, item: Any) -> np.ndarray:
        name: Any = "The list of keypoints"
        if isinstance(item, str | os.PathLike):
            name = any_path(item)
            item = read_npy(name) if name.suffix.lower() == ".npy" else parse_json(name)
        if (pixels := finite(item, name)).shape != self.shape or not np.ptp(pixels, axis=0).any():
            raise UserError(
                f"{name} must hold {self.count} distinct pairs of x and y, not {pixels.shape}."
            )
        return pixels

    def view(self, item: Any) -> np.ndarray:
        pixels = (given := self.read(item)) - given[0]
        return (pixels / np.sqrt(np.square(pixels).mean())).astype(np.float32)


def finite(values: Any, name: object) -> np.ndarray:
    try:
        array = np.array(values, np.float32)
    except (TypeError, ValueError):
        raise UserError(f"{name} must hold numbers, in lists of equal lengths.") from None
    if len(bad := np.argwhere(~np.isfinite(array))):
        raise UserError(f"{name} has no number at the place {bad[0].tolist()}.")
    return array
