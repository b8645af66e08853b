"""`train`, `plan` and `inspect`: they take the same config."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from vit_jax.api.configs import flatten_overrides, list_configs, load_config
from vit_jax.data.summary import Inspection
from vit_jax.io.files import PathLike, any_path
from vit_jax.runtime import hosts
from vit_jax.runtime.compiling import keep_compiled
from vit_jax.tasks.common.task import tasks_with_recipes
from vit_jax.training.planning import find_target, plan_run
from vit_jax.training.run import run
from vit_jax.training.task import TASKS
from vit_jax.training.workdir.launches import Launch, as_config, flat_fields


def train(config: PathLike | ConfigDict, workdir: PathLike, /, **overrides: Any) -> dict[str, Any]:
    """Trains, or resumes if `workdir` holds this run, and returns the metrics of its model.

    `config` and `overrides` are as for `load_config`. On a TPU slice or under Slurm it joins the
    other hosts, unless jax has been used already.
    """
    hosts.connect()
    keep_compiled()
    overrides = flatten_overrides(overrides)
    fields = flat_fields(load_config(config, **overrides))
    recipe = config if isinstance(config, str) and config in list_configs() else None
    return run(Launch(fields, recipe, tuple(overrides)), any_path(workdir))


def plan(config: PathLike | ConfigDict, target: str, /, **overrides: Any) -> dict[str, Any]:
    """What `train` would cost on a target such as "v3-8" or "h100-8", as `plan --json` has it."""
    chosen, loaded = find_target(target), load_config(config, **overrides)
    return plan_run(flat_fields(loaded), chosen)


def inspect(config: PathLike | ConfigDict, /, **overrides: Any) -> Inspection:
    loaded = as_config(flat_fields(load_config(config, **overrides)))
    return TASKS.find(loaded.task).inspect(loaded)


def usual_recipe(package: str, dataset: str, fields: Mapping[str, Any]) -> str:
    """That of the package's task which suits the data best. `fields` are those the user has set."""
    tasks = [task for task in tasks_with_recipes() if task.__module__.startswith(f"{package}.")]
    return max(tasks, key=lambda task: task.suits(dataset, fields)).recipe
