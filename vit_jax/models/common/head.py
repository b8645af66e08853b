"""The base of a model that is a head on any backbone, and is named like "upernet_swin_t"."""

import dataclasses
from typing import Any, ClassVar

from jax import Array

from vit_jax.layers.roles import Roles
from vit_jax.models.common.backbone import Backbone
from vit_jax.models.common.model import Model
from vit_jax.weights.adapt import Adaptation


class Head(Model):
    """`self.backbone(images, train)` gives pooled features, and its `feature_maps` all maps.

    The head's options and the backbone's stand side by side in `config.model`. The backbone takes
    over the weights of any model that has one like it, and the head then starts afresh.

    Attributes:
      dense: it reads the feature maps of images of any size.
      kin: the other heads whose weights it takes over too. Its `adapt` says what may differ.
      stands_on: the class that its backbone must have.
      backbone_scope: what the names of the backbone's parameters start with.
    """

    dense: ClassVar[bool] = False
    kin: ClassVar[tuple[str, ...]] = ()
    stands_on: ClassVar[type] = Backbone
    backbone_scope: ClassVar[str] = "backbone/"

    backbone: Any = None

    def feature_maps(self, images: Array, train: bool = False) -> list[Array]:
        return self.backbone.feature_maps(images, train)

    def roles(self) -> Roles:
        scope = self.backbone_scope.rstrip("/")
        return dataclasses.replace(self.backbone.roles(), backbones=(scope,) if scope else ())

    def adapt(self, fit: Adaptation) -> None:
        with fit.inside(self.backbone_scope):
            self.backbone.adapt(fit)
