"""UperNet (Xiao et al., 2018): pyramid pooling on the last stage, and a feature pyramid."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.layers.resize import pool_maps, resize_maps
from vit_jax.models.heads.segmenters.decoder import Decoder, taps


class UperNet(Decoder):
    """Of a ViT it takes four evenly spaced blocks, and resizes them into a pyramid."""

    @nn.compact
    def __call__(self, maps: Sequence[Array]) -> list[Array]:
        maps = maps if self.pyramid else taps(maps, (1, 2, 3, 4), of=4)
        maps = [self.norm(x, f"norm_{n}") for n, x in enumerate(maps)]
        if not self.pyramid:
            maps = [self.enlarge(x, 4 / 2**n) for n, x in enumerate(maps)]

        x = self._pool(maps[-1])
        levels = [x]
        for n in reversed(range(len(maps) - 1)):
            lateral = self.unit(maps[n], self.width, 1, f"lateral_{n}")
            x = lateral + resize_maps(x, lateral.shape[1:3])
            levels.insert(0, self.unit(x, self.width, 3, f"level_{n}"))
        joined = jnp.concatenate([resize_maps(each, x.shape[1:3]) for each in levels], -1)
        logits = [self.classify(self.unit(joined, self.width, 3, "fuse"))]
        if self.auxiliary:
            third = self.unit(maps[min(2, len(maps) - 1)], self.auxiliary_width, 3, "auxiliary_0")
            logits.append(self.classify(third, "_0"))
        return logits

    def _pool(self, x: Array) -> Array:
        pooled = [
            resize_maps(self.unit(pool_maps(x, cells), self.width, 1, f"pool_{n}"), x.shape[1:3])
            for n, cells in enumerate(self.pool_scales)
        ]
        return self.unit(jnp.concatenate([x, *pooled], -1), self.width, 3, "bottleneck")
