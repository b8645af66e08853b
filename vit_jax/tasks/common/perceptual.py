"""How unlike two images are in the eyes of a trained backbone."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.layers.directions import unit
from vit_jax.models.common.backbone import Backbone
from vit_jax.models.common.inheriting import backbone_alone, backbone_in
from vit_jax.models.common.registry import find_model
from vit_jax.models.formats.sources import read_source
from vit_jax.tasks.common.consulted import Consulted
from vit_jax.tasks.common.predictor import Predictor
from vit_jax.weights.description import Arrays

_MOST_MAPS = 5


class Perception(Consulted):
    @classmethod
    def read(cls, source: str, dtype: str) -> tuple["Perception", Arrays]:
        stored = read_source(source)
        stored = backbone_alone(stored) if backbone_in(stored.description)["head"] else stored
        kind = find_model(stored.description.model).kind
        if (
            not issubclass(kind, Backbone)
            or stored.description.preprocessing.kind != Preprocessing.kind
        ):
            raise UserError(f"perceptual needs a backbone for images, and {source} has none.")
        net = Predictor.from_stored(stored)
        return cls(net.description.replace(memory=None), dtype), cls.arrays_of(net)

    def distance(self, variables: Variables, first: Array, second: Array) -> Array:
        """[N], for [N, H, W, C] from 0 to 255: LPIPS (Zhang et al., 2018), with all weights 1."""
        view = self.description.preprocessing
        shape = view.shape if self.model.exact_input else (*first.shape[1:3], view.channels)
        if self.model.isotropic and not self.model.exact_input:
            patch = self.model.strides[0]
            shape = (*(-(-side // patch) * patch for side in shape[:2]), view.channels)

        def maps(pixels: Array) -> list[Array]:
            every: Any = self.model.apply(
                variables, self.seen(pixels, shape), method="feature_maps"
            )
            return [unit(x) for x in every[:: -(-len(every) // _MOST_MAPS)]]

        pairs = zip(maps(first), maps(second), strict=True)
        return jnp.mean(jnp.stack([jnp.square(a - b).sum(-1).mean((1, 2)) for a, b in pairs]), 0)
