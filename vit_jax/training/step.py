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

from vit_jax.core.errors import a_few
from vit_jax.core.log import log
from vit_jax.core.trees import Variables, named_leaves, replace_leaves
from vit_jax.data.loader import Batch
from vit_jax.layers.kernels.choosing import plain_only
from vit_jax.runtime import meshes
from vit_jax.runtime.compiling import large_step_options
from vit_jax.runtime.macs import count_macs
from vit_jax.runtime.precision import true_float32
from vit_jax.training import sharding, stacking
from vit_jax.training.metrics import Mean
from vit_jax.training.optim import averaging, freezing, gradients, optimizers
from vit_jax.training.optim.gradients import Params
from vit_jax.training.task import Task

_INIT_STREAM, _STEP_STREAM, _BATCH_STREAM = 0, 1, 2
_LARGE_MODEL = 10_000_000  # Parameters.


@flax.struct.dataclass
class TrainState:
    step: jax.Array  # Steps finished.
    variables: Variables  # With `model.scan`, as `stacking` leaves them.
    optimizer: dict[str, optax.OptState]  # By stage.

    def model_variables(self) -> Variables:
        """As the model takes them."""
        return _unstacked(self.variables)


class Stepper:
    """Creates and advances a task's state on a mesh. Constructing it traces but compiles nothing.

    Attributes:
      abstract_state: shapes, types and shardings.
      state_bytes: its size on each device.
      step: (state, global batch) -> (state, means); jitted, and it donates the state.
    """

    def __init__(self, task: Task, mesh: Mesh) -> None:
        self.task, self.config, self.mesh = task, task.config, mesh
        scans = (self.config.get("model") or {}).get("scan")
        self._stacks = bool(scans) and not self.config.frozen  # A stack is frozen whole, or not.
        variables = jax.eval_shape(self._initial_variables, {})
        params = named_leaves(variables["params"])
        self.trainable = freezing.trainable_names(params, self.config.frozen or ())
        self._frozen = freezing.Frozen(params, self.trainable, self.config.freeze_batch_norm)
        self.optimizer = optimizers.create_optimizer(self.config, params)

        shapes = jax.eval_shape(self._start, variables)
        self.shardings = sharding.state_shardings(shapes, mesh)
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
            compiler_options=large_step_options() if is_large else None,
        )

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
        """What the backward pass would keep for `batch` if the compiler fused nothing."""

        def residuals(variables: Variables, batch: Batch) -> Any:
            loss = functools.partial(self._whole_loss, variables=variables, batch=batch)
            return jax.vjp(loss, self._params(variables), has_aux=True)[1]

        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):  # It decides the kernels.
            kept = jax.eval_shape(residuals, self.abstract_state.variables, batch)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(kept))

    def useful_macs(self, batch: Batch) -> int:
        """The multiply-adds of a step on `batch`, without those that `remat` repeats."""
        variables = self.abstract_state.variables

        def count(function: Any) -> int:
            with plain_only(True):
                traced = jax.make_jaxpr(function)(self._params(variables), variables, batch)
            return count_macs(traced.jaxpr)

        # The backward pass costs twice the forward pass, or less where weights are not trained.
        macs = 3 * count(self._whole_loss)
        if self.config.frozen or variables.keys() - {"params", "batch_stats"}:
            macs = min(macs, count(jax.grad(self._whole_loss, has_aux=True)))
        return macs * (2 if self.config.sam.rho else 1)

    def _key(self, stream: int) -> jax.Array:
        return jax.random.fold_in(jax.random.key(self.config.seed), stream)

    def _initial_variables(self, pretrained: Mapping[str, jax.Array]) -> Variables:
        variables = replace_leaves(self.task.init(self._key(_INIT_STREAM)), pretrained)
        if not self._stacks:
            return variables
        return {**variables, "params": stacking.stack_blocks(variables["params"])}

    def _params(self, variables: Variables) -> Params:
        leaves = named_leaves(variables["params"])
        return {name: leaves[name] for name in self.trainable}

    def _start(self, variables: Variables) -> TrainState:
        optimizer: Any = self.optimizer.init(self._params(variables))
        if self.config.ema_decay:
            optimizer[averaging.LIVE] = averaging.averaged_leaves(variables, self.trainable)
        return TrainState(jnp.int32(0), variables, optimizer)

    def _step(self, state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, Mean]]:
        key = jax.random.fold_in(self._key(_STEP_STREAM), state.step)
        batch = self.task.prepare(batch, jax.random.fold_in(self._key(_BATCH_STREAM), state.step))
        optimizer: Any = dict(state.optimizer)
        variables = replace_leaves(state.variables, optimizer.pop(averaging.LIVE, {}))
        params = self._params(variables)
        with true_float32() if self.config.dtype == "float32" else contextlib.nullcontext():
            grads, means, variables = self._gradient(params, variables, batch, key)
        updates, optimizer = self.optimizer.update(grads, optimizer, params)
        variables = _with_params(variables, optax.apply_updates(params, updates))
        means["grad_norm"] = Mean(optax.tree.norm(grads), 1.0)
        step = state.step + 1
        if decay := self.config.ema_decay:
            live = optimizer[averaging.LIVE] = averaging.averaged_leaves(variables, self.trainable)
            average = averaging.move_towards(state.variables, live, decay, step)
            variables = replace_leaves(variables, average)
        return TrainState(step, variables, optimizer), means

    def _loss(
        self, params: Params, variables: Variables, batch: Batch, key: jax.Array
    ) -> tuple[jax.Array, tuple[dict[str, Mean], Variables]]:
        with self._frozen.using_stored_statistics():
            loss = self.task.loss(_unstacked(_with_params(variables, params)), batch, key)
        collections = self._frozen.undo_updates(variables, dict(loss.collections))
        means = {"loss": Mean(loss.total, loss.weight), **loss.metrics}
        return loss.total, (jax.tree.map(jnp.float32, means), collections)

    def _whole_loss(self, params: Params, variables: Variables, batch: Batch) -> Any:
        """Of a batch from the loader, in one part. It is only ever traced."""
        return self._loss(params, variables, self.task.prepare(batch, self._key(0)), self._key(0))

    def _gradient(
        self, params: Params, variables: Variables, batch: Batch, key: jax.Array
    ) -> tuple[Params, dict[str, Mean], Variables]:
        """The gradient of the batch's mean loss, its means, and the updated variables."""

        def of_rows(params: Params, collections: Variables, *rows: Any) -> gradients.Sums:
            differentiated = jax.grad(self._loss, has_aux=True)
            grads, (means, updated) = differentiated(params, variables | collections, *rows)
            if self.mesh.shape["data"] < self.mesh.size:
                # Left open, the compiler shards even vectors' updates, and gathers each by itself.
                where = self._params(self.shardings.variables)
                grads = jax.lax.with_sharding_constraint(grads, where)
            return gradients.Sums(grads, means, collections | updated)

        rho, parts = self.config.sam.rho, self.config.accum_steps
        if rho:
            groups = self._sam_groups(params, variables, batch, key)
            gradient = gradients.sam_in_groups(of_rows, rho, groups, parts, self.mesh)
        else:
            gradient = gradients.in_parts(of_rows, parts)
        others = {name: value for name, value in variables.items() if name != "params"}
        grads, means, collections = gradient(params, others, batch, key)
        weight = means["loss"].weight
        grads = optax.tree.scale(1 / jnp.where(weight > 0, weight, 1), grads)
        return grads, means, variables | collections

    def _sam_groups(self, params: Params, variables: Variables, batch: Batch, key: Any) -> int:
        rows, size = len(jax.tree.leaves(batch)[0]), self.config.sam.group_size
        if size is None or size >= rows:
            return 1
        if updated := jax.eval_shape(self._loss, params, variables, batch, key)[1][1]:
            log.warning(
                f"This model updates {a_few(updated)} from the whole batch, so SAM takes the batch "
                "as one group, whatever sam.group_size says."
            )
            return 1
        if self.mesh.shape["fsdp"] > 1 and size % (shards := meshes.batch_shards(self.mesh)):
            log.warning(
                f"Under FSDP the groups run in turn, and sam.group_size ({size}) does not divide "
                f"among the {shards} devices, so each computes all of it. That is right, but slow."
            )
        return rows // size


def _unstacked(variables: Variables) -> Variables:
    """Under jit this is free, since the compiler cancels it against the model's own stacking."""
    return {**variables, "params": stacking.unstack_blocks(variables["params"])}


def _with_params(variables: Variables, params: Any) -> Variables:
    return {**variables, "params": replace_leaves(variables["params"], params)}
