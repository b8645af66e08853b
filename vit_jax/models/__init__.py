"""The model families, and the registry that names them."""

from vit_jax.models.registry import create_model, list_models, register_model

__all__ = ["create_model", "list_models", "register_model"]
