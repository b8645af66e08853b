"""Random views of an image together with its boxes and masks."""

from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import Field

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Fields, Number, Share
from vit_jax.data.boxes import canvas as canvases
from vit_jax.data.boxes import outlines
from vit_jax.data.boxes.canvas import Size
from vit_jax.data.boxes.objects import Objects
from vit_jax.data.dataset import NO_LABEL
from vit_jax.data.image import randaugment
from vit_jax.data.image.preprocessing import Preprocessing

_LEAST_VISIBLE = 0.2  # Of its area, for an object to stay in a crop.

_Factor = Annotated[Number, Field(ge=0.05, le=1)]


class BoxAugmentation(Fields):
    # The shorter side is drawn from this share of the resolution's to all.
    min_scale: _Factor = 0.6
    crop: Share = 0.5  # The share of the images that are first cropped.
    min_crop: _Factor = 0.6  # The least share of each side that such a crop keeps.
    flip: bool = True  # Mirror half of the images.
    color_jitter: Share = 0.0  # Change brightness, contrast and saturation by up to this share.

    def __call__(
        self,
        example: tuple[Any, Objects],
        view: Preprocessing,
        canvas: Size,
        slots: int,
        mask_side: int,
        rng: np.random.Generator,
    ) -> dict[str, np.ndarray]:
        """`input` and `size`; `boxes` [slots, 4], `labels` [slots], and with a side, `masks`."""
        picture, objects = checked_picture(*example, view), example[1]
        extent, start = np.array(picture.size, np.float64), np.zeros(2)
        if rng.random() < self.crop:
            kept = extent * rng.uniform(self.min_crop, 1, 2)
            extent, start = kept, (extent - kept) * rng.random(2)
        wanted = canvases.fitted(
            extent[::-1].tolist(), view.resolution, rng.uniform(self.min_scale, 1)
        )
        size, window = canvases.within(wanted, canvas)[::-1], np.append(start, start + extent)
        picture = picture.resize(
            size, view.filter, tuple(window.clip(0, picture.size * 2).tolist())
        )
        for name, amount in randaugment.draw_jitter(self.color_jitter, rng):
            picture = randaugment.apply(picture, name, amount, rng)

        cut = objects.boxes.clip(np.tile(start, 2), np.tile(start + extent, 2))
        left, whole = ((x[:, 2:] - x[:, :2]).prod(-1) for x in (cut, objects.boxes))
        chosen = np.flatnonzero((left >= _LEAST_VISIBLE * whole) & ~objects.ignored)
        boxes = (cut[chosen] - np.tile(start, 2)) * np.tile(size / extent, 2)
        row = blank_objects(slots, mask_side)
        for slot, n in enumerate(chosen.tolist() if mask_side else ()):
            row["masks"][slot] = outlines.within_box(
                outlines.mask_of(objects, n), cut[n], mask_side
            )
        if self.flip and rng.random() < 0.5:
            picture = picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            boxes[:, [0, 2]] = size[0] - boxes[:, [2, 0]]
            row |= {"masks": row["masks"][..., ::-1]} if mask_side else {}
        row["boxes"][: len(chosen)], row["labels"][: len(chosen)] = boxes, objects.labels[chosen]
        return canvases.padded(picture, canvas, view) | row


def blank_objects(slots: int, mask_side: int) -> dict[str, np.ndarray]:
    row = dict(boxes=np.zeros((slots, 4), np.float32), labels=np.full(slots, NO_LABEL, np.int32))
    return row | ({"masks": np.zeros((slots, mask_side, mask_side), np.uint8)} if mask_side else {})


def checked_picture(file: Any, objects: Objects, view: Preprocessing) -> Image.Image:
    if (picture := view.decode(file)).size[::-1] != objects.size:
        raise UserError(f"The image {file} has changed its size, so its boxes no longer fit.")
    return picture
