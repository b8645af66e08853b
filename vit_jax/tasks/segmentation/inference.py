"""The mask of an image of any size, at that size."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import flax.linen as nn
import numpy as np
from PIL import Image
from pydantic import Field

from vit_jax.core.errors import UserError, check_choice
from vit_jax.core.fields import Number, checked
from vit_jax.core.trees import Variables
from vit_jax.data.image.decoding import ImageLike
from vit_jax.data.image.preprocessing import scaled_size
from vit_jax.layers.resize import linear_taps
from vit_jax.runtime.compiling import jit_forward
from vit_jax.tasks.segmentation.settings import Segmenting
from vit_jax.weights.description import Description

WINDOWS = ("slide", "whole")

_STRIDE = 2 / 3  # Of a window, as in SETR: 512 of 768.
_NEVER = -1e30  # Finite, since resizing multiplies by 0.
_WHOLE_MULTIPLE = 32  # Each padded size is compiled once.
_STRIP_VALUES = 2**23  # Logits are resized so many at a time, which bounds the memory.


class Labeller:
    """Call it with the variables and an image. It runs on the one device that holds the former.

    Args:
      window: "slide" moves a window of the training size over the image, and "whole" pads it.
      scales: factors on the size. With several, or with `flip`, the probabilities are averaged.
    """

    def __init__(
        self,
        model: nn.Module,
        description: Description,
        window: str | None = None,
        scales: Sequence[float] | float | None = None,
        flip: bool = False,
    ) -> None:
        if description.num_classes == 1:
            raise UserError(
                "This segmenter has one output, so it would give every pixel the same class. "
                "Fine-tune it on masks with a class for the background."
            )
        self._view, self._classes = description.preprocessing, description.num_classes
        settings = Segmenting.of(description)
        self._short_side, ignored = settings.short_side, settings.ignored_class
        self._window = window or settings.window
        check_choice("window", self._window, WINDOWS)
        factors = np.ravel(1.0 if scales is None else scales).tolist() or [1.0]
        for factor in factors:
            checked("Each of scales", factor, Annotated[Number, Field(ge=0.01, lt=100)])
        self._views = list(itertools.product(factors, (1, -1)[: 1 + flip]))

        def forward(variables: Variables, pixels: Any) -> Any:
            logits: Any = model.apply(variables, self._view.normalize(pixels[None]), train=False)
            return logits[0] if ignored is None else logits[0].at[..., ignored].set(_NEVER)

        self._forward = jit_forward(forward)

    def __call__(self, variables: Variables, image: ImageLike) -> np.ndarray:
        """int32 [H, W]."""
        picture = self._view.decode(image)
        size = picture.height, picture.width
        if len(self._views) == 1:
            strips = _resized(self._logits(variables, picture, *self._views[0]), size)
            classes = [strip.argmax(-1).astype(np.int32) for _, strip in strips]
            return np.concatenate(classes)
        votes = np.zeros((*size, self._classes), np.float32)
        for view in self._views:
            for rows, strip in _resized(self._logits(variables, picture, *view), size):
                odds = np.exp(strip - strip.max(-1, keepdims=True))
                votes[rows] += odds / odds.sum(-1, keepdims=True)
        return votes.argmax(-1).astype(np.int32)

    def _logits(
        self, variables: Variables, picture: Image.Image, scale: float, direction: int
    ) -> np.ndarray:
        """[h, w, classes] for the scaled image, seen mirrored if `direction` is -1."""
        size = scaled_size((picture.height, picture.width), self._short_side, scale)
        resized = np.asarray(picture.resize(size[::-1], self._view.filter))
        pixels = np.atleast_3d(resized)
        window = self._view.resolution
        if self._window == "whole":
            window = size[0] + -size[0] % _WHOLE_MULTIPLE, size[1] + -size[1] % _WHOLE_MULTIPLE
        total = np.zeros((*size, self._classes), np.float32)
        counts = np.zeros((*size, 1), np.float32)
        for place in itertools.product(*map(spans, size, window)):
            part = pixels[:, ::direction][place]
            logits = np.asarray(self._forward(variables, self._view.pad(part, window)))
            total[place] += logits[: part.shape[0], : part.shape[1]]
            counts[place] += 1
        total /= counts
        return total[:, ::direction]


def spans(side: int, window: int) -> list[slice]:
    """Windows that cover `side`. The last ends where that does."""
    stride, last = max(math.floor(window * _STRIDE), 1), max(side - window, 0)
    return [slice(start, start + window) for start in (*range(0, last, stride), last)]


def _resized(logits: np.ndarray, size: tuple[int, int]) -> Iterator[tuple[slice, np.ndarray]]:
    """`logits` at `size`, bilinearly, in strips of rows."""
    (rows, down), (columns, across) = map(linear_taps, logits.shape[:2], size)
    height = max(_STRIP_VALUES // (max(size[1], logits.shape[1]) * logits.shape[2]), 1)
    for top in range(0, size[0], height):
        own = slice(top, top + height)
        if logits.shape[:2] == size:
            yield own, logits[own]
            continue
        near, shares = logits.take(rows[own], 0), down[own]
        strip = np.einsum("ytwc,yt->ywc", near, shares)
        yield own, np.einsum("yxtc,xt->yxc", strip[:, columns], across)
