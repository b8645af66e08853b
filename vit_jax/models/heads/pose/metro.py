"""METRO (Lin et al., 2021): a token for each joint and vertex, narrowed down to its place."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.core.fields import Count, Counts, Rate, Whole
from vit_jax.layers.dropout import dropout
from vit_jax.layers.encoder import Encoder
from vit_jax.layers.linear import Linear
from vit_jax.models.common.head import Head
from vit_jax.models.common.model import check_heads
from vit_jax.models.common.registry import register_head
from vit_jax.models.heads.pose.base import Losses, PoseModel, Poses, coordinates, from_root
from vit_jax.weights.adapt import Adaptation

_HIDDEN = 0.01  # What a masked token holds.


class Metro(PoseModel, Head):
    """Photos -> `joints`, their `pixels` from -1 to 1, and with a mesh `vertices` and more.

    Attributes:
      vertices: of the mesh; 0 for joints alone. A quarter of them get a token.
      camera: it also gives `pixels`.
      mesh_widths, mesh_depth: of each encoder. The next one reads half its width.
      masked_share: in training, up to this share of the tokens does not see the photo.
      token_gates: each token scales the photo's features in its own way. In a short run, the
        blocks do not learn to give each joint its own reading of them.
    """

    cpu_side = 96
    small_options: ClassVar[Any] = dict(
        mesh_widths=(128, 64, 32),
        mesh_depth=1,
        mesh_dropout=0.0,
        masked_share=0.0,
        token_gates=True,
    )
    usual_rate = 1e-4

    vertices: Whole = 0
    camera: bool = True
    mesh_widths: Counts = (1024, 256, 64)
    mesh_depth: Count = 4
    mesh_heads: Count = 4
    mesh_dropout: Rate = 0.1
    masked_share: Rate = 0.3
    token_gates: bool = False

    @property
    def coarse(self) -> int:
        return -(-self.vertices // 4)

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Poses:
        unit, joints = self.reference("unit"), self.reference("joints", self.joints, 3)
        template = self.reference("template", self.joints + self.coarse, 3)
        seen = nn.LayerNorm(dtype=self.dtype, name="image_norm")(self.backbone(images, train))
        count, shape = len(template), (images.shape[0], len(template))
        parts = template.astype(self.dtype), seen[:, None]
        x = jnp.concatenate([jnp.broadcast_to(x, (*shape, x.shape[-1])) for x in parts], -1)
        if train and self.masked_share:
            first, second = jax.random.split(self.make_rng("dropout"))
            share = self.masked_share * jax.random.uniform(first, (shape[0], 1, 1))
            x = jnp.where(jax.random.uniform(second, (*shape, 1)) < share, _HIDDEN, x)
        for n, width in enumerate(self.mesh_widths):
            x = self._narrowed(x, width, n, train)
        found = {"joints": joints + unit * x[:, : self.joints]}
        if self.vertices:
            found |= self._mesh(unit * x[:, self.joints :])
        if not self.camera:
            return found
        camera = coordinates(x.reshape(-1, count * 3), "camera")[:, None]

        def pixels(joints: Array) -> Array:
            return (1 + camera[..., :1]) / 2 * joints[..., :2] / unit + camera[..., 1:]

        in_photo = {"pixels": "joints", "mesh_pixels": "mesh_joints"}
        return found | {name: pixels(found[x]) for name, x in in_photo.items() if x in found}

    def _narrowed(self, x: Array, width: int, n: int, train: bool) -> Array:
        table = self.param(f"token_table_{n}", nn.initializers.normal(0.5), (x.shape[1], width))
        y = Linear(width, dtype=self.dtype, name=f"widening_{n}")(x)
        if self.token_gates and not n:
            y *= self.param("token_gates", nn.initializers.normal(1), table.shape).astype(
                self.dtype
            )
        y += table.astype(self.dtype)
        fields: Any = dict(
            mlp_dim=4 * width, heads=self.mesh_heads, pre_norm=False, dtype=self.dtype
        )
        fields |= dict(init_std=0.02, dropout=self.mesh_dropout)
        y = dropout(self, y, self.mesh_dropout, train)
        y = Encoder(self.mesh_depth, fields, name=f"encoder_{n}")(y, train=train)
        both = jnp.concatenate([x, y], -1)  # As a layer on the output plus one on the input.
        if n == len(self.mesh_widths) - 1:
            return coordinates(both, f"narrowing_{n}")
        return Linear(max(width // 2, 1), dtype=self.dtype, name=f"narrowing_{n}")(both)

    def _mesh(self, moves: Array) -> Poses:
        mean = self.reference("vertices", self.vertices, 3)
        chosen = self.reference("chosen", self.coarse).astype(jnp.int32)
        upsample = Linear(self.vertices, use_bias=False, dtype=jnp.float32, name="upsampling")
        vertices = mean + upsample(moves.swapaxes(1, 2)).swapaxes(1, 2)
        regressor = self.reference("regressor", self.joints, self.vertices)
        joints = jnp.einsum("jv,nvc->njc", regressor, vertices, precision="highest")
        return dict(vertices=vertices, coarse=mean[chosen] + moves, mesh_joints=joints)

    @staticmethod
    def criterion(found: Poses, wanted: Poses, reference: Poses) -> Losses:
        def error(first: str, second: Array) -> Array:
            return (found[first] - second) / reference["unit"]

        joints = [x for x in ("joints", "mesh_joints") if x in found]
        losses: dict[str, Any] = {
            "joint_loss": sum(
                jnp.square(from_root(x := error(name, wanted["joints"]), x)).mean((1, 2))
                for name in joints
            )
        }
        if "pixels" in found:
            pixels = (found[name.replace("joints", "pixels")] for name in joints)
            losses["pixel_loss"] = sum(
                jnp.square(x - wanted["pixels"]).mean((1, 2)) for x in pixels
            )
        if "vertices" in found:
            coarse = wanted["vertices"][:, reference["chosen"].astype(jnp.int32)]
            errors = error("vertices", wanted["vertices"]), error("coarse", coarse)
            losses["vertex_loss"] = sum(jnp.abs(x).mean((1, 2)) for x in errors) / 2
        return losses

    def adapt(self, fit: Adaptation) -> None:
        super().adapt(fit)
        fit.allow("camera")

    @nn.nowrap
    def check(self) -> None:
        for width in self.mesh_widths:
            check_heads(self.mesh_heads, width)


register_head("metro", Metro, "resnet50")
