"""Checks that run the trainer itself, on a tiny model."""

import contextlib
import tempfile
import uuid
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh

from vit_jax.api.configs import load_config
from vit_jax.api.doctor.computing import Failed, relative_gap
from vit_jax.api.launching import train
from vit_jax.core.trees import named_leaves
from vit_jax.io.files import PathLike, any_path
from vit_jax.runtime import hosts, meshes
from vit_jax.training.fitting import fit
from vit_jax.training.step import Stepper
from vit_jax.training.task import create_task
from vit_jax.weights import checkpoints

_RECIPE = "pretrain:digits"
_TINY = dict(model=dict(depth=1, patch_size=2), total_steps=2, warmup_steps=0)
_TOLERANCE = 1e-3  # Of the update. Another order of the sums gives about 1e-6.


def sharded_step() -> str:
    """All devices in two parts of a batch, against one device that takes it whole."""
    shared = _stepper(accum_steps=2, mesh=dict(fsdp=1 if jax.device_count() % 2 else 2))
    one = Mesh(np.reshape(jax.local_devices()[:1], (1, 1, 1)), meshes.AXES)
    alone = Stepper(_stepper(accum_steps=1).task, one)
    gap = relative_gap(_update(shared), _update(alone))
    detail = f"On {meshes.describe(shared.mesh)}, in two parts, it is off by {gap:.1g}"
    if not gap <= _TOLERANCE:
        raise Failed(f"{detail} from one device's.")
    return f"{detail} from one device's"


def _stepper(**fields: Any) -> Stepper:
    sizes = dict(batch=4 * jax.device_count(), num_classes=10, train_size=1000, resolution=8)
    plain = dict(optimizer="sgd", base_lr=1.0, dtype="float32")
    config = load_config(_RECIPE, **_TINY | sizes | plain | fields)
    return fit(create_task(config, planning=True)).stepper


def _update(stepper: Stepper) -> np.ndarray:
    """The change of all weights in one step. They start random, since a zero head stops it."""
    rng, rows = np.random.default_rng(0), stepper.config.batch
    shapes = named_leaves(stepper.abstract_state.variables)
    start = {name: rng.standard_normal(x.shape, np.float32) / 8 for name, x in shapes.items()}
    batch = {
        name: rng.integers(10 if name == "label" else 256, size=(rows, *x.shape[1:]), dtype=x.dtype)
        for name, x in stepper.task.largest_batch().items()
    }
    with jax.set_mesh(stepper.mesh):
        placed = meshes.place(batch, meshes.batch_sharding(stepper.mesh))
        state, _ = stepper.step(stepper.create_state(start), placed)
    after = named_leaves(state.variables)
    return np.concatenate([(hosts.whole(after[name]) - x).ravel() for name, x in start.items()])


def saving(parent: PathLike | None) -> str:
    """Trains in a new folder of `parent`, resumes there, and deletes it."""
    if parent is None and jax.process_count() > 1:
        raise Failed("On several hosts, give --workdir: a folder that all of them share.")
    folder = any_path(parent or tempfile.gettempdir())
    workdir = folder / hosts.on_leader(lambda: f"vit-jax-doctor-{uuid.uuid4().hex}")
    try:
        for _ in range(2):  # The second launch restores the whole state, and checks its sums.
            train(_RECIPE, workdir, **_TINY, batch=4 * jax.device_count())
        steps = [each.name for each in checkpoints.list_checkpoints(workdir)]
    finally:
        with contextlib.suppress(OSError):
            hosts.on_leader(epath.Path(workdir).rmtree)
    if steps[:1] != [str(_TINY["total_steps"])]:
        raise Failed("The checkpoint of the last step is missing.")
    where = "a bucket" if "://" in str(folder) else "a folder"
    return f"Trained two steps in {where}, saved them, and read them back"
