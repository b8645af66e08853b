"""ResNet (He et al., 2016), with the stride on the 3x3 convolution, as torchvision has it."""

from functools import partial

import flax.linen as nn
from jax import Array

from vit_jax.core.fields import Count, Counts
from vit_jax.layers.convolution import Conv
from vit_jax.layers.residual_units import Stages, Style
from vit_jax.models.common.backbone import Backbone
from vit_jax.models.common.registry import register_family

DEPTHS = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


class ResNet(Backbone):
    """Training needs `mutable="batch_stats"`. Under `jit` they are those of the global batch."""

    map_norm_eps = 0

    width: Count = 64
    depths: Counts = DEPTHS[50]
    bottleneck: bool = True

    @nn.compact
    def feature_maps(self, images: Array, train: bool = False) -> list[Array]:
        conv = partial(Conv, dtype=self.dtype)
        norm = partial(nn.BatchNorm, not train, momentum=0.9, epsilon=1e-5, dtype=self.dtype)
        x = nn.relu(norm(name="embedding_norm")(conv(self.width, 7, 2, name="embedding")(images)))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        style = Style(conv, norm, self.bottleneck)
        return Stages(style, self.width, self.depths, self.remat, name="encoder")(x)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(4 << stage for stage in range(len(self.depths)))


MODELS = {
    "resnet18": partial(ResNet, width=64, depths=(2, 2, 2, 2), bottleneck=False),
    "resnet34": partial(ResNet, width=64, depths=DEPTHS[50], bottleneck=False),
    **{
        f"resnet{layers}": partial(ResNet, width=64, depths=depths, bottleneck=True)
        for layers, depths in DEPTHS.items()
    },
}
register_family("resnet", MODELS, ResNet)
