"""One launch of a run: checks all input, takes the workdir, restores the state, starts the loop."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from clu import parameter_overview
from ml_collections import ConfigDict

from vit_jax.core.errors import TrainingDiverged, UserError
from vit_jax.core.log import log
from vit_jax.core.trees import named_leaves
from vit_jax.data.unreadable import tolerating
from vit_jax.io.files import replace_text, writing_to
from vit_jax.runtime import hosts, meshes
from vit_jax.training import stopping
from vit_jax.training.fitting import fit
from vit_jax.training.loop import Loop, is_due, score
from vit_jax.training.profiling import Trace
from vit_jax.training.step import Stepper, TrainState
from vit_jax.training.task import TASKS, Task, create_task
from vit_jax.training.workdir import launches, outcome, recovery
from vit_jax.training.workdir.lock import WorkdirLock
from vit_jax.training.workdir.logs import RunLog, read_metrics
from vit_jax.training.workdir.saving import CheckpointWriter
from vit_jax.weights import checkpoints, checksums


def run(launch: launches.Launch, workdir: Path) -> dict[str, Any]:
    """Trains until the run is finished, and returns the metrics of the model that it leaves."""
    with WorkdirLock(workdir) as lock, tolerating(launch.fields.get("max_unreadable", 0)):
        resumed = _resume(launch, lock)
        stepper, state = resumed or _start(launch, lock)
        try:
            _train(stepper, state, lock, int(state.step) if resumed else None)
        except TrainingDiverged as cause:
            sound = checkpoints.list_checkpoints(workdir)
            kept = f"The last sound checkpoint is {sound[0]}" if sound else None
            raise TrainingDiverged(
                f"{cause} {kept or 'No checkpoint was saved yet'}. Try a lower base_lr or a longer "
                "warm-up, in a new workdir."
            ) from None
        return hosts.on_leader(lambda: outcome.report(stepper.task, workdir))


def _resume(launch: launches.Launch, lock: WorkdirLock) -> tuple[Stepper, TrainState] | None:
    """None if there is no checkpoint to go on from."""

    def claim() -> dict[str, Any] | None:
        if (stored := launches.read_run(lock.workdir, launch)) is not None:
            lock.acquire()
        return stored

    if (stored := hosts.on_leader(claim)) is None:
        return None
    task = hosts.everywhere(lambda: TASKS.find(stored["task"]))
    defaults = launches.flat_fields(task.default_config())
    fields = launches.resumed_fields(stored, launch, defaults)
    hosts.everywhere(lambda: launches.check_visible(lock.workdir))
    steppers: list[Stepper] = []

    def restore(checkpoint: Path) -> tuple[Stepper, TrainState]:
        saved = hosts.everywhere(
            lambda: checkpoints.read_metadata(checkpoint), checkpoints.DamagedCheckpoint
        )
        if not steppers:
            steppers.append(_prepare(fields, saved["meaning"]))
        return steppers[0], recovery.read_state(checkpoint, steppers[0].abstract_state)

    return recovery.resume(lock.workdir, stored["checkpoint_every"], restore)


def _start(launch: launches.Launch, lock: WorkdirLock) -> tuple[Stepper, TrainState]:
    """Until its first checkpoint a run starts afresh, and so sees data that has been mended."""
    stepper = _prepare(launch.fields, None)

    def create() -> None:
        lock.acquire()
        launches.create(lock.workdir, launch, stepper.config)

    # Every check has passed: only now is a new workdir written.
    hosts.on_leader(create)
    hosts.everywhere(lambda: launches.check_visible(lock.workdir))
    state = stepper.create_state(stepper.task.pretrained())
    if warm_start := stepper.task.warm_start():
        arrays = warm_start(state.model_variables(), stepper.mesh)
        stepper = Stepper(stepper.task, stepper.mesh)  # With the rates as they now are.
        hosts.on_leader(lambda: launches.create(lock.workdir, launch, stepper.config))
        state = stepper.restart(state, arrays)
    return stepper, state


def _prepare(fields: Mapping[str, Any], saved: Mapping[str, Any] | None) -> Stepper:
    config = launches.as_config(fields)
    task = hosts.everywhere(lambda: create_task(config, saved))
    if jax.process_count() > 1:
        _check_hosts_agree(task)
    stepper = fit(task).stepper
    if not (config.total_steps or task.warm_start()):
        raise UserError("total_steps must be at least 1, or this run would learn nothing.")
    if not saved:
        with jax.set_mesh(stepper.mesh):  # Shows a fault in the data before the workdir is written.
            hosts.everywhere(lambda: task.batches()[0])
    return stepper


def _check_hosts_agree(task: Task) -> None:
    own = launches.flat_fields(task.config) | {"the data": checksums.of_json(task.metadata())}
    own.pop("dataset", None)  # Each may keep its copy in another place.
    hosts.check_same(own)


def _train(stepper: Stepper, state: TrainState, lock: WorkdirLock, saved: int | None) -> None:
    """`saved` is the step of the checkpoint that `state` was read from, if it was."""
    task, config, workdir, start = stepper.task, stepper.config, lock.workdir, saved or 0
    evaluators = hosts.everywhere(task.evaluators)
    if evaluators and task.seen:
        evaluators = [*evaluators, lambda *_: {"seen": task.seen}]
    hosts.check_same({"the evaluation data": [getattr(e, "identity", None) for e in evaluators]})
    scores = hosts.on_leader(lambda: _earlier_scores(workdir, config))
    if saved is None:
        keep_first = outcome.counts_its_start(task)
    else:  # A kill may have come between the step's checkpoint and its evaluation.
        keep_first = bool(evaluators) and is_due(config, "eval", start)
        keep_first &= all(step != start for step, _ in scores)
    with (
        stopping.deferring_signals(),
        jax.set_mesh(stepper.mesh),
        CheckpointWriter(lock, config, task.metadata(), saved) as writer,
    ):
        for step, earlier in scores:
            writer.is_best(step, earlier)
        writer.tidy()  # What a kill left undone. It comes first, since it may free a full disk.
        hosts.everywhere(writer.wait)
        if start == config.total_steps and not keep_first:
            log.info(f"{workdir} has finished its {start} steps. Nothing to do.")
            return
        hosts.on_leader(lambda: _describe(stepper, workdir, start))
        with (
            hosts.everywhere(lambda: RunLog(lock, saved, config.total_steps, task.unit)) as logs,
            Trace(workdir, config.profile_steps) as trace,
        ):
            Loop(stepper, state, evaluators, writer, logs, trace).run(keep_first)


def _earlier_scores(workdir: Path, config: ConfigDict) -> list[tuple[int, float]]:
    """Of the evaluated steps that still have a checkpoint."""
    saved = {int(each.name) for each in checkpoints.list_checkpoints(workdir)}
    return [
        (record["step"], score(config, record, "eval/"))
        for record in read_metrics(workdir)
        if record["step"] in saved and not any(name.startswith("train/") for name in record)
    ]


def _describe(stepper: Stepper, workdir: Path, start: int) -> None:
    config, params = stepper.config, stepper.abstract_state.model_variables()["params"]
    overview = parameter_overview.get_parameter_overview(params, include_stats=False)
    with writing_to(workdir):
        replace_text(workdir / launches.PARAMETERS_FILE, overview + "\n")
    if not config.total_steps:
        return
    held = named_leaves(stepper.abstract_state.variables["params"])
    sizes = {name: leaf.size for name, leaf in held.items()}
    trained = sum(sizes[name] for name in stepper.trainable)
    parts = f" in {config.accum_steps} parts" if config.accum_steps > 1 else ""
    where = f" on {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    if stepper.mesh.shape["data"] < stepper.mesh.size:
        where += f" ({meshes.describe(stepper.mesh)})"
    log.info(
        f"Training {trained:,} of {sum(sizes.values()):,} parameters for "
        f"{config.total_steps:,} steps of batch {config.batch}{parts}, at a peak rate of "
        f"{config.base_lr:.2g}, in {config.dtype} on "
        f"{jax.device_count()} x {jax.devices()[0].device_kind}{where}."
        + (f" Resuming after step {start}." if start else "")
    )
