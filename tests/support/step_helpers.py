"""Single steps of the trainer, without data or a workdir."""

import jax
import numpy as np

import vit_jax
from vit_jax.core.trees import named_leaves
from vit_jax.tasks.classification.task import Classification
from vit_jax.training.config import TrainerConfig, check_config, derive_schedule
from vit_jax.training.fitting import fit
from vit_jax.training.metrics import average
from vit_jax.training.task import create_task

PLAIN = dict(total_steps=10, warmup_steps=0, decay_type="constant", grad_norm_clip=0)


def configure(**fields):
    config = vit_jax.load_config(vit_jax.trainer_config("sum"), **PLAIN | fields)
    check_config(config, TrainerConfig)
    derive_schedule(config)
    return config


def classifier(model, **fields):
    """Fitted, with SGD at a rate of 1, so that a step shows its gradient."""
    fields = PLAIN | dict(optimizer="sgd", base_lr=1.0, dtype="float32", batch=8) | fields
    fields = (
        dict(model={"name": "vit"} | model, num_classes=3, train_size=99, resolution=8) | fields
    )
    config = vit_jax.load_config(Classification.default_config(), **fields)
    return fit(create_task(config, planning=True))


def planned(config, **fields):
    """A shipped recipe, fitted without its data."""
    config = vit_jax.load_config(config, **fields)
    return fit(create_task(config, planning=True))


def one_step(fitted):
    """From random parameters, on a random batch. Gives the variables, and the logged means."""
    stepper, rng = fitted.stepper, np.random.default_rng(0)
    shapes = named_leaves({"params": stepper.abstract_state.model_variables()["params"]})
    start = {name: np.float32(rng.normal(0, 0.3, x.shape)) for name, x in shapes.items()}
    batch = {
        name: rng.integers(most, size=fitted.batch[name].shape, dtype=fitted.batch[name].dtype)
        for name, most in (("input", 256), ("label", 3))
    }
    with jax.set_mesh(stepper.mesh):
        state, means = stepper.step(stepper.create_state(start), batch)
        return jax.device_get(state.model_variables()), average([means])
