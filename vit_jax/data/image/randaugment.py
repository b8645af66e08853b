"""RandAugment (Cubuk et al., 2020), in the two forms that published recipes were tuned with."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

_GREY = 128
_ENHANCERS = dict(
    color=ImageEnhance.Color,
    contrast=ImageEnhance.Contrast,
    brightness=ImageEnhance.Brightness,
    sharpness=ImageEnhance.Sharpness,
)
_ANY_STRENGTH = dict(
    autocontrast=ImageOps.autocontrast, equalize=ImageOps.equalize, invert=ImageOps.invert
)

# (the magnitude over 10, a random sign) -> an operation's amount. See `apply`.
Amount = Callable[[float, int], float]


@dataclasses.dataclass(frozen=True)
class Policy:
    """
    Attributes:
      chance: that a drawn operation is applied.
      spread: the standard deviation of the magnitude, which is then kept from 0 to `most`.
      smooth: interpolate and fill as the preprocessing says, and not by the nearest pixel and grey.
    """

    amounts: Mapping[str, Amount]
    most: float
    chance: float = 1.0
    spread: float = 0.0
    smooth: bool = False


_SHARED: dict[str, Amount] = {
    **dict.fromkeys(_ANY_STRENGTH, lambda level, sign: 0),
    **dict.fromkeys(("shear_x", "shear_y"), lambda level, sign: 0.3 * level * sign),
    "rotate": lambda level, sign: 30 * level * sign,
    "solarize_add": lambda level, sign: int(110 * level),
}
_SHIFTS = ("translate_x", "translate_y")
POLICIES = {
    # EfficientNet's and big_vision's. Its distances, given in pixels for 224 px, scale here.
    "google": Policy(
        {
            **_SHARED,
            **dict.fromkeys(_ENHANCERS, lambda level, sign: 0.1 + 1.8 * level),
            **dict.fromkeys(_SHIFTS, lambda level, sign: 100 / 224 * level * sign),
            "posterize": lambda level, sign: min(max(int(4 * level), 1), 8),
            "solarize": lambda level, sign: int(256 * level),
            "cutout": lambda level, sign: 80 / 224 * level,
        },
        most=30,
    ),
    # "rand-mN-mstd0.5-inc1", of DeiT, Swin and ConvNeXt: every effect grows with the magnitude.
    "timm": Policy(
        {
            **_SHARED,
            **dict.fromkeys(_ENHANCERS, lambda level, sign: 1 + 0.9 * level * sign),
            **dict.fromkeys(_SHIFTS, lambda level, sign: 0.45 * level * sign),
            "posterize": lambda level, sign: 4 - int(4 * level),
            "solarize": lambda level, sign: 256 - int(256 * level),
        },
        most=10,
        chance=0.5,
        spread=0.5,
        smooth=True,
    ),
}


def draw(
    policy: Policy, count: int, magnitude: float, rng: np.random.Generator
) -> list[tuple[str, float]]:
    """Up to `count` operations, each with its amount."""
    names, drawn = list(policy.amounts), []
    for _ in range(count):
        name, sign = names[rng.integers(len(names))], 1 if rng.random() < 0.5 else -1
        strength = rng.normal(magnitude, policy.spread)
        level = min(max(strength, 0), policy.most) / 10
        if rng.random() < policy.chance:
            drawn.append((name, policy.amounts[name](level, sign)))
    return drawn


def draw_jitter(strength: float, rng: np.random.Generator) -> list[tuple[str, float]]:
    """Brightness, contrast and saturation in a random order, each up to `strength` up or down."""
    names = rng.permutation(["brightness", "contrast", "color"]).tolist() if strength else ()
    return [(name, 1 + strength * rng.uniform(-1, 1)) for name in names]


def apply(
    picture: Image.Image,
    name: str,
    amount: float,
    rng: np.random.Generator,
    resample: Image.Resampling = Image.Resampling.NEAREST,
    fill: tuple[int, ...] | None = None,
) -> Image.Image:
    """One operation on a grey or RGB picture.

    `amount` is in degrees, a slope, a share of the side, a factor, bits to keep or a pixel value.
    """
    bands, (width, height) = len(picture.getbands()), picture.size
    fill = fill or (_GREY,) * bands
    if name in _ANY_STRENGTH:
        return _ANY_STRENGTH[name](picture)  # type: ignore[operator]
    if name in _ENHANCERS:
        return _ENHANCERS[name](picture).enhance(amount)
    if name in _TABLES:
        return picture.point(_TABLES[name](np.arange(256), int(amount)).tolist() * bands)
    if name == "rotate":
        return picture.rotate(amount, resample, fillcolor=fill)
    if name == "cutout":
        x, y = rng.integers(width), rng.integers(height)
        half = round(amount * min(width, height) / 2)
        covered = picture.copy()
        covered.paste(fill, (int(x - half), int(y - half), int(x + half), int(y + half)))
        return covered
    matrix = {
        "shear_x": (1, amount, 0, 0, 1, 0),
        "shear_y": (1, 0, 0, amount, 1, 0),
        "translate_x": (1, 0, amount * width, 0, 1, 0),
        "translate_y": (1, 0, 0, 0, 1, amount * height),
    }[name]
    return picture.transform(picture.size, Image.Transform.AFFINE, matrix, resample, fillcolor=fill)


# (every pixel value, the amount) -> what each becomes.
_TABLES: dict[str, Callable[[Any, int], Any]] = dict(
    posterize=lambda x, bits: x >> 8 - bits << 8 - bits,
    solarize=lambda x, threshold: np.where(x < threshold, x, 255 - x),
    solarize_add=lambda x, more: np.where(x < 128, (x + more).clip(max=255), x),
)
