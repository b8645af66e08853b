"""One objective at work: the gradient of its loss, and its optimizer's update."""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh
from ml_collections import ConfigDict

from vit_jax.core.errors import a_few, check_choice
from vit_jax.core.fields import Count, Several, Whole, checked
from vit_jax.core.log import log
from vit_jax.core.trees import Variables, named_leaves, replace_leaves, select
from vit_jax.data.loader import Batch
from vit_jax.layers import low_rank
from vit_jax.layers.intermediates import LOSSES, METRICS, mean_metrics
from vit_jax.layers.kernels.choosing import plain_only
from vit_jax.runtime import meshes
from vit_jax.runtime.macs import count_macs
from vit_jax.training import lora
from vit_jax.training.config import TrainerConfig
from vit_jax.training.metrics import Mean
from vit_jax.training.optim import freezing, gradients, optimizers
from vit_jax.training.optim.gradients import Params
from vit_jax.training.stacking import unstacked
from vit_jax.training.task import Objective, Task


class Learner:
    """`params` has the shapes of all parameters, of which it trains those in `trainable`."""

    def __init__(self, task: Task, objective: Objective, params: Params, mesh: Mesh) -> None:
        self._task, self._objective, self._mesh = task, objective, mesh
        self._config, roles = task.config, objective.roles or task.roles()
        found = task.roles().among(params)
        unfrozen = freezing.trainable_names(params, task.config.frozen or (), found)
        trained = lora.trained_for(unfrozen, params, task.config, found)
        self._frozen = freezing.Frozen(params, trained, task.config.freeze_batch_norm)
        own = select(params, checked("params", objective.params, Several[str]), "Objective.params")
        self.trainable = sorted(lora.trained_for(own, params, task.config, found) & trained)
        settings = ConfigDict(task.config.to_dict(), type_safe=False)
        fields = TrainerConfig.declared()
        for field, value in objective.optimizer.items():
            check_choice("field of an objective's optimizer", field, fields)
            settings[field] = checked(field, value, fields[field][0])
        start, every = (
            checked("start", objective.start, Whole),
            checked("every", objective.every, Count),
        )
        if start or every > 1:
            settings.total_steps = max(-((start - settings.total_steps) // every), 1)
            settings.warmup_steps = min(settings.warmup_steps // every, settings.total_steps)
        self._optimizer = optimizers.create_optimizer(settings, params, self.trainable, roles)

    def init(self, variables: Variables) -> Any:
        return self._optimizer.init(self._params(variables))

    def update(
        self, variables: Variables, state: Any, batch: Batch, key: Array, step: Array, where: Any
    ) -> tuple[Variables, Any, dict[str, Mean]]:
        """The new variables, the optimizer's state and the means. `where` has their shardings."""
        start, every = self._objective.start, self._objective.every
        learn = functools.partial(self._update, variables, state, batch, key, step, where)
        if not start and every == 1:
            return learn()
        no_means = jax.tree.map(jnp.zeros_like, jax.eval_shape(learn)[2])
        is_due = (step >= start) & ((step - start) % every == 0)
        return jax.lax.cond(is_due, learn, lambda: (variables, state, no_means))

    def _update(
        self, variables: Variables, state: Any, batch: Batch, key: Array, step: Array, where: Any
    ) -> tuple[Variables, Any, dict[str, Mean]]:
        def of_rows(params: Params, collections: Variables, *rows: Any) -> gradients.Sums:
            differentiated = jax.grad(self._loss, has_aux=True)
            grads, (means, updated) = differentiated(params, variables | collections, step, *rows)
            if self._mesh.shape["data"] < self._mesh.size:
                # Left open, the compiler shards even vectors' updates, and gathers each by itself.
                grads = jax.lax.with_sharding_constraint(grads, self._params(where))
            return gradients.Sums(grads, means, collections | updated)

        params = self._params(variables)
        parts = 1 if self._objective.whole_batch else self._config.accum_steps
        if rho := self._config.sam.rho:
            groups = self._sam_groups(params, variables, step, batch, key)
            gradient = gradients.sam_in_groups(of_rows, rho, groups, parts, self._mesh)
        else:
            gradient = gradients.in_parts(of_rows, parts)
        others = {name: value for name, value in variables.items() if name != "params"}
        grads, means, collections = gradient(params, others, batch, key)
        weight = means["loss"].weight
        grads = optax.tree.scale(1 / jnp.where(weight > 0, weight, 1), grads)
        updates, state = self._optimizer.update(grads, state, params)
        moved = _with_params(variables | collections, optax.apply_updates(params, updates))
        return moved, state, means | {"grad_norm": Mean(optax.tree.norm(grads), 1.0)}

    def activation_bytes(self, variables: Variables, batch: Batch) -> int:
        def residuals(variables: Variables, batch: Batch) -> Any:
            loss = functools.partial(self._whole_loss, variables=variables, batch=batch)
            return jax.vjp(loss, self._params(variables), has_aux=True)[1]

        kept = jax.eval_shape(residuals, variables, batch)
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(kept))

    def useful_macs(self, variables: Variables, batch: Batch) -> int:
        def macs_of(function: Any) -> int:
            with plain_only(True):
                traced = jax.make_jaxpr(function)(self._params(variables), variables, batch)
            return count_macs(traced.jaxpr)

        # The backward pass costs twice the forward pass, or less where weights are not trained.
        macs, held = 3 * macs_of(self._whole_loss), variables.keys() - {"params", "batch_stats"}
        if held or len(self.trainable) < len(jax.tree.leaves(variables["params"])):
            macs = min(macs, macs_of(jax.grad(self._whole_loss, has_aux=True)))
        return macs * (2 if self._config.sam.rho else 1) // self._objective.every

    def _params(self, variables: Variables) -> Params:
        leaves = named_leaves(variables["params"])
        return {name: leaves[name] for name in self.trainable}

    def _loss(
        self, params: Params, variables: Variables, step: Array, batch: Batch, key: Array
    ) -> tuple[Array, tuple[dict[str, Mean], Variables]]:
        function = self._objective.loss
        more = {"step": step} if "step" in inspect.signature(function).parameters else {}
        with (
            self._frozen.using_stored_statistics(),
            low_rank.merging(unstacked(_with_params(variables, params))) as whole,
        ):
            loss = function(whole, batch, key, **more)
        total, means, collections = loss.total, dict(loss.metrics), dict(loss.collections)
        if sown := jax.tree.leaves(collections.pop(LOSSES, ())):
            means["layer_loss"] = Mean(loss.weight * sum(map(jnp.sum, sown)), loss.weight)
            total += means["layer_loss"].total
        for name, mean in mean_metrics(collections.pop(METRICS, {})).items():
            means[name] = Mean(loss.weight * mean, loss.weight)
        means = jax.tree.map(jnp.float32, {"loss": Mean(total, loss.weight), **means})
        return total, (means, self._frozen.undo_updates(variables, collections))

    def _whole_loss(self, params: Params, variables: Variables, batch: Batch) -> Any:
        """Of a batch from the loader, in one part. It is only ever traced."""
        key = jax.random.key(0)
        return self._loss(params, variables, jnp.int32(0), self._task.prepare(batch, key), key)

    def _sam_groups(
        self, params: Params, variables: Variables, step: Array, batch: Batch, key: Array
    ) -> int:
        rows, size = len(jax.tree.leaves(batch)[0]), self._config.sam.group_size
        if size is None or size >= rows:
            return 1
        updated = jax.eval_shape(self._loss, params, variables, step, batch, key)[1][1]
        if updated or self._objective.whole_batch:
            log.warning(
                f"This model computes {a_few(updated) or 'its loss'} from the whole batch, so SAM "
                "takes the batch as one group, whatever sam.group_size says."
            )
            return 1
        if self._mesh.shape["fsdp"] > 1 and size % (shards := meshes.batch_shards(self._mesh)):
            log.warning(
                f"Under FSDP the groups run in turn, and sam.group_size ({size}) does not divide "
                f"among the {shards} devices, so each computes all of it. That is right, but slow."
            )
        return rows // size


def _with_params(variables: Variables, params: Any) -> Variables:
    return {**variables, "params": replace_leaves(variables["params"], params)}
