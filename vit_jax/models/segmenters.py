"""A decoder on a backbone, named as in "setr_pup_vit_l16" or "upernet_swin_t".

A segmenter is a subclass of its backbone, so it has that one's options and the names of its
parameters, and a classifier's checkpoint fits it. The decoder takes the place of `head`.
"""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
from jax import Array

from vit_jax.core.errors import UserError, as_counts, check_choice, check_count, check_number
from vit_jax.layers.embeddings import pad_to_multiple
from vit_jax.layers.resize import resize_maps
from vit_jax.models.backbone import Backbone
from vit_jax.models.decoders import DECODERS
from vit_jax.models.mixer import Mixer
from vit_jax.models.options import Factory
from vit_jax.models.resnet import ResNet
from vit_jax.models.swin import Swin
from vit_jax.models.vit import ViT

AUXILIARY = "auxiliary"  # Make this collection mutable to get the auxiliary heads' logits.


class Segmenter(Backbone):
    """Images [N, H, W, C] of any size -> float32 logits [N, H, W, num_classes].

    Attributes:
      auxiliary_width: of the auxiliary heads, which only training computes; 0 for none.
      pool_scales: the cells along a side, for each of UperNet's poolings.
      decoder_dropout: of whole channels, before each classifier.
    """

    decoder: str = "upernet"
    decoder_width: int = 256
    auxiliary_width: int = 256
    pool_scales: tuple[int, ...] = (1, 2, 3, 6)
    decoder_dropout: float = 0.0

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Array:
        padded = pad_to_multiple(images, self.patch_pixels if isinstance(self, ViT) else 1)
        size = padded.shape[1], padded.shape[2]
        decoder = DECODERS[self.decoder](
            classes=self.num_classes,
            size=size,
            width=self.decoder_width,
            auxiliary_width=self.auxiliary_width,
            pool_scales=self.pool_scales,
            dropout=self.decoder_dropout,
            norm_eps=0 if isinstance(self, ResNet) else 1e-5 if isinstance(self, Swin) else 1e-6,
            pyramid=not isinstance(self, ViT),
            auxiliary=bool(self.auxiliary_width) and self.is_mutable_collection(AUXILIARY),
            train=train,
            dtype=self.dtype,
            name="head",
        )
        maps = self.feature_maps(padded, train)
        if isinstance(self, Swin) and self.is_initializing():
            self.pooled(maps[-1])  # Its last norm is unused, but part of transformers' files.
        main, *others = (
            resize_maps(logits, size)[:, : images.shape[1], : images.shape[2]]
            for logits in decoder(maps)
        )
        if others and not self.is_initializing():
            self.sow(AUXILIARY, "logits", others)
        return main

    @staticmethod
    def options_at(
        options: Mapping[str, Any], old: tuple[int, int], new: tuple[int, int]
    ) -> dict[str, Any]:
        return {}  # Swin's windows keep their size, as in its paper.

    @nn.nowrap
    def check(self) -> None:
        super().check()
        check_choice("decoder", self.decoder, DECODERS)
        if not self.num_classes:
            raise UserError("A segmenter needs classes. For its features, call feature_maps.")
        check_count("decoder_width", self.decoder_width)
        check_count("auxiliary_width", self.auxiliary_width, least=0)
        check_number("decoder_dropout", self.decoder_dropout, below=1)
        self.pool_scales = as_counts("pool_scales", self.pool_scales)


def split_name(name: str) -> tuple[str | None, str]:
    """The decoder that a model's name starts with, if any, and the rest."""
    for decoder in DECODERS:
        start, rest = name[: len(decoder)], name[len(decoder) :]
        if start.lower().replace("-", "_") == decoder and rest[:1] in ("", *"_-+"):
            return decoder, rest[1:]
    return None, name


def usual_backbone(decoder: str) -> str:
    """That of the decoder's papers."""
    return "swin_t" if decoder == "upernet" else "vit_l16"


def usual_decoder(backbone: Factory) -> str:
    return "setr_naive" if issubclass(_unwrap(backbone)[0], ViT) else "upernet"


def on_backbone(decoder: str, backbone: Factory) -> Factory:
    kind, options = _unwrap(backbone)
    if kind.takes != Backbone.takes:
        raise UserError(f"{kind.__name__} has no maps of one image, so it cannot segment.")
    if issubclass(kind, Mixer):
        raise UserError("A Mixer takes one size of image only, so it cannot segment.")
    if decoder != "upernet" and not issubclass(kind, ViT):
        raise UserError(
            f"{decoder} needs a ViT, DeiT or hybrid. For {kind.__name__}, take upernet."
        )
    options |= {"decoder_width": 512 if decoder == "upernet" else 256}
    options |= {"always_shift": True} if issubclass(kind, Swin) else {}
    return functools.partial(_subclass(kind), decoder=decoder, **options)


def _unwrap(backbone: Any) -> tuple[Any, dict[str, Any]]:
    is_partial = isinstance(backbone, functools.partial)
    kind, options = (backbone.func, dict(backbone.keywords)) if is_partial else (backbone, {})
    if not (isinstance(kind, type) and issubclass(kind, Backbone)):
        raise UserError("Only a built-in model can be the backbone of a segmenter.")
    return kind, options


@functools.cache
def _subclass(kind: type) -> type:
    return type(f"{kind.__name__}Segmenter", (Segmenter, kind), {"__module__": __name__})
