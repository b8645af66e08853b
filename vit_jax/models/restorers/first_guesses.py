"""Fillings of a video's holes that need no weights. Pixels are 0 where `known` is."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.layers.convolution import halve
from vit_jax.layers.resize import resize_maps

_RELAXATIONS, _RING = 8, 3
_LEAST_OVERLAP = 0.4  # Of the ring about a hole, for a shift to count.
_PRICE = 0.02  # Of a shift by a whole side, as a squared error. It decides on plain surfaces.


def first_guesses(frames: Array, known: Array, *, borrow: bool) -> list[Array]:
    """For [N, T, H, W, C]: the smooth filling; how a borrowed one differs, and its weight."""

    def smoothly(values: Array) -> Array:
        flat = (x.reshape(-1, *x.shape[2:]) for x in (values, known))
        return fill_smoothly(*flat).reshape(values.shape)

    smooth = smoothly(frames)
    if not borrow:
        return [smooth]
    borrowed, weight = jax.vmap(_borrowed)(frames, known)
    change = (borrowed - weight * smooth) / (weight + 1e-3)
    return [smooth, change * (1 - known), jnp.log1p(weight) / 10 * (1 - known)]


def fill_smoothly(images: Array, known: Array) -> Array:
    """[N, H, W, C], where an unknown pixel is near the mean of its neighbours."""
    if max(images.shape[1:3]) == 1:
        return images / jnp.maximum(known, 1e-6)
    sums, share = halve(images), halve(known)
    coarse = fill_smoothly(
        sums * (trust := jnp.minimum(1.5 * share, 1)) / jnp.maximum(share, 1e-6), trust
    )
    x = images + (1 - known) * resize_maps(coarse, images.shape[1:3])
    return jax.lax.fori_loop(0, _RELAXATIONS, lambda _, x: images + (1 - known) * _around(x), x)


def _around(x: Array) -> Array:
    x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "edge")
    return (x[:, :-2, 1:-1] + x[:, 2:, 1:-1] + x[:, 1:-1, :-2] + x[:, 1:-1, 2:]) / 4


def _borrowed(frames: Array, known: Array) -> tuple[Array, Array]:
    """Of one clip: the weighted sum of all frames, moved to fit the hole; and the weights."""
    size = frames.shape[1:3]
    wide = tuple(side + side // 4 for side in size)  # So that no shift wraps around.
    ring = jax.lax.fori_loop(0, _RING, lambda _, x: jnp.float32(_around(x) > 0), 1 - known) * known
    shifts = [np.fft.fftfreq(side, 1 / side).round().astype(int) for side in wide]
    far = np.maximum.outer(*(abs(x) / side for x, side in zip(shifts, size, strict=True)))

    def spectra(*parts: Array) -> Array:
        return jnp.fft.rfft2(jnp.moveaxis(jnp.concatenate(parts, -1), -1, 1), wide)

    squares = jnp.square(frames).sum(-1, keepdims=True)
    others = spectra(squares, -2 * frames, known)
    padded = jnp.pad(
        jnp.concatenate([frames, known], -1), [(0, 0), *((x // 4, x // 4) for x in size), (0, 0)]
    )

    def for_one(own: Array) -> Array:
        products = jnp.stack([(own * others).sum(1), own[0] * others[:, -1]])
        errors, overlap = jnp.fft.irfft2(products, wide)
        is_fair = (overlap > _LEAST_OVERLAP * own[0, 0, 0].real + 0.5) & (far < 0.25)
        errors = jnp.where(is_fair, errors.clip(0) / overlap.clip(1) + _PRICE * far, 1e3).reshape(
            len(frames), -1
        )
        best = jnp.unravel_index(errors.argmin(1), wide)
        corners = (
            side // 4 + jnp.asarray(x)[n] for side, x, n in zip(size, shifts, best, strict=True)
        )
        moved = jax.vmap(lambda x, *at: jax.lax.dynamic_slice(x, (*at, 0), (*size, x.shape[-1])))(
            padded, *corners
        )
        return jnp.tensordot((errors.min(1) + 1e-3) ** -2 / 100, moved, 1)

    sums = jax.lax.map(for_one, spectra(ring, ring * frames, ring * squares).conj())
    return sums[..., :-1], sums[..., -1:]
