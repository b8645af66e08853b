"""Layer-wise rate decay (Clark et al., 2020): the nearer the input, the lower the rate."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.layers.roles import Roles
from vit_jax.training.stacking import STACK

_BEFORE_THE_BLOCKS = re.compile(r"embedding|stem/|(\w+_)?positions/|\w+_token$")

Place = tuple[bool, int, int]  # In a later stack or not, the stage, and the block in it.


def rate_scales(params: Mapping[str, Any], decay: float, roles: Roles) -> dict[str, np.ndarray]:
    """For flat parameters: 1 after a backbone's last block, and `decay` times less for each back.

    The embeddings count as one more block. A stack of blocks gets a factor for each.
    """
    blocks = _blocks(params, roles)
    if not any(blocks.values()):
        raise UserError(
            "layer_decay needs a model whose blocks are named block_0, block_1 and so on."
        )
    scales = {}
    for name, leaf in params.items():
        backbone, inner = roles.locate(name)
        own = blocks.get(backbone, [])
        heights = [len(own) - own.index(x) for x in _places(inner, leaf.shape, roles) if own]
        outside = len(own) + 1 if own and _BEFORE_THE_BLOCKS.match(inner) else 0
        shape = (-1, *[1] * (leaf.ndim - 1)) if STACK in name else ()
        scales[name] = np.reshape(decay ** np.array(heights or [outside], np.float32), shape)
    return scales


def count_blocks(params: Mapping[str, Any], roles: Roles) -> int:
    """Of the deepest backbone."""
    return max(map(len, _blocks(params, roles).values()), default=0)


def _blocks(params: Mapping[str, Any], roles: Roles) -> dict[str | None, list[Place]]:
    """Those of each backbone, in order."""
    found: dict[str | None, set[Place]] = {}
    for name, leaf in params.items():
        backbone, inner = roles.locate(name)
        if backbone is not None:
            found.setdefault(backbone, set()).update(_places(inner, leaf.shape, roles))
    return {backbone: sorted(places) for backbone, places in found.items()}


def _places(name: str, shape: tuple[int, ...], roles: Roles) -> list[Place]:
    if _BEFORE_THE_BLOCKS.match(name):
        return []
    is_later = name.startswith(roles.later)
    if STACK in name:
        return [(is_later, 0, index) for index in range(shape[0])]
    if block := re.search(r"(?:^|/)(?:stage_(\d+)_)?block_(\d+)/", name):
        return [(is_later, int(block[1] or 0), int(block[2]))]
    merge = re.match(r"merge_(\d+)", name)  # It opens its stage.
    return [(is_later, int(merge[1]), 0)] if merge else []
