"""What all detectors take and give."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count
from vit_jax.layers.boxes.geometry import clip
from vit_jax.layers.boxes.grid import Grid
from vit_jax.layers.boxes.suppression import suppress
from vit_jax.layers.embeddings import check_images
from vit_jax.layers.resize import resize_maps
from vit_jax.models.common.head import Head
from vit_jax.models.common.model import Options

# By falling score: `boxes` [N, K, 4] in the input's pixels, `scores` and `labels` [N, K], and
# perhaps `masks` [N, K, h, w], the chances within each box, or else within each of `mask_frames`
# [N, K, 4]. A score of 0 marks an empty slot.
Found = dict[str, Array]
Losses = dict[str, Array]  # [N] each, with their weights.

_LEAST_SCORE = 0.01
_CANDIDATES = 20  # For each detection, so many of the best go into suppression.


class Targets(NamedTuple):
    """The objects of a batch, in G slots for each image.

    Attributes:
      boxes: [N, G, 4], in the input's pixels.
      labels: [N, G]; below 0 in an empty slot.
      usual: what `Detector.counts` gives, as its mean over the whole batch in each of [N] rows.
      masks: [N, G, S, S] from 0 to 1, each of which fills its box.
      seeds: [N], for the random choices of a loss, which so do not depend on the other rows.
    """

    boxes: Array
    labels: Array
    usual: Any = None
    masks: Any = None
    seeds: Any = None

    @property
    def real(self) -> Array:
        return self.labels >= 0


class Detector(Head, abc.ABC):
    """Images [N, H, W, C], and the height and width [N, 2] of each before padding -> `Found`.

    Attributes:
      strides: of the maps that it works on.
      capacities: the options that limit how many objects it finds in an image.
      small_options: of a new head that a CPU is to train.
      cpu_side: the shorter side of the images there.
      cpu_effort: a factor on the work that such a head gets there.
      usual_rate: the learning rate of a new head.
      usually_masks: a new head learns masks unasked, if the data has them.
      detections: the K results for each image.
    """

    gives = "boxes"
    dense = True
    class_layers: ClassVar[tuple[str, ...]] = ("*classifier*",)
    strides: ClassVar[tuple[int, ...]] = (8, 16, 32, 64, 128)
    capacities: ClassVar[tuple[str, ...]] = ("detections",)
    small_options: ClassVar[Options] = {}
    cpu_side: ClassVar[int] = 256
    cpu_effort: ClassVar[float] = 1.0
    usual_rate: ClassVar[float] = 1e-3
    usually_masks: ClassVar[bool] = False

    detector_width: Count = 256
    detections: Count = 100

    @property
    def mask_side(self) -> int:
        """That of `Targets.masks`; 0 if it learns none."""
        return 0

    @abc.abstractmethod
    def __call__(self, images: Array, sizes: Any = None, train: bool = False) -> Found: ...

    @abc.abstractmethod
    def losses(self, images: Array, sizes: Array, targets: Targets, train: bool = False) -> Losses:
        """Each term for each image. The batch's loss is the mean of their sums."""

    @nn.nowrap
    def counts(self, canvas: Sequence[int], sizes: Array, targets: Targets) -> dict[str, Array]:
        """[N] each: what the losses are divided by, as far as the labels alone decide that."""
        return {"objects": targets.real.sum(1)}

    @nn.nowrap
    def with_usual(self, canvas: Sequence[int], sizes: Array, targets: Targets) -> Targets:
        """For the whole batch, before it is divided among devices or into parts."""
        counts, rows = self.counts(canvas, sizes, targets), len(sizes)
        means = {k: jnp.full(rows, jnp.maximum(x.sum(), 1) / rows) for k, x in counts.items()}
        return targets._replace(usual=means)

    def backbone_maps(self, images: Array, train: bool) -> list[Array]:
        check_images(images)
        if self.backbone.isotropic:  # Stretched to whole patches, since padding would move them.
            patch = self.backbone.strides[0]
            images = resize_maps(images, tuple(-(-x // patch) * patch for x in images.shape[1:3]))
        return self.backbone.dense_maps(images, train)

    def levels(self, images: Array, strides: Sequence[int], train: bool) -> list[Array]:
        """A map at each stride. Where the backbone has none, its nearest is resized, as a ViT's."""
        return self.fitted(self.backbone_maps(images, train), images, strides)

    def fitted(self, maps: Sequence[Array], images: Array, strides: Sequence[int]) -> list[Array]:
        maps, levels = maps[::-1], []
        for n, shape in enumerate(Grid.over(images.shape[1:3], strides).shapes):
            nearest = np.argmin([abs(np.log(x.shape[1] / shape[0])) for x in maps])
            levels.append(resize_maps(self.normed(maps[int(nearest)], f"map_norm_{n}"), shape))
        return levels

    def normed(self, x: Array, name: str) -> Array:
        eps = self.backbone.map_norm_eps
        return nn.LayerNorm(eps, dtype=self.dtype, name=name)(x) if eps else x

    @nn.nowrap
    def best_apart(self, boxes: Array, scores: Array, size: Array, overlap: float) -> Found:
        """Of one image, from `scores` [P, classes] and `boxes` [P, 4] or [P, classes, 4]."""
        found = best(boxes, scores, size, _CANDIDATES * self.detections)
        scores = jnp.where(found["scores"] >= _LEAST_SCORE, found["scores"], 0)
        kept, scores = suppress(found["boxes"], scores, found["labels"], overlap, self.detections)
        return {name: x[kept] for name, x in found.items()} | {"scores": scores}

    @nn.nowrap
    def check(self) -> None:
        if self.class_layers and not self.num_classes:
            raise UserError("A detector needs classes. For its features, call feature_maps.")


class OnePassDetector(Detector):
    """Its results and its losses both come from `outputs`, which do not depend on the targets."""

    def __call__(self, images: Array, sizes: Any = None, train: bool = False) -> Found:
        sizes = whole(images) if sizes is None else sizes
        return self.decode(self.outputs(images, sizes, train), sizes)

    def losses(self, images: Array, sizes: Array, targets: Targets, train: bool = False) -> Losses:
        return self.criterion(self.outputs(images, sizes, train), sizes, targets)

    @abc.abstractmethod
    def outputs(self, images: Array, sizes: Array, train: bool = False) -> Any:
        """What its last layers give."""

    @abc.abstractmethod
    def decode(self, outputs: Any, sizes: Array) -> Found: ...

    @abc.abstractmethod
    def criterion(self, outputs: Any, sizes: Array, targets: Targets) -> Losses: ...


def best(boxes: Array, scores: Array, size: Array, count: int) -> Found:
    """The best pairs of a box and a class, for the arguments of `Detector.best_apart`."""
    top, places, labels = best_pairs(scores, count)
    chosen = boxes[places] if boxes.ndim == 2 else boxes[places, labels]
    return dict(boxes=clip(chosen, size), scores=top, labels=labels)


def best_pairs(scores: Array, count: int) -> tuple[Array, Array, Array]:
    """The highest of `scores` [P, classes], their places and their classes."""
    top, pairs = jax.lax.top_k(scores.ravel(), min(count, scores.size))
    return top, *jnp.divmod(pairs, scores.shape[1])


def whole(images: Array) -> Array:
    """The sizes of images without padding."""
    return jnp.broadcast_to(np.int32(images.shape[-3:-1]), (images.shape[0], 2))
