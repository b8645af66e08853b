"""Cascade Mask R-CNN (Cai and Vasconcelos, 2019): three stages, each stricter than the last.

Its box heads are those of Swin's paper, with GroupNorm in the place of BatchNorm, whose result
would depend on how a batch is divided.
"""

import functools
from typing import Any

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from vit_jax.core.fields import Count, Whole
from vit_jax.layers.boxes import matching
from vit_jax.layers.boxes.geometry import clip, moved
from vit_jax.layers.boxes.grid import Grid, in_a_row
from vit_jax.layers.boxes.sampling import crops, mask_crops
from vit_jax.layers.convolution import Conv
from vit_jax.models.common.registry import register_head
from vit_jax.models.heads.detectors.base import Detector, Found, Losses, Targets, whole
from vit_jax.models.heads.detectors.cascade.proposals import Proposer, proposal_loss, propose
from vit_jax.models.heads.detectors.losses import labels_of, overlap_sum
from vit_jax.models.heads.detectors.parts import FeaturePyramid, Tower, dense, last_layer
from vit_jax.weights.adapt import Adaptation

# The IoU from which a box has an object, the weight of the loss, and the scale of the shifts.
STAGES = (0.5, 1.0, 0.1), (0.6, 0.5, 0.05), (0.7, 0.25, 0.033)
_BOX_CROP, _MASK_CROP = 7, 14
_ON_OBJECTS = 0.25  # The greatest share of a stage's samples.


class BoxHead(nn.Module):
    """Crops [N, R, 7, 7, C] -> logits with the background last, and steps [N, R, classes, 4]."""

    classes: int
    depth: int

    @nn.compact
    def __call__(self, seen: Array) -> tuple[Array, Array]:
        width, leading = seen.shape[-1], seen.shape[:2]
        x = Tower(width, self.depth, name="tower")(seen.reshape(-1, *seen.shape[2:]))
        x = nn.relu(dense(x.reshape(*leading, -1), 4 * width, "hidden"))
        steps = last_layer(4 * self.classes, "classifier_steps", 1e-3)(x)
        return last_layer(self.classes + 1, "classifier")(x), steps.reshape(*leading, -1, 4)


class MaskHead(nn.Module):
    """Crops [N, R, 14, 14, C] -> the logits [N, R, 28, 28] of the class that `labels` names."""

    classes: int
    depth: int

    @nn.compact
    def __call__(self, seen: Array, labels: Array) -> Array:
        width, x = seen.shape[-1], seen.reshape(-1, *seen.shape[2:])
        for n in range(self.depth):
            x = nn.relu(Conv(width, 3, dtype=x.dtype, use_bias=True, name=f"conv_{n}")(x))
        x = nn.relu(dense(x, 4 * width, "enlarge")).reshape(*x.shape[:3], 4, width)
        logits = last_layer(self.classes, "classifier")(x)
        own = jax.nn.one_hot(labels.reshape(-1, 1, 1, 1), self.classes)
        logits = einops.rearrange((logits * own).sum(-1), "r h w (y x) -> r (h y) (w x)", y=2)
        return logits.reshape(*seen.shape[:2], *logits.shape[1:])


class CascadeRcnn(Detector):
    """
    Attributes:
      masks: it also gives the mask of each object.
      proposals: the boxes that go into the first stage. Training takes twice as many.
      samples: the boxes that each stage learns from, in each image.
      tower_depth, mask_depth: the convolutions of each stage's two heads.
    """

    strides = (4, 8, 16, 32, 64)
    capacities = ("detections", "proposals")
    small_options = dict(detector_width=64, proposals=100, samples=64)  # noqa: RUF012
    small_options |= dict(tower_depth=1, mask_depth=2)
    usually_masks = True

    masks: bool = False
    proposals: Count = 1000
    samples: Count = 512
    tower_depth: Whole = 4
    mask_depth: Count = 4

    @property
    def mask_side(self) -> int:
        return 4 * _MASK_CROP * self.masks

    @nn.compact
    def __call__(self, images: Array, sizes: Any = None, train: bool = False) -> Found:
        sizes = whole(images) if sizes is None else sizes
        grid, guesses, crop = self._look(images, train)
        boxes, is_real = jax.vmap(functools.partial(propose, grid, count=self.proposals))(
            guesses, sizes
        )
        each = []
        for stage in range(len(STAGES)):
            logits, by_class = self._stage(stage, crop, boxes)
            boxes = clip(_of_class(by_class, logits[..., :-1].argmax(-1)), sizes[:, None])
            each.append(logits)
        scores = nn.softmax(jnp.mean(jnp.stack(each), 0))[..., :-1] * is_real[..., None]
        found = jax.vmap(functools.partial(self.best_apart, overlap=0.5))(by_class, scores, sizes)
        if self.masks:
            seen = crop(found["boxes"], _MASK_CROP)
            each = [self._mask_head(n)(seen, found["labels"]) for n in range(len(STAGES))]
            found["masks"] = nn.sigmoid(jnp.stack(each)).mean(0)
        return found

    @nn.compact
    def losses(self, images: Array, sizes: Array, targets: Targets, train: bool = False) -> Losses:
        grid, guesses, crop = self._look(images, train)
        keys = jax.vmap(lambda seed: jax.random.split(jax.random.key(seed), 4))(targets.seeds)
        first = jax.vmap(functools.partial(proposal_loss, grid))(
            guesses, sizes, targets, keys[:, -1]
        )
        many = functools.partial(propose, grid, count=2 * self.proposals)
        (boxes, is_real), stages = jax.vmap(many)(guesses, sizes), []
        for stage, (overlap, _, _) in enumerate(STAGES):
            choose = functools.partial(choose_samples, overlap=overlap, count=self.samples)
            boxes, owners, is_real = jax.vmap(choose)(boxes, is_real, targets, keys[:, stage])
            labels = jax.vmap(labels_of, (0, 0, None))(owners, targets.labels, self.num_classes)
            logits, by_class = self._stage(stage, crop, boxes)
            labelled = _of_class(by_class, jnp.minimum(labels, self.num_classes - 1))
            stages.append(jax.vmap(stage_losses)(logits, labelled, owners, targets))
            if self.masks:
                few = np.s_[:, : max(int(_ON_OBJECTS * self.samples), 1)]  # Those come first.
                masks = self._mask_head(stage)(crop(boxes[few], _MASK_CROP), labels[few])
                stages[-1]["mask_loss"] = jax.vmap(mask_loss)(
                    masks, boxes[few], owners[few], targets
                )
            named = jnp.where(owners >= 0, labels, logits[..., :-1].argmax(-1))
            boxes = jax.lax.stop_gradient(clip(_of_class(by_class, named), sizes[:, None]))
        weights = np.float32([weight for _, weight, _ in STAGES])
        summed = jax.tree.map(lambda *x: (jnp.stack(x, -1) * weights).sum(-1), *stages)
        return summed | {"proposal_loss": first}

    def adapt(self, fit: Adaptation) -> None:
        super().adapt(fit)
        fit.allow("mask_*")

    def _look(self, images: Array, train: bool) -> tuple[Grid, Array, Any]:
        """The proposer's grid and guesses, and a function that crops boxes [N, R, 4] to a side."""
        levels, canvas = self.levels(images, self.strides[:4], train), images.shape[1:3]
        maps = FeaturePyramid(self.detector_width, name="pyramid")(levels)
        rows, fine = in_a_row(maps), Grid.over(canvas, self.strides[:4])

        def crop(boxes: Array, side: int) -> Array:
            return jax.vmap(lambda *own: crops(own[0], fine, own[1], side))(rows, boxes)

        guesses = Proposer(name="proposer")([*maps, maps[-1][:, ::2, ::2]])
        return Grid.over(canvas, self.strides), guesses, crop

    def _stage(self, stage: int, crop: Any, boxes: Array) -> tuple[Array, Array]:
        head = BoxHead(self.num_classes, self.tower_depth, name=f"stage_{stage}")
        (logits, steps), scale = head(crop(boxes, _BOX_CROP)), STAGES[stage][2]
        return logits, moved(boxes[:, :, None], steps, (scale, 2 * scale))

    def _mask_head(self, stage: int) -> MaskHead:
        return MaskHead(self.num_classes, self.mask_depth, name=f"mask_{stage}")


def choose_samples(
    boxes: Array, is_real: Array, own: Targets, key: Array, overlap: float, count: int
) -> tuple[Array, Array, Array]:
    """Of `boxes` and the objects' own: a sample, its owners, and which go on to the next stage."""
    every, usable = jnp.concatenate([boxes, own.boxes]), jnp.concatenate([is_real, own.real])
    owners = matching.by_overlap(every, own.boxes, own.real, overlap, overlap)
    owners = jnp.where(usable, owners, matching.IGNORED)
    places, owners = matching.balanced_sample(owners, count, _ON_OBJECTS, key)
    return every[places], owners, (owners != matching.IGNORED) & (places < len(boxes))


def stage_losses(logits: Array, boxes: Array, owners: Array, own: Targets) -> Losses:
    counted, labels = (
        owners != matching.IGNORED,
        labels_of(owners, own.labels, logits.shape[-1] - 1),
    )
    wrong = optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum(where=counted)
    overlap, count = overlap_sum(boxes, owners, own.boxes), jnp.maximum(counted.sum(), 1)
    return dict(class_loss=wrong / count, overlap_loss=10 * overlap / count)


def mask_loss(logits: Array, boxes: Array, owners: Array, own: Targets) -> Array:
    wanted = mask_crops(own.masks[owners], own.boxes[owners], boxes, logits.shape[-2:]) >= 0.5
    each = optax.sigmoid_binary_cross_entropy(logits, wanted).mean((1, 2))
    return each.sum(where=owners >= 0) / jnp.maximum((owners >= 0).sum(), 1)


def _of_class(boxes: Array, labels: Array) -> Array:
    """[N, R, classes, 4] -> [N, R, 4]."""
    return jnp.take_along_axis(boxes, labels[..., None, None], 2)[:, :, 0]


register_head("cascade_rcnn", CascadeRcnn, "resnet50")
