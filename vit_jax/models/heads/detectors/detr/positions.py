"""Where the cells of a padded image's maps are, as the DETRs tell it to their attention."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array


def real_cells(maps: Array, images: Array, sizes: Array) -> Array:
    """[N, 2]: the rows and the columns of `maps` that start within each image."""
    return -(-sizes * np.int32(maps.shape[1:3]) // np.int32(images.shape[1:3]))


def cell_positions(maps: Array, real: Array, shift: float = 0) -> tuple[Array, Array]:
    """The positions [N, h * w, C] of the cells of `maps`, y first, and which are real [N, h * w].

    Each cell is counted from 1, less `shift`, as a share of the real ones.
    """
    cells: Any = np.indices(maps.shape[1:3], np.float32).reshape(2, -1).T
    shares = (cells + 1 - shift) / (real[:, None] + 1e-6)
    return waves(shares, maps.shape[-1] // 2), (cells < real[:, None]).all(-1)


def waves(shares: Array, width: int) -> Array:
    """[..., K] from 0 to 1 -> [..., K * width]: a sine and a cosine at each frequency."""
    frequencies = np.float32(2 * np.pi * 10_000 ** -(np.arange(0, width, 2) / width))
    angles = shares[..., None] * frequencies
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1).reshape(*shares.shape[:-1], -1)
