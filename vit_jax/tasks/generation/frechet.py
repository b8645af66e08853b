"""The Fréchet distance between two sets of features, each taken as a Gaussian."""

import numpy as np

from vit_jax.core.errors import UserError


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Of [N, D] and [M, D]. It is the square, as in FID (Heusel et al., 2017)."""
    if min(len(first), len(second)) < 2:
        raise UserError("The Fréchet distance needs at least two images.")
    first, second = np.asarray(first, np.float64), np.asarray(second, np.float64)
    # With covariances A'A and B'B, the root of their product has the singular values of AB'.
    a, b = (np.linalg.qr((x - x.mean(0)) / np.sqrt(len(x) - 1), "r") for x in (first, second))
    shared = np.linalg.svd(a @ b.T, compute_uv=False).sum()
    shift = np.square(first.mean(0) - second.mean(0)).sum()
    return float(max(shift + np.square(a).sum() + np.square(b).sum() - 2 * shared, 0))
