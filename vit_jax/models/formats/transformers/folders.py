"""Hands a folder to the reader of its `model_type`."""

from collections.abc import Callable

from vit_jax.core.errors import UserError
from vit_jax.core.registry import RECIPES, Registry
from vit_jax.models.formats.transformers.family import Config
from vit_jax.weights.description import Stored
from vit_jax.weights.hub import Repository

READERS = Registry[Callable[[Repository, Config], Stored]]("model_type", "vit_jax.models", RECIPES)


def read(repository: Repository, config: Config) -> Stored:
    if not isinstance(kind := config.get("model_type"), str) or kind not in READERS:
        raise UserError(
            f"{repository.name} has model_type {kind!r} in its config.json, for which there is no "
            f"import table. There are tables for transformers' {', '.join(sorted(READERS))}."
        )
    return READERS[kind](repository, config)
