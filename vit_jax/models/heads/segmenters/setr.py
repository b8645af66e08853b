"""SETR's three decoders (Zheng et al., 2021), on the outputs of a ViT's blocks."""

import itertools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vit_jax.models.heads.segmenters.decoder import Decoder, taps


class Naive(Decoder):
    """Two layers on each patch."""

    @nn.compact
    def __call__(self, maps: Sequence[Array]) -> list[Array]:
        logits = [self.classify(self.unit(self.norm(maps[-1], "norm"), self.width, 1, "conv"))]
        for n, x in enumerate(taps(maps, (10, 15, 20), of=24) if self.auxiliary else ()):
            x = self.unit(self.norm(x, f"norm_{n}"), self.auxiliary_width, 1, f"auxiliary_{n}")
            logits.append(self.classify(x, f"_{n}"))
        return logits


class Progressive(Decoder):
    """Four convolutions, each on twice the rows and columns of the one before."""

    @nn.compact
    def __call__(self, maps: Sequence[Array]) -> list[Array]:
        x = self.norm(maps[-1], "norm")
        for n in range(4):
            x = self.unit(self.enlarge(x, 2) if n else x, self.width, 3, f"conv_{n}")
        logits = [self.classify(x)]
        for n, x in enumerate(taps(maps, (10, 15, 20, 24), of=24) if self.auxiliary else ()):
            x = self.unit(self.norm(x, f"norm_{n}"), self.auxiliary_width, 3, f"auxiliary_{n}")
            # The paper enlarges first. Both are linear, so this is the same for a 16th of the work.
            logits.append(self.enlarge(self.classify(x, f"_{n}"), 4))
        return logits


class MultiLevel(Decoder):
    """Four evenly spaced blocks, each with the sum of those above it. Level 0 is the deepest."""

    @nn.compact
    def __call__(self, maps: Sequence[Array]) -> list[Array]:
        lateral = [
            self.unit(self.norm(x, f"norm_{n}"), self.width, 1, f"lateral_{n}")
            for n, x in enumerate(taps(maps, (4, 3, 2, 1), of=4))
        ]
        sums = itertools.accumulate(lateral)
        levels = [self.unit(x, self.width, 3, f"level_{n}") for n, x in enumerate(sums)]
        streams = []
        for n, x in enumerate(levels):
            for layer in range(2):
                x = self.unit(x, -(-self.width // 2), 3, f"stream_{n}_{layer}")
            streams.append(self.enlarge(x, 4, align_corners=True))
        logits = [self.classify(jnp.concatenate(streams, -1), kernel=3)]
        return logits + [self.classify(x, f"_{n}") for n, x in enumerate(levels) if self.auxiliary]
