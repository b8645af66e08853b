"""The built-in tasks. Importing this package registers them."""

from vit_jax.tasks import classification, signals, video
from vit_jax.tasks.segmentation import task as segmentation

__all__ = ["classification", "segmentation", "signals", "video"]
