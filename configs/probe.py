"""A linear head on the frozen features of `init`, for the classes of `dataset`.

Each image passes through the model once. The result is a model like any other.
"""

from ml_collections import ConfigDict

from vit_jax.tasks.classification.task import Classification


def get_config() -> ConfigDict:
    config = Classification.default_config()
    config.update(probe=True, reset_head=True, frozen=("backbone",), total_steps=0, batch=None)
    return config.lock()
