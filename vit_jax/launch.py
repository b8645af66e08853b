"""`train`: hands a config to the trainer, with the built-in tasks registered."""

from typing import Any

from ml_collections import ConfigDict

import vit_jax.tasks  # noqa: F401
from vit_jax.config_files import flatten_overrides, list_configs, load_config
from vit_jax.files import PathLike, local_path
from vit_jax.training import loop
from vit_jax.training.workdir import Launch, flat_fields


def train(config: PathLike | ConfigDict, workdir: PathLike, /, **overrides: Any) -> dict[str, Any]:
    """Trains, or resumes if `workdir` holds this run, and returns the last step's metrics.

    `config` and `overrides` are as for `load_config`.
    """
    fields = flat_fields(load_config(config, **overrides))
    shipped = list_configs()  # Importing them also registers the tasks of other packages.
    recipe = config if isinstance(config, str) and config in shipped else None
    launch = Launch(fields, recipe, tuple(flatten_overrides(overrides)))
    return loop.run(launch, local_path(workdir))
