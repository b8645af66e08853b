"""Reads and writes `preprocessor_config.json`."""

import dataclasses
from typing import Any

import numpy as np

from vit_jax.data.image.preprocessing import Preprocessing, parse_size
from vit_jax.io.files import read_json
from vit_jax.weights.hub import Repository

_UNCROPPED_FROM = 384  # ConvNeXt's processor resizes the whole image from this size on.


def read(repository: Repository, usual: Preprocessing, notes: list[str]) -> Preprocessing:
    """The processor decides the resolution, as it does in transformers. `usual` fills its gaps."""
    file = repository.find("preprocessor_config.json")
    if file is None:
        pixels = "pixels in [-1, 1]" if usual.mean == (0.5,) else "ImageNet's mean and deviation"
        notes.append(f"It has no preprocessor_config.json, so {pixels} are assumed.")
        return usual
    settings = read_json(file)
    mean, std = settings.get("image_mean", usual.mean), settings.get("image_std", usual.std)
    if not settings.get("do_normalize", True):
        mean, std = 0.0, 1.0
    if settings.get("offset") or settings.get("rescale_offset"):  # It subtracts 1 after it scales.
        mean = (np.array(mean) + 1).tolist()
    if settings.get("include_top"):  # EfficientNet's processor divides by the deviation twice.
        std = (np.array(std) * settings.get("image_std", usual.std)).tolist()
    # Ours always divides by 255, so any other scale moves into the mean and the deviation.
    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    scale = 255 * factor
    given = settings.get("size") if settings.get("do_resize", True) else None
    size, crop_fraction = _sides(given, usual.resolution), 0.0
    longest = given.get("longest_edge") if isinstance(given, dict) else None
    if longest := longest or settings.get("max_size"):  # A detector's, which keeps the shape.
        size = size[0], longest
    if settings.get("do_center_crop"):
        crop = _sides(settings.get("crop_size"), usual.resolution)
        size, crop_fraction = crop, min(min(crop) / min(size), 1)
    elif settings.get("crop_pct") and min(size) < _UNCROPPED_FROM:
        crop_fraction = settings["crop_pct"]
    if crop_fraction:
        notes.append(
            f"Images are cropped centrally to {crop_fraction:.3f}, keeping their aspect ratio."
        )
    return dataclasses.replace(
        usual,
        resolution=size,
        mean=_per_channel(mean, usual.channels, scale),
        std=_per_channel(std, usual.channels, scale),
        interpolation={0: "nearest", 3: "bicubic"}.get(settings.get("resample", 2), "bilinear"),
        crop_fraction=crop_fraction,
        crop_rounding="transformers" if crop_fraction else "none",
    )


def write(view: Preprocessing, processor: str | None) -> dict[str, Any]:
    """The settings of a stock processor that does the same, but rounds a crop to whole pixels."""
    crops = bool(view.crop_fraction)
    sides = dict(zip(("height", "width"), view.resolution, strict=True))
    kind = "VideoMAE" if view.kind == "video" else "Bit" if crops else "ViT"
    settings = dict(
        image_processor_type=f"{processor or kind}ImageProcessor",
        do_convert_rgb=view.channels == 3,
        size=sides,
        resample=int(view.filter),
        do_center_crop=crops,
        image_mean=np.broadcast_to(view.mean, view.channels).tolist(),
        image_std=np.broadcast_to(view.std, view.channels).tolist(),
    )
    if not crops:
        return settings
    shortest = round(min(view.resolution) / view.crop_fraction)
    return settings | dict(size={"shortest_edge": shortest}, crop_size=sides)


def _sides(size: Any, usual: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(size, dict):
        return parse_size(size, "The processor's size") if size else usual
    side = size.get("shortest_edge")
    return size.get("height") or side or usual[0], size.get("width") or side or usual[1]


def _per_channel(values: Any, channels: int, scale: float) -> tuple[float, ...]:
    listed = values if isinstance(values, list | tuple) else [values]
    return tuple(value / scale for value in listed[:channels])
