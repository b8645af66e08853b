"""Stages of residual units, which ResNet, BiT and the hybrid ViT's stem build each its own way."""

import dataclasses
from collections.abc import Callable, Sequence

import flax.linen as nn
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.layers.block import rematerialised
from vit_jax.layers.intermediates import expose
from vit_jax.runtime.meshes import keep_rows_in_place


@dataclasses.dataclass(frozen=True)
class Style:
    """
    Attributes:
      conv: (features, size, stride, name=) -> a module.
      norm: (name=, scale_init=) -> a module.
      bottleneck: 1x1, 3x3 and 1x1 to four times the width; otherwise 3x3 twice.
      pre_activation: norm and ReLU come before each convolution, not after it.
    """

    conv: Callable[..., nn.Module]
    norm: Callable[..., nn.Module]
    bottleneck: bool = True
    pre_activation: bool = False


class Unit(nn.Module):
    """The first 3x3 takes the stride. Sows `intermediates/output`."""

    style: Style
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        conv, norm, width, stride = self.style.conv, self.style.norm, self.width, self.stride
        layers = [(width, 3, stride), (width, 3, 1)]
        if self.style.bottleneck:
            layers = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        outputs = layers[-1][0]
        projects = stride > 1 or x.shape[-1] != outputs

        shortcut = y = x
        for n, layer in enumerate(layers, 1):
            if self.style.pre_activation:
                y = nn.relu(norm(name=f"norm_{n}")(y))
                if n == 1 and projects:
                    shortcut = conv(outputs, 1, stride, name="shortcut")(y)
                y = conv(*layer, name=f"conv_{n}")(y)
            else:
                y = conv(*layer, name=f"conv_{n}")(nn.relu(y) if n > 1 else y)
                # With a last scale of zero, a unit starts as its shortcut.
                scale = nn.initializers.constant(float(n < len(layers)))
                y = norm(name=f"norm_{n}", scale_init=scale)(y)
        if projects and not self.style.pre_activation:
            shortcut = norm(name="shortcut_norm")(conv(outputs, 1, stride, name="shortcut")(x))
        x = keep_rows_in_place(shortcut + y if self.style.pre_activation else nn.relu(shortcut + y))
        expose(self, "output", x)
        return x


class Stages(nn.Module):
    """Gives each stage's output. After the first, each halves the sides and doubles the width."""

    style: Style
    width: int
    depths: Sequence[int]
    remat: bool = False

    @nn.compact
    def __call__(self, x: Array) -> list[Array]:
        unit, outputs = rematerialised(Unit, self.remat, static=()), []
        for stage, depth in enumerate(self.depths):
            for n in range(depth):
                stride, name = 2 if stage and not n else 1, f"stage_{stage}_block_{n}"
                x = unit(self.style, self.width << stage, stride, name=name)(x)
            outputs.append(x)
        return outputs


def check_groups(groups: int, width: int) -> None:
    if width % groups:
        raise UserError(f"GroupNorm's groups ({groups}) must divide the first width ({width}).")
