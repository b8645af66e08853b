"""Arrays that are stored as 8-bit integers. Those of `NAME` have their scales in `scales/NAME`."""

from collections.abc import Mapping
from typing import Any

SCALES = "scales/"


def multiplied(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays that they stand for, in NumPy or in jax. The others stay as they are."""
    return {
        name: array * stored[SCALES + name] if SCALES + name in stored else array
        for name, array in stored.items()
        if not name.startswith(SCALES)
    }
