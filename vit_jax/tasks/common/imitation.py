"""A student imitates its teacher's embeddings, attention and states (Jiao et al., 2020).

It does so in the first part of a run, and learns from the logits in the rest. Both models give
their layers in the collection `IMITATED`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax import Array
from ml_collections import ConfigDict

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Fields, Rate
from vit_jax.core.trees import Variables
from vit_jax.training.metrics import Mean
from vit_jax.training.task import Loss
from vit_jax.weights.description import TEACHER


class ImitationFields(Fields):
    # The share of the run in which the student imitates the teacher's layers, as TinyBERT does.
    layers_share: Rate = 0.0


def with_projection(variables: Variables, student: Any, teacher: Any, key: Array) -> Variables:
    """Adds the layer that takes the student's states to the teacher's width. Loading drops it."""
    if not (hasattr(student, "width") and hasattr(teacher, "width")):
        raise _unlike("are not both plain Transformers")
    layer = nn.Dense(teacher.width).init(key, jnp.zeros(student.width))["params"]
    return variables | {"params": variables["params"] | {TEACHER: {"projection": layer}}}


def layers_first(
    later: Loss, terms: Mapping[str, Array], config: ConfigDict, step: Array | int | None
) -> Loss:
    """The sum of `terms` for `teacher.layers_share` of the steps, and then the loss `later`."""
    if step is None:
        raise UserError("For teacher.layers_share, your `loss` must take `step` and pass it on.")
    is_early = step < config.teacher.layers_share * config.total_steps
    total = jnp.where(is_early, sum(terms.values()), later.total)
    means = {name: Mean(value, later.weight) for name, value in terms.items()}
    return dataclasses.replace(later, total=total, metrics={**later.metrics, **means})


def layer_terms(
    student: Variables, teacher: Variables, params: Variables, weights: Mapping[str, Array]
) -> dict[str, Array]:
    """The three mean squared errors, each added up over the blocks and the examples.

    Args:
      student, teacher: their collections `IMITATED`.
      params: the student's, with the projection.
      weights: [N, T] for a stack of blocks: what each token counts. By default it is 1 / T.
    """
    ours, theirs = (flatten_dict(dict(each), sep="/") for each in (student, teacher))
    stacks = _stacks(ours)
    if not stacks or stacks != _stacks(theirs):
        raise _unlike("do not have the same stacks of blocks")
    layer = params[TEACHER]["projection"]
    terms: dict[str, Any] = dict(embedding_loss=0.0, attention_loss=0.0, state_loss=0.0)
    for stack in stacks:
        (own,), (taught,) = ours[f"{stack}/states"], theirs[f"{stack}/states"]
        if (count := own[0].shape[1]) != taught[0].shape[1]:
            raise _unlike(f"have {count} and {taught[0].shape[1]} tokens")
        weight = weights.get(stack, 1 / count)
        for place, state in enumerate(own):
            match = round(place * (len(taught) - 1) / (len(own) - 1))
            errors = jnp.float32(state) @ layer["kernel"] + layer["bias"] - taught[match]
            terms["state_loss" if place else "embedding_loss"] += jnp.sum(
                weight * jnp.mean(errors**2, -1)
            )
            blocks = f"{stack}/block_{place - 1}/", f"{stack}/block_{max(match, 1) - 1}/"
            for name in [x for x in ours if x.startswith(blocks[0]) and x.endswith("/scores")]:
                if not (other := theirs.get(name.replace(*blocks))):
                    raise _unlike("have other kinds of blocks")
                terms["attention_loss"] += jnp.sum(weight * _score_errors(*ours[name], *other))
    return terms


def _score_errors(own: tuple[Array, Array], taught: tuple[Array, Array]) -> Array:
    """[N, Q], over the heads and the keys that are visible."""
    (scores, is_visible), (target, _) = own, taught
    if scores.shape[1] != target.shape[1]:
        raise _unlike(f"have {scores.shape[1]} and {target.shape[1]} heads in a block")
    errors = jnp.where(is_visible, scores - target, 0) ** 2
    return errors.sum((1, 3)) / jnp.maximum(is_visible.sum((1, 3)), 1)


def _stacks(shown: Mapping[str, Any]) -> list[str]:
    return sorted(name.removesuffix("/states") for name in shown if name.endswith("/states"))


def _unlike(how: str) -> UserError:
    return UserError(
        f"The student and the teacher {how}, so their layers cannot be compared. Make them alike, "
        "or set teacher.layers_share=0 to learn from the logits alone."
    )
