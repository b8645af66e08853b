"""VQ-GAN (Esser et al., 2021): it turns an image into a grid of codes, and back."""

from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, Counts, Several, Whole
from vit_jax.layers.attention import Attention
from vit_jax.layers.convolution import plain_conv
from vit_jax.layers.directions import unit
from vit_jax.layers.embeddings import as_tokens, check_patches
from vit_jax.models.common.criticised import CRITIC, Criticised
from vit_jax.models.common.model import Options
from vit_jax.models.common.registry import register_family

_CODEBOOK_WEIGHT = 0.25  # Commitment has 1. The paper has it the other way round, but not its code.


class Passed(NamedTuple):
    """`images` are what `paint` makes of `hidden`. `code_loss` is [N]."""

    images: Array
    hidden: Array
    codes: Array
    code_loss: Array


class Vqgan(Criticised):
    """Images [N, H, W, C] -> their reconstructions.

    Attributes:
      widths: of each stage. Each but the last halves the sides.
      stage_depth: the residual units of a stage; the decoder's have one more.
      attention_stages: the stages, from 0, in which attention follows each unit.
      spherical: codes and latents have length 1 (Yu et al., 2022), which keeps more codes in use.
    """

    takes = ("image",)
    gives = "reconstructions"
    top = (CRITIC,)
    usual_shape = (256, 256, 3)
    small_options: ClassVar[Options] = dict(
        widths=(16, 32, 32),
        stage_depth=1,
        attention_stages=(),
        groups=4,
        codes=128,
        code_width=4,
        latent_width=8,
        critic_width=16,
        critic_depth=2,
    )

    channels: Count = 3
    widths: Counts = (128, 128, 256, 256, 512)
    stage_depth: Count = 2
    attention_stages: Several[Whole] = (4,)
    groups: Count = 32
    latent_width: Count = 256
    code_width: Count = 256
    codes: Count = 1024
    spherical: bool = False

    def setup(self) -> None:
        sizes = self.widths, self.stage_depth, self.attention_stages, self.groups
        self.encoder = _Encoder(*sizes, self.latent_width, self.code_width)
        self.decoder = _Decoder(*sizes, self.latent_width, self.channels)
        init = nn.initializers.normal(0.3 if self.spherical else 1 / self.codes)
        self.codebook = self.param("codebook", init, (self.codes, self.code_width))

    @property
    def stride(self) -> int:
        return 2 ** (len(self.widths) - 1)

    def __call__(self, images: Array, train: bool = False) -> Array:
        return self.reconstruct(images, train).images

    def reconstruct(self, images: Array, train: bool = False) -> Passed:
        latents, codes = self._quantize(images)
        chosen, hold = self._on_sphere(self.codebook)[codes], jax.lax.stop_gradient
        errors = jnp.square(hold(chosen) - latents) + _CODEBOOK_WEIGHT * jnp.square(
            chosen - hold(latents)
        )
        hidden = self.decoder((latents + hold(chosen - latents)).astype(self.dtype))
        self.initialise_critic(painted := self.paint(hidden))
        return Passed(painted, hidden, codes, errors.mean((1, 2, 3)))

    def encode(self, images: Array) -> Array:
        """Codes [N, H / stride, W / stride]."""
        return self._quantize(images)[1]

    def decode(self, codes: Array) -> Array:
        return self.paint(self.decoder(self._on_sphere(self.codebook)[codes].astype(self.dtype)))

    def paint(self, hidden: Array) -> Array:
        """The decoder's last layer."""
        return self.decoder.paint(hidden)

    def _quantize(self, images: Array) -> tuple[Array, Array]:
        check_patches(images, self.stride)
        latents = self._on_sphere(jnp.float32(self.encoder(images.astype(self.dtype))))
        book = self._on_sphere(self.codebook)
        likeness = jnp.einsum("nhwc,kc->nhwk", latents, book, precision="highest")
        return latents, (likeness - jnp.square(book).sum(1) / 2).argmax(-1)

    def _on_sphere(self, x: Array) -> Array:
        return unit(x) if self.spherical else jnp.asarray(x)

    @staticmethod
    def options_for(input_format: Any) -> Options:
        return {"channels": input_format.channels}

    @nn.nowrap
    def check(self) -> None:
        if odd := [width for width in self.widths if width % self.groups]:
            raise UserError(f"groups ({self.groups}) must divide each of widths, unlike {odd[0]}.")


class _Stages(nn.Module):
    widths: tuple[int, ...]
    depth: int
    attention_stages: tuple[int, ...]
    groups: int
    latent_width: int
    outputs: int

    def normed(self, x: Array, name: str) -> Array:
        return nn.GroupNorm(self.groups, epsilon=1e-6, dtype=x.dtype, name=name)(x)

    def unit(self, x: Array, width: int, name: str) -> Array:
        y = plain_conv(nn.silu(self.normed(x, f"{name}_norm_1")), width, f"{name}_conv_1")
        y = plain_conv(nn.silu(self.normed(y, f"{name}_norm_2")), width, f"{name}_conv_2", gain=0.5)
        return y + (x if x.shape[-1] == width else plain_conv(x, width, f"{name}_shortcut", 1))

    def attended(self, x: Array, name: str) -> Array:
        attention = Attention(1, dtype=x.dtype, name=f"{name}_attention")
        return x + attention(as_tokens(self.normed(x, f"{name}_attention_norm"))).reshape(x.shape)

    def stage(self, x: Array, level: int, depth: int, name: str) -> Array:
        for n in range(depth):
            x = self.unit(x, self.widths[level], f"{name}_{n}")
            x = self.attended(x, f"{name}_{n}") if level in self.attention_stages else x
        return x

    def middle(self, x: Array) -> Array:
        x = self.attended(self.unit(x, self.widths[-1], "middle_0"), "middle_0")
        return self.unit(x, self.widths[-1], "middle_1")


class _Encoder(_Stages):
    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = plain_conv(images, self.widths[0], "first")
        for level, width in enumerate(self.widths):
            x = self.stage(x, level, self.depth, f"stage_{level}")
            if level < len(self.widths) - 1:
                x = plain_conv(x, width, f"resize_{level}", stride=2, same=True)
        x = plain_conv(nn.silu(self.normed(self.middle(x), "norm")), self.latent_width, "last")
        return plain_conv(x, self.outputs, "projection", 1)


class _Decoder(_Stages):
    @nn.compact
    def __call__(self, codes: Array) -> Array:
        x = plain_conv(codes, self.latent_width, "projection", 1)
        x = self.middle(plain_conv(x, self.widths[-1], "first"))
        for n, level in enumerate(reversed(range(len(self.widths)))):
            x = self.stage(x, level, self.depth + 1, f"stage_{n}")
            if level:
                x = plain_conv(x.repeat(2, 1).repeat(2, 2), self.widths[level], f"resize_{n}")
        return nn.silu(self.normed(x, "norm"))

    @nn.compact
    def paint(self, hidden: Array) -> Array:
        return jnp.float32(plain_conv(hidden, self.outputs, "last"))


register_family("vqgan", {"vqgan": Vqgan})
