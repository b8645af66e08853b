"""The Vision Transformer. `ViT` is public, and meant to be built on."""

from vit_jax.models.vit.model import ViT

__all__ = ["ViT"]
