"""Loads weights: read a file, rename by table, adapt shapes."""

from vit_jax.weights.pretrained import Pretrained, load

__all__ = ["Pretrained", "load"]
