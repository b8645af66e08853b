"""DETR (Carion et al., 2020), with its mask head."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.models.common.registry import register_head
from vit_jax.models.heads.detectors.base import Found, Losses, Targets, best_pairs
from vit_jax.models.heads.detectors.detr import masks as mask_head
from vit_jax.models.heads.detectors.detr.body import DetrBody
from vit_jax.models.heads.detectors.sets import Guesses, for_each_image


class Detr(DetrBody):
    """
    Attributes:
      masks: it also gives the mask of each object, across the whole image.
    """

    kin = ("updetr",)

    masks: bool = False

    def setup(self) -> None:
        self.mask_head = mask_head.MaskHead(self.detector_heads)

    @property
    def mask_side(self) -> int:
        return mask_head.TARGET_SIDE * self.masks

    @nn.compact
    def outputs(self, images: Array, sizes: Array, train: bool = False) -> Guesses:
        maps = self.backbone_maps(images, train)
        seen = self.encode(x := self.project(maps[-1]), images, sizes, train)
        tokens = self.answer(for_each_image(self.query_table(), images), seen, train)
        if not self.masks:
            return self.guess(tokens)
        finer = self.fitted(maps, images, mask_head.STRIDES)
        return self.guess(tokens)._replace(more=mask_head.Scene.of(tokens[:, -1], x, seen, finer))

    def decode(self, outputs: Guesses, sizes: Array) -> Found:
        found = super().decode(outputs, sizes)
        if not self.masks:
            return found
        choose = functools.partial(best_pairs, count=self.detections)
        _, chosen, _ = jax.vmap(choose)(self.scores(outputs.logits[:, -1]))
        logits = jnp.float32(self.mask_head(outputs.more, chosen)[..., 0])
        frames = jnp.broadcast_to(outputs.more.frame, found["boxes"].shape)
        return found | dict(masks=nn.sigmoid(logits), mask_frames=frames)

    def criterion(self, outputs: Guesses, sizes: Array, targets: Targets) -> Losses:
        """Only the last block's matched queries get masks, which spares most of that work."""
        owners = self.match(outputs, sizes, targets)
        losses = self.matched_losses(outputs, owners, sizes, targets)
        if not self.masks:
            return losses
        chosen = mask_head.finders(owners[:, -1], targets.labels.shape[1])
        logits = self.mask_head(outputs.more, chosen)[..., 0]
        return losses | mask_head.mask_losses(logits, targets, outputs.more.canvas)


register_head("detr", Detr, "resnet50")
