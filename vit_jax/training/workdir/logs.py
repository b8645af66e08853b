"""`metrics.jsonl`, TensorBoard events, the progress and users' loggers. Only host 0 writes them."""

import contextlib
import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from ml_collections import ConfigDict

from vit_jax.core.errors import UserError, a_few, printable, reason
from vit_jax.core.log import log
from vit_jax.core.progress import Progress
from vit_jax.data.sources import tfrecord
from vit_jax.io import cloud
from vit_jax.io.files import replace_text, writing_to
from vit_jax.runtime import hosts
from vit_jax.training.workdir.launches import METRICS_FILE, flat_fields
from vit_jax.training.workdir.lock import WorkdirLock
from vit_jax.training.workdir.loggers import Loggers

_FLUSH_SECONDS = 30


def read_metrics(workdir: Path) -> list[dict[str, Any]]:
    """The lines of `metrics.jsonl`, without one that a kill cut short."""
    path = workdir / METRICS_FILE
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return records


def metrics_before(workdir: Path, step: int) -> str:
    """The text of `metrics.jsonl` without that step and the later ones."""
    return "".join(json.dumps(x) + "\n" for x in read_metrics(workdir) if x["step"] < step)


def _indented(text: str) -> str:
    """TensorBoard renders Markdown, in which indented lines stay text."""
    return "\n".join(f"    {printable(line)}" for line in text.split("\n"))


class _GrowingFile:
    """A bucket cannot append, so there the whole file is uploaded again by `flush`."""

    def __init__(self, path: Path, content: str = "") -> None:
        self._path = path
        self._remote = bytearray(content.encode()) if cloud.is_remote(path) else None
        self._flushed = True
        replace_text(path, content)

    def append(self, data: bytes) -> None:
        self._flushed = False
        if self._remote is None:
            with self._path.open("ab") as file:
                file.write(data)
        else:
            self._remote += data

    def flush(self) -> None:
        if self._flushed:
            return
        if self._remote is None:
            with self._path.open("ab") as file:
                os.fsync(file.fileno())
        else:
            cloud.filesystem().pipe_file(str(self._path), bytes(self._remote))
        self._flushed = True


class RunLog:
    """Continues after the step `saved`, if any. Later lines are dropped: their steps run again."""

    def __init__(self, lock: WorkdirLock, saved: int | None, config: ConfigDict, unit: str) -> None:
        from tensorboardX import summary
        from tensorboardX.proto.event_pb2 import SessionLog

        self._lock, self._unit, self._writes = lock, unit, hosts.is_leader()
        self._flushed_at = time.monotonic()
        first = 0 if saved is None else saved + 1
        if self._writes:
            lines = metrics_before(lock.workdir, first)
            fields = flat_fields(config)
            with writing_to(lock.workdir):
                self._metrics = _GrowingFile(lock.workdir / METRICS_FILE, lines)
                name = f"events.out.tfevents.{time.time():.6f}"
                self._events = _GrowingFile(lock.workdir / name)
                self._event(file_version="brain.Event:2")
                # Makes TensorBoard forget the steps that run again.
                self._event(step=first, session_log=SessionLog(status=SessionLog.START))
                plain = {k: x if isinstance(x, int | float) else str(x) for k, x in fields.items()}
                # Only the session's start. TensorBoard then finds the metrics of all runs itself.
                self._event(step=first, summary=summary.hparams(plain, {})[1])
            self._loggers = Loggers(str(lock.workdir), fields)
        self._progress = Progress("Training", config.total_steps, saved or 0)

    def train(self, step: int, values: Mapping[str, float]) -> None:
        self._write(step, "train", values)
        rate = values["examples_per_second"]
        speed = f"{rate:.{0 if rate >= 100 else 2}f} {self._unit}/s"
        self._progress.reach(step, f"loss {values['loss']:.3f}, {speed}")

    def evaluation(self, step: int, values: Mapping[str, Any]) -> None:
        """Of numbers, text, and uint8 pictures [H, W, 3], which only TensorBoard gets."""
        self._write(step, "eval", values)
        self.flush()
        shown = (k for k, v in values.items() if not isinstance(v, str) and not np.ndim(v))
        numbers = a_few((f"{printable(name)} {round(values[name], 4)}" for name in shown), 24)
        texts = (_indented(text) for text in values.values() if isinstance(text, str))
        log.info("\n".join([f"Step {step}: {numbers}", *texts]))

    def flush(self) -> None:
        """Must precede a checkpoint, or a kill could leave a gap before it."""
        if self._writes:
            self._lock.check()
            with writing_to(self._lock.workdir):
                self._metrics.flush()
                self._events.flush()
        self._flushed_at = time.monotonic()

    def _write(self, step: int, group: str, values: Mapping[str, Any]) -> None:
        from tensorboardX import summary

        if not self._writes:
            return
        record: dict[str, float | str | None] = {"step": step}
        with writing_to(self._lock.workdir):
            for name, value in values.items():
                tag = f"{group}/{name}"
                if isinstance(value, str):
                    record[tag] = value
                    self._event(step=step, summary=summary.text(tag, _indented(value)))
                elif np.ndim(value):
                    self._event(step=step, summary=summary.image(tag, value, dataformats="HWC"))
                else:
                    record[tag] = value if math.isfinite(value) else None  # JSON has no NaN.
                    self._event(step=step, summary=summary.scalar(tag, value))
            self._metrics.append((json.dumps(record) + "\n").encode())
        self._loggers.log(step, {name: x for name, x in record.items() if name != "step"})
        if time.monotonic() > self._flushed_at + _FLUSH_SECONDS:
            try:
                self.flush()
            except UserError as error:  # The lines are kept, and the next checkpoint insists.
                if not (error.__cause__ and cloud.is_network_error(error.__cause__)):
                    raise
                log.warning(f"The logs are not uploaded yet: {reason(error.__cause__)}.")

    def _event(self, **fields: Any) -> None:
        # Not through SummaryWriter, whose thread dies on a full disk and leaves the caller waiting.
        from tensorboardX.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), **fields)
        self._events.append(tfrecord.frame(event.SerializeToString()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._progress.close()
        if self._writes:
            self._loggers.close()
        with contextlib.suppress(*((Exception,) if kind else ())):  # The first error says more.
            self.flush()
