"""VisTR (Wang et al., 2021): DETR on a whole clip, where a row of queries follows one object."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.core.fields import Count
from vit_jax.layers.boxes.geometry import clip, extent, iou, to_centres
from vit_jax.layers.boxes.matching import NONE, one_to_one
from vit_jax.models.common.registry import register_head
from vit_jax.models.heads.detectors.base import Found, Losses, Targets
from vit_jax.models.heads.detectors.detr import masks as mask_head
from vit_jax.models.heads.detectors.detr.body import DetrBody
from vit_jax.models.heads.detectors.detr.positions import cell_positions, real_cells, waves
from vit_jax.models.heads.detectors.parts import convolved, group_norm
from vit_jax.models.heads.detectors.sets import L1, OVERLAP, Guesses, for_each_image

_MASK_FEATURES, _MASK_WIDTH, _MASK_DEPTH = 24, 12, 3


class VisTr(DetrBody):
    """Clips [N, T, H, W, C] -> for each frame and track, `chances`, `boxes` and `masks`.

    Those are [N, T, Q, classes + 1], [N, T, Q, 4] and [N, T, Q, H / 4, W / 4]. Its targets have an
    axis for the frames too, and a track's label is below 0 in the frames that lack it.

    Attributes:
      clip_frames: T.
      queries: Q, the tracks.
      own_frame: a query reads only its own frame, which the paper's model has to learn.
    """

    gives = "tracks"
    capacities = ("queries",)
    cpu_side = 128
    small_options = DetrBody.small_options | dict(decoder_depth=2, clip_frames=4, own_frame=True)
    small_options |= dict(placed_values=True)

    detector_width: Count = 384
    queries: Count = 10
    clip_frames: Count = 36
    own_frame: bool = False

    def setup(self) -> None:
        self.mask_head = mask_head.MaskHead(self.detector_heads, _MASK_FEATURES)
        self.mask_sequence = _MaskSequence()

    @property
    def mask_side(self) -> int:
        return mask_head.TARGET_SIDE

    @nn.nowrap
    def example_inputs(self, shape: Any) -> tuple[Any, ...]:  # type: ignore[override]
        return (jnp.zeros((1, self.clip_frames, *shape)),)

    @nn.compact
    def outputs(self, clips: Array, sizes: Array, train: bool = False) -> Guesses:
        """With the frames as N * T images."""
        count, frames, width = clips.shape[0], self.clip_frames, self.detector_width
        images = clips.reshape(-1, *clips.shape[2:])
        x = self.project((maps := self.backbone_maps(images, train))[-1])
        third = width // 6 * 2
        places, is_real = cell_positions(
            x[..., : 2 * third], real_cells(x, images, sizes.repeat(frames, 0))
        )
        times = waves(jnp.arange(1, frames + 1)[:, None] / frames, width - 2 * third)
        moments = jnp.tile(times[:, None], (count, places.shape[1], 1))
        positions = jnp.concatenate([moments, places], -1).reshape(count, -1, width)
        seen = self.encode_tokens(
            x.reshape(positions.shape), positions, is_real.reshape(count, -1), train
        )

        def alike_in_time(key: Array, shape: tuple[int, ...]) -> Array:
            tracks = jax.random.normal(key, (shape[0], 1, width))
            return tracks + jnp.pad(times, [(0, 0), (0, 2 * third)])

        table = self.param("query_table", alike_in_time, (self.queries, frames, width))
        queries, visible = for_each_image(table.swapaxes(0, 1).reshape(-1, width), clips), seen
        if self.own_frame:
            own = np.eye(frames, dtype=bool).repeat(self.queries, 0).repeat(places.shape[1], 1)
            visible = seen._replace(context_mask=jnp.asarray(seen.context_mask) & own)
        tokens = self.answer(queries, visible, train)
        tokens = tokens.reshape(count, -1, frames, self.queries, width).swapaxes(1, 2)
        tokens = tokens.reshape(-1, *tokens.shape[2:])
        finer = self.fitted(maps, images, mask_head.STRIDES)
        return self.guess(tokens)._replace(more=mask_head.Scene.of(tokens[:, -1], x, seen, finer))

    def decode(self, outputs: Guesses, sizes: Array) -> Found:
        logits, boxes = (self._by_clip(x[:, -1]) for x in outputs[:2])
        every = for_each_image(jnp.arange(self.queries), outputs.logits)
        boxes = clip(boxes * extent(sizes)[:, None, None], sizes[:, None, None])
        masks = nn.sigmoid(self._masks(outputs.more, every))
        return dict(chances=nn.softmax(logits), boxes=boxes, masks=masks)

    def criterion(self, outputs: Guesses, sizes: Array, targets: Targets) -> Losses:
        """DETR's for each frame, under one match for each whole track."""
        tracks, flat, losses = self.box_losses(outputs, sizes, targets)
        logits = self._masks(outputs.more, mask_head.finders(tracks[:, -1], flat.labels.shape[1]))
        logits = logits.reshape(-1, *logits.shape[2:])
        losses |= mask_head.mask_losses(logits, flat, outputs.more.canvas)
        return {name: self._by_clip(x).mean(1) for name, x in losses.items()}

    @nn.nowrap
    def box_losses(
        self, outputs: Guesses, sizes: Array, targets: Targets
    ) -> tuple[Array, Targets, Losses]:
        """For each of the N * T frames: each query's track, the targets, and the losses."""
        frames, bare = self.clip_frames, targets._replace(usual=None, seeds=None)
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), bare)
        flat = flat._replace(usual={k: x.repeat(frames) / frames for k, x in targets.usual.items()})
        tracks = self.match_tracks(outputs, sizes, targets).repeat(frames, 0)
        owners = jnp.where(jax.vmap(jnp.take)(flat.real, tracks) & (tracks >= 0), tracks, NONE)
        return tracks, flat, self.matched_losses(outputs, owners, sizes.repeat(frames, 0), flat)

    @nn.nowrap
    def match_tracks(self, outputs: Guesses, sizes: Array, targets: Targets) -> Array:
        """[N, L, Q]: the track of each row of queries, by its mean cost in that track's frames."""

        def cost(logits: Array, boxes: Array, labels: Array, wanted: Array) -> Array:
            apart = jnp.abs(to_centres(wanted)[:, None] - to_centres(boxes)).mean(-1)
            return (
                self.class_cost(logits).T[labels]
                + L1 * apart
                - OVERLAP * iou(wanted[:, None], boxes)
            )

        def match(logits: Array, boxes: Array, labels: Array, wanted: Array) -> Array:
            real, each = labels >= 0, jax.vmap(cost)(logits, boxes, labels, wanted)
            total = each.sum(0, where=real[..., None])
            return one_to_one(total / jnp.maximum(real.sum(0), 1)[:, None], real.any(0))

        wanted = targets.boxes / extent(sizes)[:, None, None]
        by_layer = jax.vmap(jax.vmap(match, (1, 1, None, None)))
        logits, boxes = self._by_clip(outputs.logits), self._by_clip(outputs.boxes)
        return by_layer(logits, boxes, targets.labels, wanted)

    def _masks(self, scene: mask_head.Scene, chosen: Array) -> Array:
        """Logits [N, T, K, h, w], for the queries `chosen` [N * T, K]."""
        return jnp.float32(self.mask_sequence(self._by_clip(self.mask_head(scene, chosen))))

    @nn.nowrap
    def _by_clip(self, x: Array) -> Array:
        return x.reshape(-1, self.clip_frames, *x.shape[1:])


class _MaskSequence(nn.Module):
    """3D convolutions along each track: [N, T, K, h, w, C] -> [N, T, K, h, w]."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        lead = x.shape[:3]
        for n in range(_MASK_DEPTH):
            # As 2D ones over three frames side by side, which is the same and faster.
            padded = jnp.pad(x, [(0, 0), (1, 1), *[(0, 0)] * 4])
            near = jnp.concatenate([padded[:, t : t + lead[1]] for t in range(3)], -1)
            x = convolved(near.reshape(-1, *near.shape[3:]), _MASK_WIDTH, 3, f"conv_{n}")
            x = nn.relu(group_norm(x, f"norm_{n}", 4)).reshape(*lead, *x.shape[1:])
        return convolved(x.reshape(-1, *x.shape[3:]), 1, 1, "out").reshape(x.shape[:-1])


register_head("vistr", VisTr, "resnet50")
