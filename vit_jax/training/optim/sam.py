"""Sharpness-aware minimisation (Foret et al., 2021), as an optax transformation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Amount, checked


def sam(
    optimizer: optax.GradientTransformation, rho: float = 0.05, *, axis_name: Any = None
) -> optax.GradientTransformationExtraArgs:
    """Gives `optimizer` the gradient from `rho` uphill. The state is that of `optimizer`.

    Call it as `update(grads, state, params, grad_fn=grad_fn)`, where `grad_fn(params)` gives the
    gradient on the same batch, with the same dropout key. Other keywords go to `optimizer`.

    Args:
      optimizer: any other, such as `optax.chain(clip, adamw)`.
      rho: how far uphill, in the L2 norm over all parameters.
      axis_name: under `pmap`, the axis to average the second gradient over. Hand in each device's
        own `grads`, and each takes its own step uphill, as in the paper.
    """
    if not isinstance(rho, jax.Array):  # As from `optax.inject_hyperparams`.
        checked("rho", rho.item() if hasattr(rho, "item") else rho, Amount)
    inner = optax.with_extra_args_support(optimizer)

    def update(
        updates: Any,
        state: optax.OptState,
        params: Any = None,
        *,
        grad_fn: Callable[[Any], Any] | None = None,
        **extra: Any,
    ) -> tuple[Any, optax.OptState]:
        if params is None or grad_fn is None:
            raise UserError(
                "SAM takes a second gradient, so call update(grads, state, params, grad_fn=...), "
                "where grad_fn(params) gives the gradient on the same batch."
            )
        grads = grad_fn(uphill(params, updates, rho))
        if len({jax.tree.structure(grads), jax.tree.structure(updates)}) > 1:
            raise UserError("grad_fn must return the gradient alone, with no loss or other value.")
        if axis_name is not None:
            grads = jax.lax.pmean(grads, axis_name)
        return inner.update(grads, state, params, **extra)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def uphill(params: Any, grads: Any, rho: float) -> Any:
    """`params`, moved by `rho` along `grads`; not at all if those are zero."""
    grads = jax.tree.map(lambda g: g.astype(jnp.promote_types(g.dtype, jnp.float32)), grads)
    norm = optax.tree.norm(grads)
    return optax.apply_updates(params, optax.tree.scale(rho / jnp.where(norm > 0, norm, 1), grads))
