"""Random views of an image together with its mask."""

import dataclasses

import numpy as np

from vit_jax.core.errors import check_number, check_share
from vit_jax.data.dataset import NO_LABEL
from vit_jax.data.image import randaugment
from vit_jax.data.image.decoding import ImageLike
from vit_jax.data.image.preprocessing import Preprocessing, scaled_size

_TRIES = 10


@dataclasses.dataclass(frozen=True)
class MaskAugmentation:
    """Scales, crops, jitters, mirrors and pads. The mask only ever has its pixels picked.

    Attributes:
      min_scale, max_scale: the range of a factor on the size that evaluation sees.
      max_class_share: a crop that one class fills more than this is drawn again, a few times.
    """

    min_scale: float = 0.5
    max_scale: float = 2.0
    max_class_share: float = 0.75
    flip: bool = True
    color_jitter: float = 0.0

    def __post_init__(self) -> None:
        check_number("augment.min_scale", self.min_scale, least=0.01)
        check_number("augment.max_scale", self.max_scale, least=self.min_scale, below=100)
        check_share("augment.max_class_share", self.max_class_share, zero=False)
        check_share("augment.color_jitter", self.color_jitter)

    def __call__(
        self,
        image: ImageLike,
        mask: np.ndarray,
        view: Preprocessing,
        short_side: int,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray]:
        """uint8 [H, W, C] and int16 [H, W], at `view.resolution`."""
        size = scaled_size(mask.shape, short_side, rng.uniform(self.min_scale, self.max_scale))
        crop, steps = np.minimum(view.resolution, size), np.divide(mask.shape, size)
        for _ in range(_TRIES):
            start = np.array([rng.integers(spare + 1) for spare in np.subtract(size, crop)])
            rows, columns = ((start[n] + 0.5 + np.arange(crop[n])) * steps[n] for n in (0, 1))
            labels = mask[rows.astype(int)][:, columns.astype(int)]
            counts = np.bincount(labels[labels != NO_LABEL], minlength=1)
            if 0 < counts.max() <= self.max_class_share * counts.sum():
                break
        (top, left), (bottom, right) = start * steps, np.minimum((start + crop) * steps, mask.shape)
        picture = view.decode(image).resize(
            labels.shape[::-1], view.filter, (left, top, right, bottom)
        )
        for name, amount in randaugment.draw_jitter(self.color_jitter, rng):
            picture = randaugment.apply(picture, name, amount, rng)
        pixels = np.atleast_3d(np.asarray(picture))
        if self.flip and rng.random() < 0.5:
            pixels, labels = pixels[:, ::-1], labels[:, ::-1]
        padding = [(0, missing) for missing in view.resolution - crop]
        return view.pad(pixels, view.resolution), np.pad(labels, padding, constant_values=NO_LABEL)
