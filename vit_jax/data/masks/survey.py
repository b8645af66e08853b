"""Reads every mask once, to learn which values there are. The outcome is cached."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.core.machine import usable_cores
from vit_jax.data import cache
from vit_jax.data.masks.pairing import Pairs
from vit_jax.data.masks.reading import GREY, read_mask
from vit_jax.data.sources.class_lists import Colour
from vit_jax.io import cloud
from vit_jax.runtime import hosts

GREYS = [(level,) * 3 for level in range(256)]

_CACHED_FROM = 1000  # Masks.
_NO_PALETTE = -1


@dataclasses.dataclass(frozen=True)
class Survey:
    """
    Attributes:
      first: for each value and its colour in a palette, the first mask that has it.
      most_values: that any one mask has.
      has_one_and_white: some mask has both 1 and 255.
    """

    first: Mapping[tuple[int, int], str]
    most_values: int
    has_one_and_white: bool

    def __or__(self, other: "Survey") -> "Survey":
        most, both = max(self.most_values, other.most_values), self.has_one_and_white
        return Survey({**other.first, **self.first}, most, both or other.has_one_and_white)

    @property
    def values(self) -> dict[int, str]:
        return {value: mask for (value, _), mask in self.first.items()}

    @property
    def is_painted(self) -> bool:
        return any(shade != _NO_PALETTE and shade % GREY for _, shade in self.first)

    def needs_grey_levels(self) -> bool:
        """Whether palettes of greys say more than their indices. It refuses palettes that clash."""
        painted = [key for key in self.first if key[1] != _NO_PALETTE]
        as_greys = [(x, x * GREY if shade == _NO_PALETTE else shade) for x, shade in self.first]
        keys = painted if self.is_painted else as_greys
        agree = len({*keys}) == len({x for x, _ in keys}) == len({shade for _, shade in keys})
        if self.is_painted and not agree:
            raise UserError(
                f"The palettes of the masks, such as {self.first[painted[0]]}, order their colours "
                "differently. Give each line of classes.txt its colour, as in `road 128 64 128`."
            )
        is_black_and_white = {shade for _, shade in keys} <= {0, 255 * GREY}
        return bool(painted) and not self.is_painted and (is_black_and_white or not agree)


def survey(pairs: Pairs, colours: Sequence[Colour] | None) -> Survey:
    masks = list(pairs.values())

    def keys_of(image: str) -> list[tuple[int, int]]:
        _, present, shades = read_mask(pairs[image], colours, image)
        shades = np.full(len(present), _NO_PALETTE) if shades is None else shades
        return list(zip(present.tolist(), shades.tolist(), strict=True))

    def build() -> Iterator[cache.Columns]:
        first, most, both = dict[tuple[int, int], int](), 0, False
        threads = ThreadPoolExecutor(usable_cores())
        try:
            each = hosts.progress(threads.map(keys_of, pairs), "Checking masks", len(pairs))
            for index, keys in enumerate(each):
                first, most = dict.fromkeys(keys, index) | first, max(most, len(keys))
                both |= {1, 255} <= {value for value, _ in keys}
        finally:
            threads.shutdown(cancel_futures=True)
        rows = np.array([(*key, index) for key, index in first.items()], int)
        yield {"first": rows.ravel(), "about": np.array([most, both], int)}

    files = [*pairs, *masks]
    state = files if any(map(cloud.is_remote, files[:1])) else cache.stamps([*map(Path, files)])
    columns = cache.cached(["survey", state, colours], build, always=len(masks) >= _CACHED_FROM)
    first = {(x, shade): masks[n] for x, shade, n in columns["first"].reshape(-1, 3).tolist()}
    return Survey(first, int(columns["about"][0]), bool(columns["about"][1]))
