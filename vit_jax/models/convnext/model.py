"""ConvNeXt (Liu et al., 2022, "A ConvNet for the 2020s")."""

from functools import partial
from typing import Any

import flax.linen as nn
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Amount, Count, Counts, Rate
from vit_jax.layers.block import rematerialised, scale_channels
from vit_jax.layers.convolution import DepthwiseConv
from vit_jax.layers.dropout import drop_path, drop_path_rates
from vit_jax.layers.embeddings import PatchEmbedding, check_images
from vit_jax.layers.intermediates import expose
from vit_jax.layers.linear import kernel_init
from vit_jax.layers.mlp import Mlp
from vit_jax.models.common.backbone import Backbone
from vit_jax.models.common.registry import register_family
from vit_jax.runtime.meshes import keep_rows_in_place

_INIT_STD = 0.02


class ConvNeXtBlock(nn.Module):
    layer_scale: float
    drop_rate: float
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        width = x.shape[-1]
        y = DepthwiseConv(7, kernel_init(_INIT_STD), self.dtype, name="depthwise")(x)
        y = nn.LayerNorm(1e-6, dtype=self.dtype, name="mlp_norm")(y)
        y = Mlp(4 * width, "gelu_exact", dtype=self.dtype, init_std=_INIT_STD, name="mlp")(y)
        y = scale_channels(self, "mlp_scale", y, self.layer_scale)
        if train and self.drop_rate:
            y = drop_path(y, self.drop_rate, self.make_rng("dropout"))
        x = keep_rows_in_place(x + y)
        expose(self, "output", x)
        return x


class ConvNeXt(Backbone):
    """Rows and columns that fill no whole patch are left out.

    Attributes:
      norm_eps: of the last norm alone.
    """

    patch_size: Count = 4
    widths: Counts = (96, 192, 384, 768)
    depths: Counts = (3, 3, 9, 3)
    layer_scale: Amount = 1e-6
    norm_eps: Rate = 1e-6
    drop_path: Rate = 0.0

    @nn.compact
    def feature_maps(self, images: Array, train: bool = False) -> list[Array]:
        check_images(images)
        if min(images.shape[1:3]) < (least := self.strides[-1]):
            height, width = images.shape[1:3]
            raise UserError(f"This ConvNeXt needs {least} px a side, not {height}x{width}.")
        block = rematerialised(ConvNeXtBlock, self.remat, static=(2,))
        norm = partial(nn.LayerNorm, 1e-6, dtype=self.dtype)
        rates = iter(drop_path_rates(self.drop_path, sum(self.depths)))

        x = self._shrink(images, self.widths[0], self.patch_size, "embedding")
        x, maps = norm(name="embedding_norm")(x), []
        for stage, (width, depth) in enumerate(zip(self.widths, self.depths, strict=True)):
            if stage:
                x = self._shrink(norm(name=f"merge_{stage}_norm")(x), width, 2, f"merge_{stage}")
            for n in range(depth):
                name = f"stage_{stage}_block_{n}"
                x = block(self.layer_scale, next(rates), self.dtype, name=name)(x, train)
            maps.append(x)
        return maps

    def pooled(self, last: Array) -> Array:
        return nn.LayerNorm(self.norm_eps, name="norm")(last.mean((1, 2)))

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(self.patch_size << stage for stage in range(len(self.depths)))

    def _shrink(self, x: Array, width: int, patch: int, name: str) -> Array:
        rows, columns = (side // patch * patch for side in x.shape[1:3])
        return PatchEmbedding(width, patch, self.dtype, name=name)(x[:, :rows, :columns])

    @nn.nowrap
    def check(self) -> None:
        if len(self.widths) != len(self.depths):
            raise UserError(f"widths {self.widths} and depths {self.depths} must be equally many.")


# The width of the first stage, and the depth of the third.
_SIZES = dict(t=(96, 9), s=(96, 27), b=(128, 27), l=(192, 27), xl=(256, 27))
MODELS = {
    f"convnext_{size}": partial(
        ConvNeXt, patch_size=4, widths=tuple(width << n for n in range(4)), depths=(3, 3, third, 3)
    )
    for size, (width, third) in _SIZES.items()
}
register_family("convnext", MODELS, ConvNeXt)
