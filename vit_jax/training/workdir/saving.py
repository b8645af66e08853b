"""Writes checkpoints in the background, and keeps the newest few and the best."""

import contextlib
import math
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import orbax.checkpoint as ocp
from etils import epath

from vit_jax.core.errors import TrainingDiverged
from vit_jax.core.trees import named_leaves
from vit_jax.io.files import absolute, replace_text, writing_to
from vit_jax.runtime import hosts
from vit_jax.training.stacking import unstack_named
from vit_jax.training.step import Stepper, TrainState
from vit_jax.training.workdir import recovery
from vit_jax.training.workdir.lock import WorkdirLock
from vit_jax.weights import checkpoints, checksums


class CheckpointWriter:
    """All hosts must use it alike. Leaving the context waits for the last save.

    Attributes:
      latest: the step that was last saved, or resumed from; None if there is none.
    """

    def __init__(self, lock: WorkdirLock, stepper: Stepper, latest: int | None) -> None:
        self.latest, config = latest, stepper.config
        self._lock, self._workdir, self._keep = lock, lock.workdir, config.keep_checkpoints
        self._metadata = dict(task=config.task, meaning=stepper.task.metadata())
        self._saved_once = sorted(stepper.saved_once)
        self._listed_once: dict[str, Any] = {}
        self._best: tuple[float, int] | None = None
        self._orbax = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoints")
        self._background: list[Future[None]] = []

    def save(self, step: int, state: TrainState, *, extra: bool = False) -> None:
        """Returns once the state is copied off the devices. A step is saved only once.

        An `extra` one does not count towards `keep_checkpoints`. It stays while it is the best or
        the very newest.
        """
        if step == self.latest:
            return
        items = {
            item: unstack_named(named_leaves(getattr(state, item))) for item in checkpoints.ITEMS
        }
        frozen = {name: items["variables"].pop(name) for name in self._saved_once}
        listed = {item: _list_arrays(arrays, step) for item, arrays in items.items()}
        if frozen:
            self._listed_once = self._listed_once or _list_arrays(frozen, step)
            listed[checkpoints.FROZEN] = self._listed_once
        metadata = checkpoints.seal(
            {**self._metadata, "step": step, "arrays": listed, "as_best": extra}
        )
        checkpoint = self._workdir / checkpoints.FOLDER / str(step)
        hosts.everywhere(self.wait)
        hosts.on_leader(lambda: self._begin(checkpoint))
        if frozen and self.latest is None:
            self._save_frozen(checkpoint.parent / checkpoints.FROZEN, frozen)
        args = {item: ocp.args.PyTreeSave(arrays) for item, arrays in items.items()}
        with writing_to(checkpoint, Exception):
            # orbax needs an absolute path, and says so only after `save` has returned.
            self._orbax.save(
                absolute(checkpoint),
                args=ocp.args.Composite(metadata=ocp.args.JsonSave(metadata), **args),
            )
        self.latest = step
        self._background.append(self._thread.submit(self._finish, checkpoint, self._best))

    def is_best(self, step: int, score: float) -> bool:
        """Whether no earlier step scored higher. If so, that step is kept once it is saved."""
        if not math.isfinite(score) or (self._best and (score, step) < self._best):
            return False
        self._best = (score, step)
        return True

    def tidy(self) -> None:
        """Names the best checkpoint, which must be saved by now, and deletes what is not kept."""
        self._background.append(self._thread.submit(self._prune, self._best))

    def check(self) -> None:
        """Raises the error of a save that has failed, without waiting for one that goes on."""
        while self._background and self._background[0].done():
            self._background.pop(0).result()

    def wait(self) -> None:
        while self._background:
            self._background.pop(0).result()

    def _begin(self, checkpoint: Path) -> None:
        self._lock.check()
        with writing_to(checkpoint):
            checkpoint.parent.mkdir(exist_ok=True)
            checkpoints.marker(checkpoint).write_bytes(b"")

    def _save_frozen(self, folder: Path, arrays: Mapping[str, Any]) -> None:
        """Before the first checkpoint, so what it replaces is what a kill left."""
        args = ocp.args.Composite(**{checkpoints.FROZEN: ocp.args.PyTreeSave(arrays)})
        with writing_to(folder, Exception):
            self._orbax.save(absolute(folder), args=args, force=True)
            self._orbax.wait_until_finished()

    def _finish(self, checkpoint: Path, best: tuple[float, int] | None) -> None:
        with writing_to(checkpoint, Exception):
            self._orbax.wait_until_finished()
            if hosts.is_leader():
                checkpoints.marker(checkpoint).unlink()
        self._prune(best)

    def _prune(self, best: tuple[float, int] | None) -> None:
        if not hosts.is_leader():
            return
        self._lock.check()
        with writing_to(self._workdir):
            found, regular = {}, []
            for checkpoint in checkpoints.list_checkpoints(self._workdir):
                try:
                    if not checkpoints.read_metadata(checkpoint)["as_best"]:
                        regular.append(int(checkpoint.name))
                    found[int(checkpoint.name)] = checkpoint
                except checkpoints.DamagedCheckpoint as error:
                    recovery.set_aside(self._workdir, {checkpoint: str(error)})
            pointer = self._workdir / checkpoints.BEST_FILE
            if best and best[1] in found and checkpoints.follow_best(pointer) != found[best[1]]:
                replace_text(pointer, f"{checkpoints.FOLDER}/{best[1]}\n")
            elif not best and pointer.is_file():
                pointer.unlink()
            # By the file, so that the best before stays if the save of a better one has failed.
            kept = {found[step] for step in (*regular[: self._keep], *list(found)[:1])}
            for checkpoint in set(found.values()) - kept - {checkpoints.follow_best(pointer)}:
                checkpoints.marker(checkpoint).write_bytes(b"")
            delete_partial(self._workdir)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.wait()
        finally:
            self._thread.shutdown()
            with contextlib.suppress(Exception):  # It would only repeat the error of a save.
                self._orbax.close()
            if hosts.is_leader():
                with contextlib.suppress(Exception):  # Gives a full disk its space back.
                    self._lock.check()
                    delete_partial(self._workdir)


def delete_partial(workdir: Path) -> None:
    """Deletes the checkpoints that are marked as not whole, and what orbax left of a save."""
    folder = workdir / checkpoints.FOLDER
    paths = {path.name: path for path in folder.iterdir()} if folder.is_dir() else {}
    for name, path in paths.items():
        marked = name.isdecimal() and checkpoints.marker(path).name in paths
        if marked or ocp.utils.TMP_DIR_SUFFIX in name:
            epath.Path(path).rmtree()
    for name, path in paths.items():
        step = name.partition(".")[0]
        if step.isdecimal() and path == checkpoints.marker(folder / step):
            path.unlink()


def _list_arrays(arrays: Mapping[str, Any], step: int) -> dict[str, Any]:
    summaries = checksums.summarise(arrays)
    if not all(each.finite for each in summaries.values()):
        raise TrainingDiverged(f"The weights or the optimizer are not finite after step {step}.")
    return {
        name: {**checkpoints.describe(array), "checksum": summaries[name].checksum}
        for name, array in arrays.items()
    }
