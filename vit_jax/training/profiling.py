"""How well a run uses its devices: the share of their peak, and a profiler's trace."""

import functools
import tempfile
import time
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp

from vit_jax.core.log import log
from vit_jax.data.loader import Batch
from vit_jax.io.files import writing_to
from vit_jax.runtime.hardware import GENERATIONS
from vit_jax.training.step import Stepper

_UNTRACED_STEPS = 3  # They compile, and fill the loader's queue.
_TPU_KINDS = {"v2": "v2", "v3": "v3", "v4": "v4", "v5 lite": "v5e", "v5": "v5p", "v6 lite": "v6e"}


class Utilisation:
    """Counts the useful work of the steps, as `plan` does."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._peak = stepper, peak_flops(stepper.config.dtype)
        self._macs: dict[str, int] = {}  # By the shapes of the batch.
        self._total = 0

    def add(self, batch: Batch) -> None:
        shapes = str(jax.tree.map(jnp.shape, batch))
        if shapes not in self._macs:
            self._macs[shapes] = self._stepper.useful_macs(batch)
        self._total += self._macs[shapes]

    def take(self, seconds: float) -> float:
        """The share of the peak, if the steps since the last call took `seconds`."""
        total, self._total = self._total, 0
        return 2 * total / seconds / self._peak


@functools.cache
def peak_flops(dtype: str) -> float:
    """Of all devices: a TPU's published rate, and for any other that of a large product."""
    device = jax.local_devices()[0]
    kind = device.device_kind.removeprefix("TPU ")
    if device.platform == "tpu" and (facts := GENERATIONS.get(_TPU_KINDS.get(kind, kind))):
        return facts.hertz * facts.flops_per_cycle * jax.device_count()
    on_cpu = device.platform == "cpu"
    side, seconds = 1024 if on_cpu else 8192, []
    with jax.set_mesh(None):
        matrix = jnp.ones((side, side), dtype, device=device)
        for _ in range(4):
            began = time.perf_counter()
            (matrix @ matrix).block_until_ready()
            seconds.append(time.perf_counter() - began)
    # The CPU devices of one host share its cores.
    return 2 * side**3 / min(seconds) * (jax.process_count() if on_cpu else jax.device_count())


class Trace:
    """Records `steps` steps of a launch, after its first few, where TensorBoard finds them."""

    def __init__(self, workdir: Path, steps: int) -> None:
        self._workdir, self._steps = workdir, steps
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def after_step(self, count: int, result: object) -> None:
        """`count` steps of this launch are under way, and `result` is the last one's."""
        if self._steps and count in (_UNTRACED_STEPS, _UNTRACED_STEPS + self._steps):
            jax.block_until_ready(result)
            if self._folder:
                self._finish()
            else:
                self._folder = tempfile.TemporaryDirectory()  # The profiler cannot write to gs://.
                options = jax.profiler.ProfileOptions()
                options.python_tracer_level = 0  # It would slow the loader.
                jax.profiler.start_trace(self._folder.name, profiler_options=options)

    def _finish(self) -> None:
        folder, self._folder = self._folder, None
        if folder is None:
            return
        with folder, writing_to(self._workdir):
            jax.profiler.stop_trace()
            for file in filter(Path.is_file, Path(folder.name).rglob("*")):
                target = self._workdir / str(file.relative_to(folder.name))
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(file.read_bytes())
        log.info(f"The trace is in {self._workdir / 'plugins/profile'}.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._finish()
