"""Masks for a user's images, as arrays or as files."""

import io
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.core.errors import UserError
from vit_jax.data.image.decoding import ImageLike, decode
from vit_jax.data.unreadable import Faults, tolerating
from vit_jax.io.files import replace_bytes, writing_to
from vit_jax.tasks.segmentation import drawing
from vit_jax.tasks.segmentation.inference import Labeller
from vit_jax.weights import Pretrained

_labellers: weakref.WeakKeyDictionary[Pretrained, dict[str, Labeller]] = weakref.WeakKeyDictionary()


def segment(
    net: Pretrained,
    image: ImageLike,
    *,
    window: str | None = None,
    scales: Sequence[float] | None = None,
    flip: bool = False,
) -> np.ndarray:
    """The index into `net.labels` for each pixel of the upright image, as int32 [H, W].

    Args:
      net: a segmenter, from `load`.
      image: a file, a Pillow image or a uint8 array, of any size.
      window: "slide" moves a window of the training size over it, and "whole" pads it. By default
        as the model was evaluated in training.
      scales: factors on its size, over which the probabilities are averaged.
      flip: average with its mirror image too.
    """
    compiled, key = _labellers.setdefault(net, {}), repr((window, scales, flip))
    if key not in compiled:
        compiled[key] = Labeller(net.model, net._description, window, scales, flip)
    return compiled[key](net.variables, image)


def write_masks(
    net: Pretrained, files: Sequence[str], out: Path, **options: Any
) -> Iterator[dict[str, Any]]:
    """For each file in turn: `file`, `mask`, `overlay`, and its `classes` by falling `share`."""
    known, targets = net._description, _targets(files, out)
    with tolerating(1.0):
        faults = Faults(len(targets), "It is left out")
    for number, (file, (mask_file, overlay_file)) in enumerate(targets.items()):
        try:
            picture = decode(file, 3, known.picture.value_range)
        except UserError as error:
            faults.note(number, error)
            continue
        mask = segment(net, picture, **options)
        _save(drawing.as_picture(mask, known), mask_file)
        _save(drawing.overlay(picture, mask, known), overlay_file)
        shares = np.bincount(mask.ravel()) / mask.size
        classes = [
            dict(index=index, label=known.names[index], share=float(shares[index]))
            for index in np.argsort(-shares, kind="stable").tolist()
            if shares[index]
        ]
        yield dict(file=file, mask=str(mask_file), overlay=str(overlay_file), classes=classes)


def _targets(files: Sequence[str], out: Path) -> dict[str, tuple[Path, Path]]:
    """Folders below the files' common one are kept, so that equal names stay apart."""
    paths = {file: os.path.abspath(file) for file in files}
    common = os.path.commonpath([os.path.dirname(path) for path in paths.values()])
    targets, owners = {}, dict[str, str]()
    for file, path in paths.items():
        name = os.path.splitext(os.path.relpath(path, common))[0]
        if (owner := owners.setdefault(name, file)) != file:
            raise UserError(f"{owner} and {file} would get the same mask. Predict them apart.")
        targets[file] = out / f"{name}_mask.png", out / f"{name}_overlay.png"
        if taken := [each for each in targets[file] if each.exists()]:
            raise UserError(f"{taken[0]} exists. Nothing is overwritten, so choose another --out.")
    return targets


def _save(picture: Image.Image, path: Path) -> None:
    picture.save(data := io.BytesIO(), "PNG")
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_bytes(path, data.getvalue())
