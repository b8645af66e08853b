"""The state that a launch begins with: resumed, branched from another run, or new."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from vit_jax.core.errors import UserError
from vit_jax.core.log import log
from vit_jax.io.files import absolute, any_path, replace_text, writing_to
from vit_jax.runtime import hosts
from vit_jax.training.fitting import fit
from vit_jax.training.optim.optimizers import learning_rate
from vit_jax.training.step import Stepper, TrainState
from vit_jax.training.task import TASKS, Task, create_task
from vit_jax.training.workdir import launches, recovery
from vit_jax.training.workdir.lock import WorkdirLock
from vit_jax.training.workdir.logs import metrics_before
from vit_jax.training.workdir.saving import CheckpointWriter
from vit_jax.weights import checkpoints, checksums


def resume(launch: launches.Launch, lock: WorkdirLock) -> tuple[Stepper, TrainState] | None:
    """None if there is no checkpoint to go on from."""

    def claim() -> dict[str, Any] | None:
        if (stored := launches.read_run(lock.workdir, launch)) is not None:
            lock.acquire()
        return stored

    if (stored := hosts.on_leader(claim)) is None:
        return None
    fields = _resumed_fields(stored, launch)
    hosts.everywhere(lambda: launches.check_visible(lock.workdir))
    steppers: list[Stepper] = []

    def restore(checkpoint: Path) -> tuple[Stepper, TrainState]:
        saved = hosts.everywhere(
            lambda: checkpoints.read_metadata(checkpoint), checkpoints.DamagedCheckpoint
        )
        if not steppers:
            steppers.append(_prepare(fields, saved["meaning"]))
        return steppers[0], recovery.read_state(checkpoint, steppers[0].abstract_state)

    if not (resumed := recovery.resume(lock.workdir, stored["checkpoint_every"], restore)):
        return None
    config = resumed[0].config
    if (steps := hosts.on_leader(lambda: launches.lengthen(lock.workdir, config))) is not None:
        change = _rate_change(fields | {"total_steps": steps}, config, int(resumed[1].step))
        log.info(
            f"The run grows from {steps:,} to {config.total_steps:,} steps. It now follows the "
            f"{config.decay_type} schedule of the longer run, and {change}."
        )
    return resumed


def branch(launch: launches.Launch, lock: WorkdirLock) -> tuple[Stepper, TrainState]:
    """Begins the workdir with the whole state of another run's checkpoint."""
    source = launch.fields["branch_from"]
    checkpoint = hosts.everywhere(lambda: checkpoints.find_checkpoints(source)[0])
    parent = any_path(absolute(checkpoint)).parent.parent
    if (stored := hosts.on_leader(lambda: launches.read_parent(parent, launch))) is None:
        raise UserError(f"branch_from takes a checkpoint in its workdir, unlike {source}.")
    fields = _resumed_fields(stored, launch)
    saved = hosts.everywhere(lambda: checkpoints.read_metadata(checkpoint))
    stepper = _prepare(fields | {x: launch.fields[x] for x in launches.SCHEDULE}, saved["meaning"])
    config, step = stepper.config, saved["step"]
    if config.total_steps <= step:
        raise UserError(
            f"{checkpoint} is at step {step:,}, so a branch of it needs more total_steps than that."
        )
    state = recovery.read_state(checkpoint, stepper.abstract_state)

    def create() -> None:
        lock.acquire()
        launches.create(lock.workdir, launch, config)
        with writing_to(lock.workdir):
            replace_text(lock.workdir / launches.METRICS_FILE, metrics_before(parent, step + 1))

    hosts.on_leader(create)
    hosts.everywhere(lambda: launches.check_visible(lock.workdir))
    with jax.set_mesh(stepper.mesh), CheckpointWriter(lock, stepper, None) as writer:
        writer.save(step, state)
        hosts.everywhere(writer.wait)
    log.info(f"The run branches from {checkpoint}, and {_rate_change(fields, config, step)}.")
    return stepper, state


def _resumed_fields(stored: Mapping[str, Any], launch: launches.Launch) -> dict[str, Any]:
    task = hosts.everywhere(lambda: TASKS.find(stored["task"]))
    return launches.resumed_fields(stored, launch, launches.flat_fields(task.default_config()))


def _rate_change(before: Mapping[str, Any], config: ConfigDict, step: int) -> str:
    old = float(learning_rate(launches.as_config(before))(max(step - 1, 0)))
    new = float(learning_rate(config)(step))
    return f"after step {step:,} its learning rate goes from {old:.3g} to {new:.3g}"


def start(launch: launches.Launch, lock: WorkdirLock) -> tuple[Stepper, TrainState]:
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
