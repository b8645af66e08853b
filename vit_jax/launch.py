"""`train`, `plan` and `inspect`: they take the same config, with the built-in tasks registered."""

from typing import Any

from ml_collections import ConfigDict

import vit_jax.tasks  # noqa: F401
from vit_jax.config_files import flatten_overrides, list_configs, load_config
from vit_jax.data.summary import Inspection
from vit_jax.io.files import PathLike, any_path
from vit_jax.runtime import hosts
from vit_jax.runtime.compiling import keep_compiled
from vit_jax.training.planning import find_target, plan_run
from vit_jax.training.run import run
from vit_jax.training.task import find_task
from vit_jax.training.workdir.launches import Launch, as_config, flat_fields


def train(config: PathLike | ConfigDict, workdir: PathLike, /, **overrides: Any) -> dict[str, Any]:
    """Trains, or resumes if `workdir` holds this run, and returns the metrics of its model.

    `config` and `overrides` are as for `load_config`. On a TPU slice or under Slurm it joins the
    other hosts, unless jax has been used already.
    """
    hosts.connect()
    keep_compiled()
    return run(_launch(config, overrides), any_path(workdir))


def plan(config: PathLike | ConfigDict, target: str, /, **overrides: Any) -> dict[str, Any]:
    """What `train` would cost on a target such as "v3-8" or "h100-8", as `plan --json` has it."""
    chosen = find_target(target)
    return plan_run(_launch(config, overrides).fields, chosen)


def inspect(config: PathLike | ConfigDict, /, **overrides: Any) -> Inspection:
    loaded = as_config(_launch(config, overrides).fields)
    return find_task(loaded.task).inspect(loaded)


def _launch(config: PathLike | ConfigDict, overrides: dict[str, Any]) -> Launch:
    fields = flat_fields(load_config(config, **overrides))
    shipped = list_configs()  # Importing them also registers the tasks of other packages.
    recipe = config if isinstance(config, str) and config in shipped else None
    return Launch(fields, recipe, tuple(flatten_overrides(overrides)))
