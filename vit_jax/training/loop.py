"""The training loop, for every task: pretraining and fine-tuning, fresh or resumed."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from clu import parameter_overview

from vit_jax.data.loader import prefetch
from vit_jax.errors import TrainingDiverged
from vit_jax.files import replace_text
from vit_jax.log import log
from vit_jax.training import checkpoints, sharding
from vit_jax.training import workdir as workdirs
from vit_jax.training.batch_size import fit_batch
from vit_jax.training.config import check_given, derive_schedule
from vit_jax.training.logs import RunLog, read_metrics
from vit_jax.training.metrics import Mean, average
from vit_jax.training.optimizers import learning_rate
from vit_jax.training.step import Stepper, TrainState
from vit_jax.training.task import find_task
from vit_jax.trees import named_leaves


class _NotFinite(Exception):
    pass


def run(launch: workdirs.Launch, workdir: Path) -> dict[str, Any]:
    """Trains until the run is finished, and returns the metrics of its last step."""
    config = workdirs.config_for(workdir, launch)
    check_given(config)
    mesh = sharding.create_mesh(config.mesh.fsdp, config.mesh.model)
    latest = next(iter(checkpoints.list_checkpoints(workdir)), None)
    saved = checkpoints.read_metadata(latest) if latest else {}
    start = saved.get("step", 0)

    task = find_task(config.task)(config, saved.get("meaning"))
    derive_schedule(config)
    stepper = Stepper(task, mesh)
    fit_batch(stepper)
    evaluators = task.evaluators()
    evaluated = any(name.startswith("eval/") for name in _metrics_at(workdir, start))
    owes_evaluation = bool(start and evaluators) and _due(config, "eval", start) and not evaluated
    if start == config.total_steps and not owes_evaluation:
        log.info(f"{workdir} has finished its {start} steps. Nothing to do.")
        return _metrics_at(workdir, start)

    # Every check has passed: from here on the workdir is written to.
    if not latest:
        workdirs.create(workdir, launch, config)
    _describe(stepper, workdir, start)
    if latest:
        state = checkpoints.read_state(latest, stepper.abstract_state)
    else:
        state = stepper.create_state(task.pretrained())
    try:
        _train(stepper, state, evaluators, workdir, owes_evaluation)
    except _NotFinite as cause:
        sound = checkpoints.list_checkpoints(workdir)
        kept = (
            f"The last sound checkpoint is {sound[0]}" if sound else "No checkpoint was saved yet"
        )
        raise TrainingDiverged(
            f"{cause} {kept}. Try a lower base_lr or a longer warm-up, in a new workdir."
        ) from None
    return _metrics_at(workdir, config.total_steps)


def _train(
    stepper: Stepper,
    state: TrainState,
    evaluators: Sequence[Any],
    workdir: Path,
    owes_evaluation: bool,
) -> None:
    task, config, mesh, start = stepper.task, stepper.config, stepper.mesh, int(state.step)
    rate = jax.jit(learning_rate(config))
    with (
        jax.set_mesh(mesh),
        checkpoints.CheckpointWriter(
            workdir, config.keep_checkpoints, config.task, task.metadata()
        ) as writer,
        RunLog(workdir, start, config.total_steps, task.unit) as run_log,
        prefetch(task.batches()[start : config.total_steps]) as batches,
    ):

        def evaluate(step: int, state: TrainState) -> None:
            results = [evaluator(state.variables, mesh) for evaluator in evaluators]
            run_log.evaluation(step, {k: v for each in results for k, v in each.items()})

        if owes_evaluation:
            evaluate(start, state)
        pending: list[dict[str, Mean]] = []  # Still on the device: reading them would wait for it.
        for step, batch in enumerate(batches, start + 1):
            state, means = stepper.step(state, sharding.shard_batch(batch, mesh))
            pending.append(means)
            if step == start + 1:
                clock = time.perf_counter()  # The step is compiled by now.
            if not any(_due(config, event, step) for event in ("log", "checkpoint", "eval")):
                continue

            values = _read_back(pending, step)
            speed = len(pending) * config.batch / (time.perf_counter() - clock)
            run_log.train(
                step, dict(values, learning_rate=float(rate(step - 1)), examples_per_second=speed)
            )
            # Saving comes first, so that a fault in evaluation costs no training.
            if _due(config, "checkpoint", step):
                if not _all_finite(state):
                    raise _NotFinite(
                        f"The weights or the optimizer are not finite after step {step}."
                    )
                writer.save(step, state)
            if evaluators and _due(config, "eval", step):
                evaluate(step, state)
            pending, clock = [], time.perf_counter()


def _due(config: Any, event: str, step: int) -> bool:
    return step % config[f"{event}_every"] == 0 or step == config.total_steps


def _read_back(pending: list[dict[str, Mean]], last_step: int) -> dict[str, float]:
    steps = jax.device_get(pending)
    for step, means in enumerate(steps, last_step - len(steps) + 1):
        for name, what in (("loss", "loss"), ("grad_norm", "gradient")):
            if not math.isfinite(means[name].total):
                raise _NotFinite(f"The {what} is not finite at step {step}.")
    return average(steps)


@jax.jit
def _all_finite(state: TrainState) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()


def _metrics_at(workdir: Path, step: int) -> dict[str, Any]:
    records = [record for record in read_metrics(workdir) if record["step"] == step]
    return {name: value for record in records for name, value in record.items()}


def _describe(stepper: Stepper, workdir: Path, start: int) -> None:
    config, params = stepper.config, stepper.abstract_state.variables["params"]
    overview = parameter_overview.get_parameter_overview(params, include_stats=False)
    replace_text(workdir / "parameters.txt", overview + "\n")
    sizes = {name: leaf.size for name, leaf in named_leaves(params).items()}
    trained = sum(sizes[name] for name in stepper.trainable)
    parts = f" in {config.accum_steps} parts" if config.accum_steps > 1 else ""
    log.info(
        f"Training {trained:,} of {sum(sizes.values()):,} parameters for "
        f"{config.total_steps:,} steps of batch {config.batch}{parts}, in {config.dtype} on "
        f"{jax.device_count()} x {jax.devices()[0].device_kind}."
        + (f" Resuming after step {start}." if start else "")
    )
