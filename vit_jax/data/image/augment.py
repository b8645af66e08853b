"""Random views of a training image."""

import functools
import math
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import Field

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Amount, Count, Fields, PositiveShare, Several, Share, Whole, one_of
from vit_jax.data.image import randaugment
from vit_jax.data.image.decoding import Box, ImageLike, decode, decode_crop
from vit_jax.data.image.preprocessing import Preprocessing


class Augmentation(Fields):
    """Call it for a random view of an image. By default that is evaluation's view."""

    min_crop_area: PositiveShare = 1.0  # The least share of the image in a random crop. 1: no crop.
    # For an undistorted crop instead: its least and greatest share of the side, as in 0.7,1.
    crop_shares: Several[PositiveShare] = ()
    # If the two fields above are off: each edge of the crop moves by up to this share of its side.
    crop_jitter: Annotated[Amount, Field(lt=0.5)] = 0.0
    flip: bool = False  # Mirror half of the images.
    shift: Whole = 0  # Move the image by up to this many pixels each way, and fill up with black.
    randaugment_ops: Whole = 0  # How many RandAugment operations each image gets.
    randaugment_magnitude: Amount = 10.0  # How strong they are.
    # Whose operations and strengths to use: `google` or `timm`.
    randaugment_policy: Annotated[str, one_of(randaugment.POLICIES)] = "google"
    color_jitter: Share = 0.0  # Change brightness, contrast and saturation by up to this share.
    erase: Share = 0.0  # The share of the images in which a random box is filled with noise.
    repeats: Count = 1  # How often each image appears in its batch, each time in another view.
    mixup: Amount = 0.0  # Blend pairs of images, by a Beta distribution of this alpha. 0: never.
    cutmix: Amount = 0.0  # The same, but paste a box of one image into the other.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop_shares and (len(self.crop_shares) != 2 or self.min_crop_area < 1):
            raise UserError(
                "augment.crop_shares takes two shares, as in 0.7,1, and a min_crop_area of 1. For "
                "Inception crops, set it to ()."
            )
        if self.randaugment_magnitude > (most := self._policy.most):
            raise UserError(
                f"augment.randaugment_magnitude goes up to {most} in the policy "
                f"{self.randaugment_policy!r}, not to {self.randaugment_magnitude}."
            )

    @property
    def _policy(self) -> randaugment.Policy:
        return randaugment.POLICIES[self.randaugment_policy]

    def __call__(
        self, image: ImageLike, preprocessing: Preprocessing, rng: np.random.Generator
    ) -> np.ndarray:
        """Gives uint8 [H, W, C]."""
        if self.min_crop_area < 1 or self.crop_shares or self.crop_jitter:
            draw = functools.partial(self._draw_box, preprocessing, rng)
            size, values = preprocessing.resolution, preprocessing.value_range
            crop = decode_crop(image, preprocessing.channels, draw, size, values)
            pixels = preprocessing.resize(*crop)
        else:
            pixels = preprocessing.pixels(image)
        if self.shift:
            pixels = _shift(pixels, self.shift, rng)
        if self.flip and rng.random() < 0.5:
            pixels = pixels[:, ::-1]
        if self.randaugment_ops or self.color_jitter:
            picture = self._distort(decode(pixels, preprocessing.channels), preprocessing, rng)
            pixels = np.asarray(picture).reshape(pixels.shape)
        if self.erase and rng.random() < self.erase:
            pixels = _erase(pixels, preprocessing, rng)
        return pixels

    def _draw_box(
        self, preprocessing: Preprocessing, rng: np.random.Generator, width: int, height: int
    ) -> Box:
        if self.min_crop_area < 1:
            return inception_crop(width, height, self.min_crop_area, rng)
        if not self.crop_shares:
            usual = np.reshape(preprocessing.crop_box(width, height), (2, 2))
            moves = rng.uniform(-1, 1, (2, 2)) * self.crop_jitter * (usual[1] - usual[0])
            (left, top), (right, bottom) = (usual + moves).clip(0, (width, height)).tolist()
            return (left, top, right, bottom)
        share = rng.uniform(min(self.crop_shares), max(self.crop_shares))
        return preprocessing.box(width, height, share, rng.random(), rng.random())

    def _distort(
        self, picture: Image.Image, preprocessing: Preprocessing, rng: np.random.Generator
    ) -> Image.Image:
        policy = self._policy
        drawn = randaugment.draw(policy, self.randaugment_ops, self.randaugment_magnitude, rng)
        drawn += randaugment.draw_jitter(self.color_jitter, rng)
        style: tuple[Any, ...] = ()
        if policy.smooth:
            style = preprocessing.filter, tuple(preprocessing.mean_colour.tolist())
        for name, amount in drawn:
            picture = randaugment.apply(picture, name, amount, rng, *style)
        return picture


def inception_crop(width: int, height: int, min_area: float, rng: np.random.Generator) -> Box:
    """A box of random area, with an aspect ratio from 3/4 to 4/3; the whole image if none fits."""
    for _ in range(10):
        area = width * height * rng.uniform(min_area, 1)
        ratio = (4 / 3) ** rng.uniform(-1, 1)
        w, h = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if w <= width and h <= height:
            left, top = rng.uniform(0, width - w), rng.uniform(0, height - h)
            return (left, top, min(left + w, width), min(top + h, height))
    return (0, 0, width, height)


def _shift(pixels: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    height, width, channels = pixels.shape
    padded = np.zeros((height + 2 * most, width + 2 * most, channels), pixels.dtype)
    padded[most:-most, most:-most] = pixels
    top, left = rng.integers(2 * most + 1, size=2)
    return padded[top : top + height, left : left + width]


def _erase(
    pixels: np.ndarray, preprocessing: Preprocessing, rng: np.random.Generator
) -> np.ndarray:
    """Random erasing (Zhong et al., 2020), of 2% to a third of the image, with normal noise."""
    height, width, channels = pixels.shape
    for _ in range(10):
        area, ratio = height * width * rng.uniform(0.02, 1 / 3), 0.3 ** rng.uniform(-1, 1)
        h, w = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if h < height and w < width:
            top, left = rng.integers(height - h + 1), rng.integers(width - w + 1)
            pixels = pixels.copy()  # They may be the data set's own.
            noise = rng.standard_normal((h, w, channels), np.float32)
            pixels[top : top + h, left : left + w] = preprocessing.denormalize(noise)
            break
    return pixels
