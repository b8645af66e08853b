"""Masked Transformer (Zhou et al., 2018): it proposes a video's events, and describes each.

Times are counted in the `video_frames` frames that are spread over a video. A span is its start
and its end.
"""

import functools
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from vit_jax.core.fields import Count, Rate
from vit_jax.layers.boxes.geometry import iou
from vit_jax.layers.boxes.matching import NONE, by_overlap
from vit_jax.layers.boxes.suppression import suppress
from vit_jax.layers.encoder import Encoder
from vit_jax.layers.linear import Linear
from vit_jax.layers.tokens import sinusoids
from vit_jax.models.common.registry import register_head
from vit_jax.models.heads.captioners.model import Writing
from vit_jax.models.heads.detectors.detr.positions import waves

_LENGTHS = (1, 2, 3, 4, 5, 7, 9, 11, 15, 21, 29, 41, 57, 71, 111, 161, 211, 251)
_STRIDE_FACTOR = 50
_NEGATIVE, _POSITIVE, _SUPPRESSED = 0.3, 0.7, 0.3


class Proposals(NamedTuple):
    """For each of A anchors: `logits` [N, A], and `steps` [N, A, 2] for centre and length."""

    logits: Array
    steps: Array


class MaskedTransformer(Writing):
    """Frames [N, T, H, W, C] -> `spans` [N, K, 2], `scores` [N, K], and each event's `features`.

    Those are [N, K, T, caption_width], and `search.decode` writes about them.

    Attributes:
      events: K, the most that it finds in a video.
      event_depth: the blocks of its encoder, which reads the video once, and each event again.
      looks_dropout: the share of the training videos of which it sees only the motion.
    """

    gives = "events"
    cpu_side = 64
    small_options: ClassVar[Any] = {
        **Writing.small_options,
        "caption_width": 96,
        "video_frames": 20,
        "looks_dropout": 0.7,
    }

    caption_width: Count = 1024
    caption_depth: Count = 2
    event_depth: Count = 2
    video_frames: Count = 480
    events: Count = 16
    looks_dropout: Rate = 0.0

    def setup(self) -> None:
        super().setup()
        self.encoder = Encoder(self.event_depth, self.block_fields())
        self.encoder_norm = nn.LayerNorm(dtype=self.dtype)
        self.proposer = _Proposer()
        self.masker = [Linear(self.caption_width), Linear(self.video_frames)]

    @nn.nowrap
    def example_inputs(self, shape: Any) -> tuple[Any, ...]:  # type: ignore[override]
        return (jnp.zeros((1, self.video_frames, *shape)),)

    def __call__(self, frames: Array, train: bool = False) -> dict[str, Array]:
        features, proposals = self.propose(frames, train)
        spans = as_spans(self.anchors(), proposals.steps).clip(0, self.video_frames)
        scores = nn.sigmoid(proposals.logits) * (spans[..., 1] > spans[..., 0])
        apart = functools.partial(
            suppress, groups=jnp.zeros(spans.shape[1]), overlap=_SUPPRESSED, count=self.events
        )
        chosen, scores = jax.vmap(apart)(as_boxes(spans), scores)
        masked, _ = self.masked(features, proposals, chosen)
        if self.is_initializing():
            self.write(masked, jnp.ones((*chosen.shape, 1), jnp.int32))
        return dict(
            spans=jax.vmap(lambda x, n: x[n])(spans, chosen), scores=scores, features=masked
        )

    def propose(self, frames: Array, train: bool = False) -> tuple[Array, Proposals]:
        """And the features [N, T, D] of the frames, before the encoder."""
        # The change to the next frame stands in for the paper's optical flow.
        changes = jnp.pad(
            abs(frames[:, 1:] - frames[:, :-1]), [(0, 0), (0, 1), *[(0, 0)] * 3], "edge"
        )
        both = jnp.stack([frames, changes], 2)
        pooled = self.image_norm(self.backbone(both.reshape(-1, *frames.shape[2:]), train))
        looks, motion = jnp.unstack(pooled.reshape(*both.shape[:3], -1), axis=2)
        if train and self.looks_dropout:
            shape = len(frames), 1, 1
            looks *= jax.random.bernoulli(self.make_rng("dropout"), 1 - self.looks_dropout, shape)
        features = self.projection(jnp.concatenate([looks, motion], -1))
        return features, self.proposer(self.context(features, train))

    def context(self, source: Array, train: bool = False) -> Array:
        times = sinusoids(self.video_frames, self.caption_width, interleaved=True)
        return self.encoder_norm(self.encoder(source + times.astype(source.dtype), train=train))

    def masked(self, features: Array, proposals: Proposals, chosen: Array) -> tuple[Array, Array]:
        """The features [N, K, T, D] of the anchors `chosen` [N, K], and the masks' losses [N, K].

        An event's score blends its hard window with a learned one. That is the way by which the
        captions' loss reaches the score and the span.
        """
        logits, steps = jax.vmap(lambda own, n: (own.logits[n], own.steps[n]))(proposals, chosen)
        spans = as_spans(anchors := jnp.asarray(self.anchors())[chosen], steps)
        ends = waves(
            jnp.concatenate([spans, anchors], -1) / self.video_frames * 8,
            self.caption_width // 4 * 2,
        )
        hidden = self.masker[0](jnp.concatenate([ends, self._window(anchors)], -1))
        learned, window = self.masker[1](nn.relu(hidden)), self._window(spans)
        sure = nn.sigmoid(logits)[..., None]
        mask = sure * window + (1 - sure) * nn.sigmoid(learned)
        losses = optax.sigmoid_binary_cross_entropy(learned, window).mean(-1)
        return features[:, None] * mask[..., None].astype(features.dtype), losses

    def write(self, masked: Array, ids: Array, train: bool = False) -> Array:
        """Logits [N, K, L, V] for the token after each of `ids` [N, K, L]."""
        context = self.context(masked.reshape(-1, *masked.shape[2:]), train)
        return self.writer(ids.reshape(-1, ids.shape[2]), context, train).reshape(*ids.shape, -1)

    def learn(self, frames: Array, spans: Array, ids: Array, train: bool = False) -> Any:
        """For `spans` [N, G, 2], of which the first K have `ids`. A spare one has no length.

        Gives the proposals' losses [N], and for those K their masks' losses and their logits.
        """
        (features, proposals), anchors = self.propose(frames, train), self.anchors()
        losses = jax.vmap(functools.partial(proposal_losses, anchors))(proposals, spans)
        overlaps = iou(as_boxes(spans)[:, : ids.shape[1], None], as_boxes(anchors))
        masked, mask_losses = self.masked(features, proposals, overlaps.argmax(-1))
        return losses, mask_losses, self.write(masked, ids, train)

    @nn.nowrap
    def anchors(self) -> np.ndarray:
        """Spans [A, 2]."""
        sizes = _sizes(frames := self.video_frames)
        spans = [
            (x, x + size) for size, stride in sizes for x in range(0, frames - size + 1, stride)
        ]
        return np.array(spans, np.float32)

    @nn.nowrap
    def _window(self, spans: Array) -> Array:
        frames = np.arange(self.video_frames)
        return jnp.float32((frames + 0.5 >= spans[..., :1]) & (frames + 0.5 <= spans[..., 1:]))


class _Proposer(nn.Module):
    """For each length of anchor, a convolution that is as long, on [N, T, D]."""

    @nn.compact
    def __call__(self, x: Array) -> Proposals:
        each, width = [], x.shape[-1]
        for size, stride in _sizes(x.shape[1]):
            how: Any = dict(
                strides=stride, padding="VALID", feature_group_count=width, dtype=x.dtype
            )
            y = nn.Conv(width, size, name=f"span_{size}", **how)(x)
            y = nn.relu(nn.LayerNorm(dtype=x.dtype, name=f"norm_{size}")(y))
            small = nn.initializers.normal(0.01)
            each.append(Linear(3, kernel_init=small, dtype=jnp.float32, name=f"out_{size}")(y))
        found = jnp.concatenate(each, 1)
        return Proposals(found[..., 0], jnp.tanh(found[..., 1:]))


def proposal_losses(anchors: Any, proposals: Proposals, spans: Array) -> dict[str, Array]:
    """Of one video. Anchors with and without an event count alike, as if as many were drawn."""
    real = spans[:, 1] > spans[:, 0]
    owners = by_overlap(as_boxes(anchors), as_boxes(spans), real, _NEGATIVE, _POSITIVE, rescue=True)
    own, lengths = spans[owners], anchors[:, 1] - anchors[:, 0]
    stretch = jnp.maximum(own[:, 1] - own[:, 0], 1e-3) / lengths
    steps = jnp.stack([(own - anchors).mean(1) / lengths, jnp.log(stretch)], -1)

    def mean(values: Array, where: Array) -> Array:
        return values.sum(where=where) / jnp.maximum(where.sum(), 1)

    entropy = optax.sigmoid_binary_cross_entropy(proposals.logits, owners >= 0)
    return dict(
        event_loss=(mean(entropy, owners >= 0) + mean(entropy, owners == NONE)) / 2,
        offset_loss=10 * mean(optax.huber_loss(proposals.steps - steps).mean(-1), owners >= 0),
    )


def as_spans(anchors: Any, steps: Array) -> Array:
    lengths = anchors[..., 1:] - anchors[..., :1]
    centres = anchors.mean(-1, keepdims=True) + steps[..., :1] * lengths
    return centres + lengths * jnp.exp(steps[..., 1:]) * np.array([-0.5, 0.5], np.float32)


def as_boxes(spans: Any) -> Array:
    """Of height 1, so that they share the detectors' overlaps and suppression."""
    ones = jnp.ones(spans.shape[:-1])
    return jnp.stack([spans[..., 0], 0 * ones, spans[..., 1], ones], -1)


def _sizes(frames: int) -> list[tuple[int, int]]:
    """The anchors' lengths and strides. The last is the whole video."""
    lengths = [*(size for size in _LENGTHS if size < frames), frames]
    return [(size, -(-size // _STRIDE_FACTOR)) for size in lengths]


register_head("masked_transformer", MaskedTransformer, "resnet50")
