"""The base of the detectors whose queries each find one object, and so need no suppression."""

import functools
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.core.fields import Count, Rate
from vit_jax.layers.boxes.geometry import extent, generalised_iou, to_centres
from vit_jax.layers.boxes.matching import one_to_one
from vit_jax.models.common.model import check_heads
from vit_jax.models.heads.detectors.base import Found, Losses, OnePassDetector, Targets, best
from vit_jax.models.heads.detectors.losses import focal, focal_sum, overlap_sum
from vit_jax.weights.adapt import Adaptation

L1, OVERLAP = 5, 2  # The weights, in the loss and in the matching alike.


class Guesses(NamedTuple):
    """Of each of L layers.

    Attributes:
      logits: [N, L, Q, classes].
      boxes: [N, L, Q, 4], from 0 to 1 across the image without its padding.
      more: what else a detector's loss needs.
    """

    logits: Array
    boxes: Array
    more: Any = None


class SetDetector(OnePassDetector):
    """Every layer's guesses are matched with the objects anew, and add to the loss.

    Attributes:
      class_weight: of the classes, in the loss and in the matching.
      l1_form: takes corners to the form in which the L1 loss compares boxes.
    """

    capacities: ClassVar[tuple[str, ...]] = ("detections", "queries")
    class_weight: ClassVar[float] = 2.0
    l1_form: ClassVar[Any] = staticmethod(to_centres)
    cpu_effort = 2.0  # Each object teaches only one query, so it learns slowly.
    usual_rate = 5e-4

    queries: Count = 100
    decoder_depth: Count = 6
    detector_heads: Count = 8
    detector_mlp_dim: Count = 2048
    detector_dropout: Rate = 0.0

    def decode(self, outputs: Guesses, sizes: Array) -> Found:
        boxes = outputs.boxes[:, -1] * extent(sizes)[:, None]
        choose = functools.partial(best, count=self.detections)
        return jax.vmap(choose)(boxes, self.scores(outputs.logits[:, -1]), sizes)

    def criterion(self, outputs: Guesses, sizes: Array, targets: Targets) -> Losses:
        return self.matched_losses(outputs, self.match(outputs, sizes, targets), sizes, targets)

    @nn.nowrap
    def match(self, guesses: Guesses, sizes: Array, targets: Targets, extra: Any = 0) -> Array:
        """[N, L, Q]: the object of each guess, or `NONE`. `extra` [G, Q] adds to the costs."""

        def match(logits: Array, boxes: Array, own: Targets) -> Array:
            apart = jnp.abs(self.l1_form(own.boxes)[:, None] - self.l1_form(boxes)).sum(-1)
            cost = L1 * apart - OVERLAP * generalised_iou(own.boxes[:, None], boxes)
            cost += self.class_weight * self.class_cost(logits).T[own.labels]
            return one_to_one(cost + extra, own.real)

        return _by_layer(match)(guesses.logits, guesses.boxes, _relative(targets, sizes))

    @nn.nowrap
    def matched_losses(
        self, guesses: Guesses, owners: Array, sizes: Array, targets: Targets
    ) -> Losses:
        def losses(logits: Array, pair: tuple[Array, Array], own: Targets) -> Losses:
            (boxes, owners), usual = pair, own.usual["objects"]
            apart = jnp.abs(self.l1_form(boxes) - self.l1_form(own.boxes[owners])).sum(-1)
            return dict(
                class_loss=self.class_weight * self.class_loss(logits, owners, own),
                l1_loss=L1 * apart.sum(where=owners >= 0) / usual,
                overlap_loss=OVERLAP * overlap_sum(boxes, owners, own.boxes) / usual,
            )

        each = _by_layer(losses)(guesses.logits, (guesses.boxes, owners), _relative(targets, sizes))
        return {name: x.sum(1) for name, x in each.items()}

    @nn.nowrap
    def scores(self, logits: Array) -> Array:
        return jax.nn.sigmoid(logits)

    @nn.nowrap
    def class_cost(self, logits: Array) -> Array:
        """[Q, classes]: of giving each query an object of each class."""
        return focal(logits, True) - focal(logits, False)

    @nn.nowrap
    def class_loss(self, logits: Array, owners: Array, own: Targets) -> Array:
        return focal_sum(logits, owners, own.labels) / own.usual["objects"]

    @nn.nowrap
    def block_fields(self) -> dict[str, Any]:
        rates = dict.fromkeys(
            ("dropout", "attention_dropout", "mlp_dropout"), self.detector_dropout
        )
        sizes = dict(mlp_dim=self.detector_mlp_dim, heads=self.detector_heads, dtype=self.dtype)
        return dict(activation="relu", pre_norm=False, norm_eps=1e-5, **sizes, **rates)

    def adapt(self, fit: Adaptation) -> None:
        super().adapt(fit)
        _repeat_rows(fit)

    @nn.nowrap
    def check(self) -> None:
        super().check()
        check_heads(self.detector_heads, self.detector_width)


def for_each_image(table: Array, images: Array) -> Array:
    """[...] -> [N, ...]."""
    return jnp.broadcast_to(table, (images.shape[0], *table.shape))


def _repeat_rows(fit: Adaptation) -> None:
    """For another number of queries. A new row is an old one with a little noise."""
    for name in sorted(
        fit.arrays.keys() & fit.wanted.keys() & {*map(fit.name, ("query_table", "box_table"))}
    ):
        old: Any = fit.arrays[name]
        if (count := fit.wanted[name].shape[0]) != len(old):
            new = old[np.arange(count) % len(old)]
            noise = np.random.default_rng(0).normal(0, 0.1 * old.std(), new[len(old) :].shape)
            new[len(old) :] += noise
            fit.arrays[name] = new
            fit.notes.append(f"Went from {len(old)} rows of {name} to {count}.")


def _by_layer(function: Any) -> Any:
    return jax.vmap(jax.vmap(function, (0, 0, None)))


def _relative(targets: Targets, sizes: Array) -> Targets:
    return targets._replace(boxes=targets.boxes / extent(sizes)[:, None])
