"""Random views of an image together with its mask."""

from typing import Annotated

import numpy as np
from pydantic import Field

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Fields, Number, PositiveShare, Share
from vit_jax.data.dataset import NO_LABEL
from vit_jax.data.image import randaugment
from vit_jax.data.image.decoding import ImageLike
from vit_jax.data.image.preprocessing import Preprocessing, scaled_size

_TRIES = 10


class MaskAugmentation(Fields):
    """Scales, crops, jitters, mirrors and pads. The mask only ever has its pixels picked."""

    min_scale: Annotated[Number, Field(ge=0.01)] = 0.5  # The least random factor on the size.
    max_scale: Annotated[Number, Field(lt=100)] = 2.0  # The greatest.
    # A crop in which one class covers more than this share is drawn again, up to ten times.
    max_class_share: PositiveShare = 0.75
    flip: bool = True  # Mirror half of the images.
    color_jitter: Share = 0.0  # Change brightness, contrast and saturation by up to this share.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_scale < self.min_scale:
            raise UserError(f"augment.max_scale must be at least min_scale ({self.min_scale}).")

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
        box = (left, top, right, bottom)
        picture = view.decode(image).resize(labels.shape[::-1], view.filter, box)
        for name, amount in randaugment.draw_jitter(self.color_jitter, rng):
            picture = randaugment.apply(picture, name, amount, rng)
        pixels = np.atleast_3d(np.asarray(picture))
        if self.flip and rng.random() < 0.5:
            pixels, labels = pixels[:, ::-1], labels[:, ::-1]
        padding = [(0, missing) for missing in view.resolution - crop]
        return view.pad(pixels, view.resolution), np.pad(labels, padding, constant_values=NO_LABEL)
