"""Layer-wise rate decay (Clark et al., 2020): the nearer the input, the lower the rate."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.training.stacking import STACK

_BEFORE_THE_BLOCKS = re.compile(r"embedding|stem/|(\w+_)?positions/|\w+_token$")

Place = tuple[bool, int, int]  # In a second stack or not, the stage, and the block in it.


def rate_scales(params: Mapping[str, Any], decay: float) -> dict[str, np.ndarray]:
    """For flat parameters: 1 after the last block, and `decay` times less for each block back.

    The embeddings count as one more block. A stack of blocks gets a factor for each.
    """
    places = {name: _places(name, leaf.shape) for name, leaf in params.items()}
    blocks = sorted({place for each in places.values() for place in each})
    if not blocks:
        raise UserError(
            "layer_decay needs a model whose blocks are named block_0, block_1 and so on."
        )
    heights = {place: len(blocks) - index for index, place in enumerate(blocks)}

    def scale(name: str) -> np.ndarray:
        outside = len(blocks) + 1 if _BEFORE_THE_BLOCKS.match(name) else 0
        exponents = np.array([heights[place] for place in places[name]] or [outside], np.float32)
        shape = (-1, *[1] * (params[name].ndim - 1)) if STACK in name else ()
        return np.reshape(decay**exponents, shape)

    return {name: scale(name) for name in params}


def count_blocks(params: Mapping[str, Any]) -> int:
    return len({place for name, leaf in params.items() for place in _places(name, leaf.shape)})


def _places(name: str, shape: tuple[int, ...]) -> list[Place]:
    if _BEFORE_THE_BLOCKS.match(name):
        return []
    in_decoder = name.startswith(("decoder", "temporal/"))
    if STACK in name:
        return [(in_decoder, 0, index) for index in range(shape[0])]
    if block := re.search(r"(?:^|/)(?:stage_(\d+)_)?block_(\d+)/", name):
        return [(in_decoder, int(block[1] or 0), int(block[2]))]
    merge = re.match(r"merge_(\d+)", name)  # It opens its stage.
    return [(in_decoder, int(merge[1]), 0)] if merge else []
