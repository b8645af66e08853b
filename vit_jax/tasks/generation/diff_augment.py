"""DiffAugment (Zhao et al., 2020): differentiable changes to all that a critic sees."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def diff_augment(images: Array, key: Array) -> Array:
    """[N, H, W, C] from -1 to 1: other colours, a shift of up to an eighth, and a blank quarter."""
    return jax.vmap(_augmented)(images, jax.random.split(key, len(images)))


def _augmented(x: Array, key: Array) -> Array:
    (colours, shifting, cutting), sides = jax.random.split(key, 3), np.array(x.shape[:2])
    brightness, saturation, contrast = jax.random.uniform(colours, (3,))
    x += brightness - 0.5
    x = (grey := x.mean(-1, keepdims=True)) + 2 * saturation * (x - grey)
    x = x.mean() + (contrast + 0.5) * (x - x.mean())
    shifts = jax.random.randint(shifting, (2,), -(sides // 8), sides // 8 + 1)
    # Matrix products, since the gradient of a gather is a slow scatter.
    rows, columns = (
        jax.nn.one_hot(np.arange(n) + by, n) for n, by in zip(sides, shifts, strict=True)
    )
    x = jnp.einsum("yh,hwc,xw->yxc", rows, x, columns)
    centre = jax.random.randint(cutting, (2,), 0, sides)
    rows, columns = (
        abs(np.arange(n) + 0.5 - at) < n / 4 for n, at in zip(sides, centre, strict=True)
    )
    return jnp.where(jnp.outer(rows, columns)[..., None], 0, x)
