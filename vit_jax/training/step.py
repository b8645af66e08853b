"""The training state, and the one compiled step that advances it."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables, named_leaves, replace_leaves
from vit_jax.data.loader import Batch
from vit_jax.layers import low_rank
from vit_jax.layers.intermediates import SOWN
from vit_jax.runtime import meshes
from vit_jax.runtime.compiling import device_options, large_step_options
from vit_jax.runtime.precision import true_float32
from vit_jax.training import lora, sharding, stacking
from vit_jax.training.learner import Learner
from vit_jax.training.metrics import Mean
from vit_jax.training.optim import averaging
from vit_jax.training.optim.optimizers import BUILT_IN
from vit_jax.training.task import Task

_INIT_STREAM, _STEP_STREAM, _BATCH_STREAM, _LORA_STREAM = 0, 1, 2, 3
_LARGE_MODEL = 10_000_000  # Parameters.


@flax.struct.dataclass
class TrainState:
    step: jax.Array  # Steps finished.
    variables: Variables  # With `model.scan`, as `stacking` leaves them. With LoRA's adapters.
    optimizer: dict[str, optax.OptState]  # By stage; with several objectives, by those first.

    def model_variables(self) -> Variables:
        """As the model takes them."""
        return low_rank.merged(stacking.unstacked(self.variables), lora.summed_in_place)


class Stepper:
    """Creates and advances a task's state on a mesh. Constructing it traces but compiles nothing.

    Attributes:
      abstract_state: shapes, types and shardings.
      state_bytes: its size on each device.
      step: (state, global batch) -> (state, means); jitted, and it donates the state.
    """

    def __init__(self, task: Task, mesh: Mesh) -> None:
        self.task, self.config, self.mesh = task, task.config, mesh
        self._has_hook = type(task).after_step is not Task.after_step
        if self._has_hook and self.config.lora.rank:
            raise UserError("LoRA keeps the weights frozen, but this task has an `after_step`.")
        objectives = task.objectives()
        # A stack of blocks is frozen whole or not at all, and only our optimizers know of stacks.
        chosen = {x.optimizer.get("optimizer", self.config.optimizer) for x in objectives.values()}
        trains_all = all(x.params == "*" for x in objectives.values())
        trains_all &= not (self.config.frozen or self.config.lora.rank)
        scans = (self.config.get("model") or {}).get("scan")
        self._stacks = bool(scans) and trains_all and chosen <= BUILT_IN.keys()
        variables = jax.eval_shape(self._initial_variables, {})
        params = named_leaves(variables["params"])
        self.roles = task.roles().among(params)
        self._learners = {name: Learner(task, x, params, mesh) for name, x in objectives.items()}
        self.trainable = sorted({name for x in self._learners.values() for name in x.trainable})

        shapes = jax.eval_shape(self._start, variables)
        self.shardings = sharding.state_shardings(shapes, mesh, self.roles)
        self.state_bytes = sharding.bytes_per_device(shapes, self.shardings)
        self.abstract_state: TrainState = jax.tree.map(
            lambda leaf, where: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=where),
            shapes,
            self.shardings,
        )
        is_large = sum(leaf.size for leaf in params.values()) >= _LARGE_MODEL
        self.step = jax.jit(
            self._step,
            in_shardings=(self.shardings, meshes.batch_sharding(mesh)),
            out_shardings=(self.shardings, meshes.replicated(mesh)),
            donate_argnums=0,
            compiler_options=large_step_options() if is_large else device_options(),
        )

    @property
    def saved_once(self) -> set[str]:
        """The names of the variables that all checkpoints share."""
        params = named_leaves(self.abstract_state.variables["params"]).keys() - {*self.trainable}
        return {f"params/{name}" for name in params if self.config.lora.rank}

    def create_state(self, pretrained: Mapping[str, np.ndarray]) -> TrainState:
        """Already sharded. The compiler drops the initialisers of the pretrained arrays."""
        where = named_leaves(self.abstract_state.model_variables())
        donated = () if self._stacks else 0  # A stack cannot reuse its parts' memory.

        @functools.partial(jax.jit, out_shardings=self.shardings, donate_argnums=donated)
        def create(arrays: Mapping[str, jax.Array]) -> TrainState:
            return self._start(self._initial_variables(arrays))

        return create(
            {name: meshes.place(x, where[name].sharding) for name, x in pretrained.items()}
        )

    def restart(self, state: TrainState, arrays: Mapping[str, np.ndarray]) -> TrainState:
        """A state of step 0, with `arrays` in the place of its variables of those names."""

        @functools.partial(jax.jit, out_shardings=self.shardings, donate_argnums=0)
        def restart(state: TrainState, arrays: Mapping[str, jax.Array]) -> TrainState:
            return self._start(replace_leaves(state.variables, arrays))

        return restart(state, meshes.place(dict(arrays), meshes.replicated(self.mesh)))

    def activation_bytes(self, batch: Batch) -> int:
        """What a backward pass would keep for `batch` if the compiler fused nothing."""
        variables = self.abstract_state.variables
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):  # It decides the kernels.
            return max(x.activation_bytes(variables, batch) for x in self._learners.values())

    def useful_macs(self, batch: Batch) -> int:
        """The multiply-adds of a step on `batch`, without those that `remat` repeats."""
        variables = self.abstract_state.variables
        return sum(learner.useful_macs(variables, batch) for learner in self._learners.values())

    def _key(self, stream: int) -> jax.Array:
        return jax.random.fold_in(jax.random.key(self.config.seed), stream)

    def _initial_variables(self, pretrained: Mapping[str, jax.Array]) -> Variables:
        fresh = {k: v for k, v in self.task.init(self._key(_INIT_STREAM)).items() if k not in SOWN}
        variables = self._stacked(replace_leaves(fresh, pretrained))
        if not self.config.lora.rank:
            return variables
        key = self._key(_LORA_STREAM)
        return lora.with_adapters(variables, self.config, self.task.roles(), key)

    def _stacked(self, variables: Variables) -> Variables:
        params = variables["params"]
        return {**variables, "params": stacking.stack_blocks(params) if self._stacks else params}

    def _start(self, variables: Variables) -> TrainState:
        states = {name: learner.init(variables) for name, learner in self._learners.items()}
        optimizer: Any = states if len(states) > 1 else states.popitem()[1]
        if self.config.ema_decay:
            optimizer[averaging.LIVE] = averaging.averaged_leaves(variables, self.trainable)
        return TrainState(jnp.int32(0), variables, optimizer)

    def _step(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Mean]]:
        batch = self.task.prepare(batch, jax.random.fold_in(self._key(_BATCH_STREAM), state.step))
        optimizer: Any = dict(state.optimizer)
        variables = replace_leaves(state.variables, optimizer.pop(averaging.LIVE, {}))
        with true_float32() if self.config.dtype == "float32" else contextlib.nullcontext():
            variables, optimizer, means = self._learn(variables, optimizer, batch, state.step)
        step = state.step + 1
        if self._has_hook:
            variables = self._stacked(self.task.after_step(stacking.unstacked(variables), step))
        if decay := self.config.ema_decay:
            live = optimizer[averaging.LIVE] = averaging.averaged_leaves(variables, self.trainable)
            average = averaging.move_towards(state.variables, live, decay, step)
            variables = replace_leaves(variables, average)
        return TrainState(step, variables, optimizer), means

    def _learn(
        self, variables: Variables, optimizer: Any, batch: Batch, step: jax.Array
    ) -> tuple[Variables, Any, dict[str, Mean]]:
        """With several objectives, each one's means get its name, and `loss` is their sum."""
        key, where = jax.random.fold_in(self._key(_STEP_STREAM), step), self.shardings.variables
        if len(self._learners) == 1:
            (learner,) = self._learners.values()
            return learner.update(variables, optimizer, batch, key, step, where)
        means: dict[str, Mean] = {}
        for number, (name, learner) in enumerate(self._learners.items()):
            inputs = batch, jax.random.fold_in(key, number), step, where
            variables, optimizer[name], own = learner.update(variables, optimizer[name], *inputs)
            means |= {f"{name}/{metric}": mean for metric, mean in own.items()}
        for metric in ("loss", "grad_norm"):
            each = (means[f"{name}/{metric}"] for name in self._learners)
            total = sum(x.total / jnp.where(x.weight > 0, x.weight, 1) for x in each)
            means[metric] = Mean(total, 1.0)
        return variables, optimizer, means
