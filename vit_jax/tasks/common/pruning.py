"""Finds the attention heads that matter least, and removes them (Michel et al., 2019)."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables, named_leaves
from vit_jax.data.loader import Batch
from vit_jax.layers.encoder import Encoder
from vit_jax.runtime import hosts
from vit_jax.tasks.common.predictor import Predictor
from vit_jax.training.task import Task
from vit_jax.weights.description import Stored

Heads = dict[str, np.ndarray]  # For each attention, by its path: a value for each of its heads.

OPTION = "kept_heads"
_ATTENTION = re.compile(r"params/((\w+)/block_(\d+)/(?:cross_)?attention)/out/kernel")
_HEAD_AXES = {"query/kernel": 1, "key/kernel": 1, "value/kernel": 1, "out/kernel": 0}
_HEAD_AXES |= {"query/bias": 0, "key/bias": 0, "value/bias": 0}
_ROUND = 0.1  # Of all heads, so many go before the rest are scored again.


def check_model(net: Predictor) -> None:
    description, counts = net.description, tuple(map(len, heads_of(net).values()))
    if not (counts and hasattr(net.model, OPTION)) or description.options.get(
        "attention_inner_norm"
    ):
        raise UserError(
            f"Heads can be removed from a ViT, a BERT or a Transformer, but not from this "
            f"{description.model}."
        )
    net.model.clone(kept_heads=counts)  # A model's own check may refuse the option.


def heads_of(net: Predictor) -> Heads:
    """All True, in the order of the model's option `kept_heads`."""
    arrays = named_leaves(net.variables)
    found = filter(None, map(_ATTENTION.fullmatch, arrays))
    in_order = sorted(found, key=lambda x: (x[2], int(x[3]), x[1]))
    return {x[1]: np.ones(len(arrays[x[0]]), bool) for x in in_order}


def gated(gates: Mapping[str, Any]) -> Any:
    """A context in which each head's output is multiplied by its gate: [heads], or [N, heads]."""

    def call(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, Encoder):  # In a loop, the blocks would have no paths.
            object.__setattr__(context.module, "scan", False)
        *parent, name = context.module.path or ("",)
        if name == "out" and context.method_name == "__call__" and "/".join(parent) in gates:
            args = (args[0] * gates["/".join(parent)][..., None, :, None],)
        return method(*args, **kwargs)

    return nn.intercept_methods(call)


def importance(task: Task, variables: Variables, steps: int) -> Callable[[Heads], Heads]:
    """For the heads that are kept: how steeply each example's loss depends on each, on average.

    It reads the task's first training batches. Each example's slopes have a length of 1, or the
    few that the model gets wrong would decide alone.
    """

    @jax.jit
    def slopes(variables: Variables, batch: Batch, kept: Heads) -> dict[str, Array]:
        def loss(gates: Mapping[str, Array]) -> Array:
            with gated(gates):
                return task.loss(variables, task.prepare(batch, key), key).total

        key, rows = jax.random.key(0), len(jax.tree.leaves(batch)[0])
        gates = {name: jnp.tile(jnp.float32(x), (rows, 1)) for name, x in kept.items()}
        found = {name: abs(x) * kept[name] for name, x in jax.grad(loss)(gates).items()}
        lengths = jnp.sqrt(sum(jnp.square(x).sum(1, keepdims=True) for x in found.values()))
        return {name: (x / jnp.maximum(lengths, 1e-20)).sum(0) for name, x in found.items()}

    def score(kept: Heads) -> Heads:
        batches = hosts.progress(task.batches()[:steps], "Scoring the heads", steps)
        each = [jax.device_get(slopes(variables, batch, kept)) for batch in batches]
        return {name: np.sum([x[name] for x in each], 0) for name in kept}

    return score


def in_rounds(heads: Heads, share: float, score: Callable[[Heads], Heads]) -> Heads:
    """The `share` of the heads that is left after the last round. Each attention keeps one."""
    total, there = sum(map(len, heads.values())), sum(map(np.sum, heads.values()))
    if (wanted := round(share * total)) < len(heads):
        raise UserError(
            f"Each attention keeps a head, so heads must be at least {len(heads)}/{total}."
        )
    rounds = max(round((there - wanted) / total / _ROUND), 1) * (wanted < there)
    for left in np.linspace(there, wanted, rounds + 1)[1:].round():
        scores, heads = score(heads), {name: x.copy() for name, x in heads.items()}
        for _, name, n in sorted((x, k, n) for k in heads for n, x in enumerate(scores[k])):
            if sum(map(np.sum, heads.values())) > left and heads[name].sum() > 1:
                heads[name][n] = False
    return heads


def removed(net: Predictor, kept: Heads) -> Predictor:
    """It computes what `net` does with the other heads' gates at 0."""
    arrays = net.arrays()
    for attention, mask in kept.items():
        for part, axis in _HEAD_AXES.items():
            if (name := f"params/{attention}/{part}") in arrays:
                arrays[name] = arrays[name].compress(mask, axis)
    options = {**net.description.options, OPTION: tuple(int(x.sum()) for x in kept.values())}
    return net.from_stored(
        Stored("its pruned weights", net.description.replace(options=options), arrays),
        net.model.dtype,
    )
