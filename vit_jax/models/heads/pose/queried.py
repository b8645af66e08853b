"""Hand-Transformer and HOT-Net (Huang et al., 2020). The mean pose asks for all joints at once.

Neither has public code, so their sizes and their losses' weights are ours.
"""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import optax
from jax import Array

from vit_jax.core.fields import Count, Rate, Whole
from vit_jax.layers.block import Visibility
from vit_jax.layers.encoder import Encoder
from vit_jax.layers.kernels.plain import masked_softmax
from vit_jax.layers.linear import Linear
from vit_jax.models.common.model import check_heads
from vit_jax.models.common.registry import register_family
from vit_jax.models.heads.pose.base import Losses, PoseModel, Poses, coordinates, from_root

_SMOOTH_BELOW = 0.05


class QueriedPose(PoseModel):
    usual_rate = 1e-3

    width: Count = 96
    encoder_depth: Count = 2
    decoder_depth: Count = 2
    heads: Count = 4
    mlp_dim: Count = 192
    dropout: Rate = 0.0

    def meet(self, tokens: Array, mask: Any, pose: Array, train: bool) -> tuple[Array, Array]:
        """The encoded `tokens`, and a vector for each point of the mean `pose` [K, 3]."""
        fields = {name: getattr(self, name) for name in ("heads", "mlp_dim", "dropout", "dtype")}
        tokens = Encoder(self.encoder_depth, fields, name="encoder")(
            tokens, Visibility(mask), train=train
        )
        tokens = nn.LayerNorm(dtype=self.dtype, name="encoder_norm")(tokens)
        queries = self.embed(pose[None], "query").repeat(tokens.shape[0], 0)
        seen = Visibility(context=tokens, context_mask=mask)
        answers = Encoder(self.decoder_depth, fields, name="decoder")(queries, seen, train=train)
        return tokens, nn.LayerNorm(dtype=self.dtype, name="decoder_norm")(answers)

    def embed(self, places: Array, name: str) -> Array:
        """Each of the points [N, K, C] also has a vector of its own."""
        table = self.param(
            f"{name}_table", nn.initializers.normal(0.5), (places.shape[1], self.width)
        )
        return self.dense(places, f"{name}_embedding") + table.astype(self.dtype)

    def dense(self, x: Array, name: str) -> Array:
        return Linear(self.width, dtype=self.dtype, name=name)(x)

    @nn.nowrap
    def check(self) -> None:
        check_heads(self.heads, self.width)


class HandTransformer(QueriedPose):
    """Clouds [N, P, 3] in metres, filled up with NaN -> `joints` in their frame.

    Each point gives `votes` [N, J, P, 3] for the joints, which count by their `weights` [N, J, P].
    """

    takes = ("points in metres",)
    usual_shape = (256, 3)

    @nn.compact
    def __call__(self, points: Array, train: bool = False) -> Poses:
        unit, pose = self.reference("unit"), self.reference("joints", self.joints, 3)
        is_real = jnp.isfinite(points[..., :1])
        points = jnp.where(is_real, points, 0)
        own = nn.relu(self.dense(nn.relu(self.dense(points / unit, "point_0")), "point_1"))
        whole = jnp.broadcast_to(own.max(1, keepdims=True, where=is_real, initial=0), own.shape)
        tokens = self.dense(jnp.concatenate([own, whole], -1), "point_2")  # PointNet.
        tokens, joints = self.meet(tokens, is_real[:, None, None, :, 0], pose / unit, train)
        scores = jnp.einsum("njd,npd->njp", self.dense(joints, "voter") * self.width**-0.5, tokens)
        weights = masked_softmax(scores, is_real[:, None, :, 0])
        filters = coordinates(joints, "offsets", (3, self.width))
        offsets = jnp.einsum("njcd,npd->njpc", filters * self.width**-0.5, jnp.float32(tokens))
        votes = points[:, None] + unit * offsets
        return dict(joints=(weights[..., None] * votes).sum(2), votes=votes, weights=weights)

    @staticmethod
    def criterion(found: Poses, wanted: Poses, reference: Poses) -> Losses:
        joints, unit = wanted["joints"], reference["unit"]
        votes = _smooth((found["votes"] - joints[:, :, None]) / unit)
        return dict(
            joint_loss=_smooth((found["joints"] - joints) / unit).mean(1),
            vote_loss=(found["weights"] * votes).sum(2).mean(1),
        )


class HotNet(QueriedPose):
    """The keypoints [N, joints + corners, 2] of a hand and of its object's box -> both in 3D."""

    takes = ("keypoints",)
    usual_shape = (21, 2)

    corners: Whole = 0

    @nn.compact
    def __call__(self, pixels: Array, train: bool = False) -> Poses:
        unit, pose = self.reference("unit"), self.reference("joints", self.joints, 3)
        if self.corners:
            pose = jnp.concatenate([pose, self.reference("corners", self.corners, 3)])
        _, answers = self.meet(self.embed(pixels, "keypoint"), None, pose / unit, train)
        points = pose + unit * coordinates(answers, "places")
        points, count = from_root(points, points), self.joints
        return {"joints": points[:, :count]} | (
            {"corners": points[:, count:]} if self.corners else {}
        )

    @staticmethod
    def criterion(found: Poses, wanted: Poses, reference: Poses) -> Losses:
        errors = {name: (x - wanted[name]) / reference["unit"] for name, x in found.items()}
        return {f"{name[:-1]}_loss": _smooth(x).mean(1) for name, x in errors.items()}


def _smooth(errors: Array) -> Array:
    """The mean L1 over the last axis, and a square near zero."""
    return optax.huber_loss(errors, delta=_SMOOTH_BELOW).mean(-1) / _SMOOTH_BELOW


register_family("pose", {"hand_transformer": HandTransformer, "hot_net": HotNet})
