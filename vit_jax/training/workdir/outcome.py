"""What a finished run reports: the metrics of its model, beside those of its start."""

from pathlib import Path
from typing import Any

from vit_jax.core.log import log
from vit_jax.training.task import Task
from vit_jax.training.workdir.logs import read_metrics
from vit_jax.weights import checkpoints


def counts_its_start(task: Task) -> bool:
    """Whether step 0 is saved and evaluated."""
    return bool(task.config.use_best or task.warm_start())


def report(task: Task, workdir: Path) -> dict[str, Any]:
    """The last step's metrics; with `use_best`, the `eval/` ones are those of `best_step`."""
    config, records = task.config, read_metrics(workdir)

    def at(step: int, group: str, renamed: str | None = None) -> dict[str, Any]:
        return {
            (renamed or group) + name.removeprefix(group): value
            for record in records
            for name, value in record.items()
            if record["step"] == step and name.startswith(group)
        }

    saved = (int(each.name) for each in checkpoints.list_checkpoints(workdir))
    last = max(saved, default=config.total_steps)  # It is less if patience has ended the run.
    kept = int(checkpoints.by_preference(workdir)[0].name) if config.use_best else last
    result = {"step": last, **at(last, "train/"), **at(kept, "eval/")}
    result |= {"best_step": kept} if config.use_best else {}
    if last and counts_its_start(task):
        result |= at(0, "eval/", f"{task.start_name}/")
        _compare(result, task, kept)
    return result


def _compare(result: dict[str, Any], task: Task, kept: int) -> None:
    metric, start = (task.config.best_metric or "").removeprefix("-"), task.start_name
    score, first = result.get(f"eval/{metric}"), result.get(f"{start}/{metric}")
    if score is None or first is None:
        return
    if kept:
        log.info(
            f"The model is that of step {kept}: {metric} {score:.4f}; the {start} has {first:.4f}."
        )
    else:
        log.info(
            f"No step did as well as the {start}, which so is the model: {metric} {first:.4f}."
        )
