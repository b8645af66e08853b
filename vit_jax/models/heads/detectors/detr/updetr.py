"""UP-DETR (Dai et al., 2021): DETR learns without labels to find crops of its own input."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count
from vit_jax.layers.boxes.geometry import clip, extent
from vit_jax.layers.directions import unit
from vit_jax.models.common.registry import register_head
from vit_jax.models.heads.detectors.base import Found, Losses, Targets, whole
from vit_jax.models.heads.detectors.detr.body import DetrBody
from vit_jax.models.heads.detectors.parts import dense
from vit_jax.models.heads.detectors.sets import Guesses

_HIDDEN_SHARE = 0.1  # Of the queries, which in training do not learn their crop.
_OTHER_GROUP = 100  # More than any cost of a match.


class UpDetr(DetrBody):
    """Also takes `patches` [N, crops, crop_side, crop_side, C], and gives a box for each.

    Without them it looks for the image's corner. Each crop has an equal share of the queries, which
    attend only to each other, and only they may be matched with it.
    """

    gives = "crops"
    kin = ("detr",)
    class_layers = ()
    small_options = DetrBody.small_options | dict(crop_side=64, placed_values=True)

    crops: Count = 10
    crop_side: Count = 128

    def __call__(
        self, images: Array, sizes: Any = None, train: bool = False, patches: Any = None
    ) -> Found:
        sizes = whole(images) if sizes is None else sizes
        if patches is None:
            patches = images[:, None, : self.crop_side, : self.crop_side].repeat(self.crops, 1)
        guesses = self.outputs(images, sizes, train, patches)
        scores = self.scores(guesses.logits[:, -1]).reshape(images.shape[0], self.crops, -1)
        best = scores.argmax(-1) + np.arange(self.crops) * scores.shape[-1]
        boxes = jnp.take_along_axis(guesses.boxes[:, -1], best[..., None], 1)
        boxes = clip(boxes * extent(sizes)[:, None], sizes[:, None])
        return dict(boxes=boxes, scores=scores.max(-1))

    @nn.compact
    def outputs(self, images: Array, sizes: Array, train: bool = False, patches: Any = None) -> Any:
        last, groups = self.backbone_maps(images, train)[-1], self._groups()
        wanted = self.backbone_maps(patches.reshape(-1, *patches.shape[2:]), train)[-1].mean((1, 2))
        wanted = jax.lax.stop_gradient(wanted.reshape(*patches.shape[:2], -1))
        asked = dense(wanted, self.detector_width, "crop_projection")[:, groups]
        if train:
            shape = *asked.shape[:2], 1
            asked *= jax.random.bernoulli(self.make_rng("dropout"), 1 - _HIDDEN_SHARE, shape)
        seen = self.encode(self.project(last), images, sizes, train)
        seen = seen._replace(mask=groups[:, None] == groups)
        tokens = self.answer(self.query_table() + asked, seen, train)
        hidden = nn.relu(dense(tokens, self.detector_width, "crop_hidden"))
        rebuilt = dense(hidden, wanted.shape[-1], "crop_features")
        return self.guess(tokens)._replace(more=(unit(rebuilt), unit(wanted)))

    def losses(
        self,
        images: Array,
        sizes: Array,
        targets: Targets,
        train: bool = False,
        patches: Any = None,
    ) -> Losses:
        return self.criterion(self.outputs(images, sizes, train, patches), sizes, targets)

    def criterion(self, outputs: Guesses, sizes: Array, targets: Targets) -> Losses:
        """DETR's, and each matched query also gives its crop's features back."""
        is_foreign = np.arange(self.crops)[:, None] != self._groups()
        owners = self.match(outputs, sizes, targets, np.float32(_OTHER_GROUP * is_foreign))
        rebuilt, wanted = outputs.more
        apart = jnp.square(rebuilt - wanted[:, None, self._groups()]).sum(-1)
        features = apart.sum((1, 2), where=owners >= 0) / targets.usual["objects"]
        return self.matched_losses(outputs, owners, sizes, targets) | {"feature_loss": features}

    def adapt(self, fit: Any) -> None:
        super().adapt(fit)
        if "crops" not in fit.before:  # The classes of a DETR.
            fit.reset("classifier")

    @nn.nowrap
    def _groups(self) -> Any:
        return np.arange(self.queries) // (self.queries // self.crops)

    @nn.nowrap
    def check(self) -> None:
        super().check()
        if self.queries % self.crops:
            raise UserError(f"crops ({self.crops}) must divide queries ({self.queries}).")


register_head("updetr", UpDetr, "resnet50")
