"""Images of over 8 bits, which mostly fill only a part of their range."""

import contextlib
import io
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.core.errors import UserError

Range = tuple[float, float]  # The values that become black and white.

WHOLE: Range = (0, 2**16 - 1)  # For floats it stands for 0 to 1.
_NARROW = 16  # A picture that fills less than this part of a range has under 16 levels in 8 bits.
_CURE = (
    "Say which values are black and white, as in --value-range=0,4095 (in training: "
    "preprocess.value_range)"
)


def deep_values(stored: Image.Image) -> np.ndarray | None:
    """[H, W] or [H, W, 3], if the picture has over 8 bits. Call it before the pixels are loaded."""
    if stored.mode.startswith(("I", "F")):
        return np.asarray(stored)
    tiles = getattr(stored, "tile", None)
    if not (tiles and stored.format in ("PNG", "TIFF") and "RGB;16" in str(tiles[0][3])):
        return None
    import av  # Pillow would keep only the high byte.

    file: Any = getattr(stored, "fp", None)
    file.seek(0)
    content = io.BytesIO(file.read())
    with av.open(content, "r", f"{stored.format.lower()}_pipe") as container:
        return next(container.decode(video=0)).to_ndarray(format="rgb48le")


def in_eight_bits(values: np.ndarray, value_range: Range | None) -> np.ndarray:
    """Without a range it is the type's own, and a picture that would go flat is refused."""
    low, high = float(values.min()), float(values.max())
    shown = f"its values go from {low:g} to {high:g}"
    if value_range not in (None, WHOLE):
        black, white = value_range or WHOLE
        if not np.isfinite([low, high]).all() or (low < high and (high <= black or low >= white)):
            raise ValueError(f"{shown}, outside of the model's {black:g} to {white:g}. {_CURE}")
        scaled = (values.astype(np.float32) - black) * (255 / (white - black))
        return scaled.round().clip(0, 255).astype(np.uint8)
    white = 1 if values.dtype.kind == "f" else WHOLE[1]
    if not 0 <= low <= high <= white:
        raise ValueError(f"{shown}, and not from 0 to {white}. {_CURE}")
    is_narrow = 0 < high - low <= white / _NARROW
    if value_range is None and is_narrow and len(np.unique(values)) > _NARROW:
        raise ValueError(f"{shown}, so within 0 to {white} it would be nearly flat. {_CURE}")
    return np.asarray((values * 255).round() if white == 1 else values >> 8, np.uint8)


def fitted_range(pictures: Iterable[np.ndarray]) -> Range | None:
    """From their lowest value to their highest, unless stray pixels would flatten the rest."""
    ends = []
    for values in pictures:
        with contextlib.suppress(IndexError, ValueError):
            finite = values[np.isfinite(values)]
            ends.append(np.quantile(finite, [0, 0.005, 0.995, 1], method="nearest"))
    if not ends:
        return None
    (lowest, low), (high, highest) = np.min(ends, 0)[:2].tolist(), np.max(ends, 0)[2:].tolist()
    if 0 < _NARROW * (high - low) < highest - lowest:
        return float(low), float(high)
    return (float(lowest), float(highest)) if lowest < highest else None


def checked_range(value: Any) -> Range | None:
    if value is None:
        return None
    try:
        black, white = map(float, value.split(",") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        black = white = np.nan
    if not -np.inf < black < white < np.inf:
        raise UserError(f"value_range must be two rising numbers, such as 0,4095, not {value!r}.")
    return black, white
