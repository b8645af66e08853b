"""The ids that every vocabulary reserves, and batches of ids."""

from collections.abc import Sequence

import numpy as np

PAD, UNKNOWN, START, END = range(4)

Ids = Sequence[int] | np.ndarray


def pad(ids: Ids, length: int) -> np.ndarray:
    row = np.full(length, PAD, np.int32)
    row[: len(ids)] = ids
    return row


def power_of_two(least: int) -> int:
    """Batches are padded to such sizes, so that few shapes are compiled."""
    return 1 << max(least - 1, 0).bit_length()
