"""Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019), on the devices."""

import jax
import jax.numpy as jnp
from jax import Array


def mix(pixels: Array, key: Array, mixup: float, cutmix: float) -> tuple[Array, Array]:
    """Mixes each of uint8 [N, ..., H, W, C] with its `partners`, by one draw for the whole batch.

    `mixup` and `cutmix` are the alphas of their Beta distributions, or 0; with both, a batch gets
    either. Gives the pixels, and the share of each image that is its own.
    """
    choice_key, share_key, box_key = jax.random.split(key, 3)
    cuts = jax.random.bernoulli(choice_key) if mixup and cutmix else bool(cutmix)
    alpha = jnp.where(cuts, cutmix, mixup)
    share = jax.random.beta(share_key, alpha, alpha)
    own = jnp.where(cuts, ~_box(pixels.shape[-3:-1], 1 - share, box_key), share)
    mixed = own[..., None] * pixels + (1 - own[..., None]) * partners(pixels)
    return jnp.round(mixed).astype(jnp.uint8), own.mean()


def partners(rows: Array) -> Array:
    """The row before: the batch is shuffled already, and only one row leaves each device."""
    return jnp.roll(rows, 1, 0)


def _box(size: tuple[int, ...], area: Array, key: Array) -> Array:
    """True in a box [H, W] around a random pixel, of that share of the image before it is cut."""

    def span(side: int, key: Array) -> Array:
        offsets = jnp.arange(side) - jax.random.randint(key, (), 0, side)
        half = jnp.round(side * jnp.sqrt(area) / 2)
        return (-half <= offsets) & (offsets < half)

    rows, columns = map(span, size, jax.random.split(key))
    return rows[:, None] & columns
