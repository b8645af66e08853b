"""The built-in tasks. Importing this package registers them."""

from vit_jax.tasks import classification

__all__ = ["classification"]
