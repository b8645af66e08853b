"""Decides which of P predictions learns from which of G objects. Nothing here has a gradient.

`real` [G] is False for the slots that only fill up an image's objects.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from vit_jax.layers.boxes.geometry import centre, iou

NONE = -1  # A prediction that is to learn the background.
IGNORED = -2  # One that is to learn nothing.

_NEAREST = 9


def one_to_one(cost: Array, real: Array) -> Array:
    """[P]: the object of each prediction or `NONE`, at the least total of `cost` [G, P]."""
    objects, predictions = cost.shape
    cost = jnp.nan_to_num(jax.lax.stop_gradient(cost), posinf=0, neginf=0)  # Or it may never end.
    # Each empty slot gets a spare column of its own. Left to tie, each would search all columns.
    spare = jnp.where(real[:, None], cost.max() + 1, 1 - np.eye(objects, dtype=np.float32))
    whole = jnp.concatenate([jnp.where(real[:, None], cost, 1), spare], 1)
    rows, columns = optax.assignment.hungarian_algorithm(whole)
    return jnp.full(predictions, NONE).at[columns].set(rows, mode="drop")


def by_overlap(
    boxes: Array, objects: Array, real: Array, low: float, high: float, *, rescue: bool = False
) -> Array:
    """[P]: its best object from an IoU of `high`, `NONE` below `low`, and `IGNORED` between.

    With `rescue`, each object's best boxes count from `low` on.
    """
    overlaps = jnp.where(real[:, None], iou(objects[:, None], boxes), 0)
    best = overlaps.max(0)
    owners = jnp.where(best >= high, overlaps.argmax(0), jnp.where(best < low, NONE, IGNORED))
    if not rescue:
        return owners
    is_top = (overlaps >= overlaps.max(1, keepdims=True) - 1e-6) & (overlaps >= low)
    return jnp.where(is_top.any(0), jnp.where(is_top, overlaps, 0).argmax(0), owners)


def adaptively(
    boxes: Array, usable: Array, counts: Sequence[int], objects: Array, real: Array
) -> Array:
    """[P], as ATSS does (Zhang et al., 2020). `counts` says how many of `boxes` each level has.

    An object's candidates are the nine nearest of each level. It takes those whose IoU is a
    standard deviation above their mean, and whose centre it holds. The best IoU settles a conflict.
    """
    points, cuts = jnp.asarray(centre(boxes)), np.cumsum(counts)[:-1]
    far = jnp.where(usable, jnp.square(centre(objects)[:, None] - points).sum(-1), jnp.inf)
    levels = zip(jnp.split(-far, cuts, 1), [0, *cuts], strict=True)
    nearest = [jax.lax.top_k(x, min(_NEAREST, x.shape[1]))[1] + start for x, start in levels]
    chosen = jnp.concatenate(nearest, 1)  # [G, candidates]
    overlaps, counted = iou(objects[:, None], jnp.asarray(boxes)[chosen]), usable[chosen]
    over = dict(axis=1, keepdims=True, where=counted)
    bar = jnp.mean(overlaps, **over) + jnp.std(overlaps, ddof=1, **over)  # type: ignore[arg-type]
    margins = points[chosen] - objects[:, None, :2], objects[:, None, 2:] - points[chosen]
    is_held = jnp.minimum(*margins).min(-1) > 0.01
    takes = real[:, None] & counted & is_held & (overlaps >= bar - 1e-6)
    claims = jnp.full(far.shape, -1.0)
    claims = claims.at[np.arange(len(far))[:, None], chosen].set(jnp.where(takes, overlaps, -1))
    owners = jnp.where(claims.max(0) >= 0, claims.argmax(0), NONE)
    return jnp.where(usable, owners, IGNORED)


def balanced_sample(owners: Array, count: int, share: float, key: Array) -> tuple[Array, Array]:
    """`count` random places, and their owners. At most `share` have an object, and come first.

    If there are too few to choose from, the last are `IGNORED`.
    """
    count, luck = min(count, len(owners)), jax.random.uniform(key, owners.shape)
    tops, _ = jax.lax.top_k(jnp.where(owners >= 0, luck, -1), max(int(count * share), 1))
    owners = jnp.where((owners >= 0) & (luck < tops[-1]), IGNORED, owners)
    rank = jnp.where(owners >= 0, 2, jnp.where(owners == NONE, 0, -2))
    places = jax.lax.top_k(rank + luck, count)[1]
    return places, owners[places]
