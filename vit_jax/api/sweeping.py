"""`sweep`: trains every combination of some fields' values, and picks the best by validation."""

import hashlib
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jax
from ml_collections import ConfigDict

from vit_jax.api.configs import flatten_overrides, load_config
from vit_jax.api.launching import train
from vit_jax.core.errors import TrainingDiverged, UserError
from vit_jax.core.log import log
from vit_jax.data.dataset import can_choose_by
from vit_jax.io.files import PathLike, any_path
from vit_jax.runtime import hosts
from vit_jax.training.config import check_config
from vit_jax.training.loop import score
from vit_jax.training.task import TASKS
from vit_jax.training.workdir.launches import as_config, flat_fields
from vit_jax.weights.checkpoints import CONFIG_FILE

_OF_THE_SCORE = ("dataset", "eval_split", "eval_examples", "best_metric", "use_best", "columns.")
_LONGEST_NAME = 120


def sweep(
    config: PathLike | ConfigDict,
    workdir: PathLike,
    grid: Mapping[str, Sequence[Any]],
    /,
    **overrides: Any,
) -> dict[str, Any]:
    """Trains one run for each combination in `grid`. The same call again resumes.

    Gives the `metric`, the workdir of the `best` run, and the `trials`. Each has its `workdir`, its
    `fields` and its `score`, which is None if it `diverged`.

    Args:
      config: as for `train`.
      workdir: a folder, in which each trial gets a workdir that is named after its values.
      grid: the values to try for each field, as in `{"base_lr": [1e-4, 3e-4]}`.
      **overrides: for all trials.
    """
    hosts.connect()
    # With `use_best` a run evaluates on validation data, also where the data has a test split.
    shared, folder = {"use_best": True} | flatten_overrides(overrides), any_path(workdir)
    if (folder / CONFIG_FILE).exists():
        raise UserError(f"{folder} holds a single run. Give the sweep a folder of its own.")
    planned = _plan(config, _combinations(grid, shared), shared)
    trials, ranks, metric = [], [], None
    for number, (name, fields) in enumerate(planned.items(), 1):
        log.info(f"Trial {number} of {len(planned)}: {name}")
        trial: dict[str, Any] = dict(workdir=str(folder / name), fields=fields)
        try:
            result = train(config, folder / name, **shared | fields)
        except TrainingDiverged as error:
            log.warning(f"{error} The sweep goes on with the other trials.")
            trials.append(trial | dict(score=None, diverged=True))
            continue
        finally:
            jax.clear_caches()  # Or each trial's compiled step would stay in memory.
        resolved = _resolved(folder / name)
        if math.isnan(rank := score(resolved, result, "eval/")):
            raise UserError(
                f"A sweep chooses by best_metric ({resolved.best_metric!r}), which the evaluation "
                f"of {folder / name} does not give. Set it to one of that run's eval/ values."
            )
        metric = resolved.best_metric.removeprefix("-")
        trials.append(trial | dict(score=result[f"eval/{metric}"], diverged=False))
        ranks.append((rank, trial["workdir"]))
    if not ranks:
        raise TrainingDiverged("Every trial diverged. Try lower values of base_lr.")
    return dict(metric=metric, best=max(ranks, key=lambda each: each[0])[1], trials=trials)


def _combinations(grid: Mapping[str, Sequence[Any]], shared: Mapping[str, Any]) -> list[Any]:
    if not isinstance(grid, Mapping) or not grid:
        raise UserError("A sweep needs a grid, as in --grid base_lr=1e-4,3e-4.")
    for field, values in grid.items():
        if not isinstance(values, list | tuple) or not values:
            raise UserError(f"The grid needs a list of values for {field}, not {values!r}.")
        if field.startswith(_OF_THE_SCORE):
            raise UserError(f"Trials that differ in {field} have scores that cannot be compared.")
        if field in shared:
            raise UserError(f"{field} is both in the grid and set for all trials. Drop one.")
    fields = sorted(grid)
    every = itertools.product(*(grid[field] for field in fields))
    return [dict(zip(fields, values, strict=True)) for values in every]


def _plan(
    config: PathLike | ConfigDict, combinations: Sequence[Any], shared: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Each trial's fields by its name. It checks them all, so that none fails hours later."""
    planned = {}
    for given in combinations:
        flat = flat_fields(load_config(config, **shared | given))
        check_config(loaded := as_config(flat), TASKS.find(flat.get("task", "")).Config)
        _check_validates(loaded)
        fields = {field: flat[field] for field in given}  # So that 1e-3 and 0.001 are one trial.
        name = ",".join(f"{field}={quote(str(x), safe='')}" for field, x in fields.items())
        if len(name) > _LONGEST_NAME:
            name = f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        planned[name] = fields
    return planned


def _resolved(workdir: Path) -> ConfigDict:
    config = load_config(str(workdir / CONFIG_FILE))
    _check_validates(config)
    return config


def _check_validates(config: ConfigDict) -> None:
    if not can_choose_by(split := config.get("eval_split") or "val"):
        raise UserError(
            f"A sweep picks by validation data. Picking by the split {split!r} would flatter its "
            "score. Set eval_split=holdout, or eval_split=val if the data has that."
        )
