"""Beam search with fixed shapes, for a batch of sentences under jit. Greedy is a beam of one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from seq2seq.tokens import END, PAD, START, UNKNOWN
from vit_jax.trees import Variables

# (cache, tokens [N, K], parents [N, K], index) -> (log-probabilities [N, K, V], cache)
Step = Callable[[Any, Array, Array, Array], tuple[Array, Any]]


class Result(NamedTuple):
    """The best `ids` [N, length], padded after their end token, their `scores` [N], and `steps`."""

    ids: Array
    scores: Array
    steps: Array


class _Beams(NamedTuple):
    ids: Array  # [N, K, 1 + length], from the start token on.
    log_p: Array  # [N, K], best first.
    parents: Array  # [N, K]
    cache: Any


def length_penalty(length: Any, alpha: float) -> Any:
    return ((5 + length) / 6) ** alpha


def beam_search(
    step: Step, cache: Any, limits: Array, *, length: int, beam: int, alpha: float
) -> Result:
    """Maximises log P / length_penalty, where the length counts the end token.

    A hypothesis may end when its end token would make it into the beam. The search stops once no
    open hypothesis could beat the best ended one, even with the largest penalty to divide by.

    Args:
      step: the model.
      cache: its first state.
      limits: [N], at most `length`. At that many tokens a sentence is made to end.
      length: static.
      beam: K.
      alpha: at least 0.
    """
    rows = len(limits)

    def may_improve(state: tuple[_Beams, Result]) -> Array:
        beams, best = state
        return (beams.log_p[:, 0] / length_penalty(limits, alpha) > best.scores).any()

    def extend(state: tuple[_Beams, Result]) -> tuple[_Beams, Result]:
        beams, best = state
        index = best.steps
        log_p, cache = step(beams.cache, beams.ids[:, :, index], beams.parents, index)
        log_p += beams.log_p[..., None]
        vocab_size = log_p.shape[-1]

        going_on = jnp.where(jnp.arange(vocab_size) == END, -jnp.inf, log_p)
        top, chosen = jax.lax.top_k(going_on.reshape(rows, -1), beam)
        top = jnp.where(index + 1 < limits[:, None], top, -jnp.inf)
        parents, tokens = jnp.divmod(chosen, vocab_size)
        ids = jnp.take_along_axis(beams.ids, parents[..., None], 1).at[:, :, index + 1].set(tokens)

        ending = jnp.where(log_p[..., END] >= top[:, -1:], log_p[..., END], -jnp.inf)
        scores = ending.max(1) / length_penalty(index + 1, alpha)
        ended = beams.ids[jnp.arange(rows), ending.argmax(1), 1:].at[:, index].set(END)
        better = scores > best.scores
        best = Result(
            jnp.where(better[:, None], ended, best.ids),
            jnp.where(better, scores, best.scores),
            index + 1,
        )
        return _Beams(ids, top, parents, cache), best

    beams = _Beams(
        ids=jnp.full((rows, beam, 1 + length), PAD, jnp.int32).at[:, :, 0].set(START),
        log_p=jnp.full((rows, beam), -jnp.inf, jnp.float32).at[:, 0].set(0),
        parents=jnp.zeros((rows, beam), jnp.int32),
        cache=cache,
    )
    nothing = Result(beams.ids[:, 0, 1:], jnp.full(rows, -jnp.inf, jnp.float32), jnp.int32(0))
    return jax.lax.while_loop(may_improve, extend, (beams, nothing))[1]


def decode(
    model: nn.Module,
    variables: Variables,
    source: Array,
    limits: Array,
    *,
    length: int,
    beam: int,
    alpha: float,
) -> Result:
    """Searches for translations of `source` [N, S]: at least one token, and no reserved one."""

    def step(cache: Any, tokens: Array, parents: Array, index: Array) -> tuple[Array, Any]:
        logits, updated = model.apply(
            {**variables, **cache}, tokens, parents, index, method="step", mutable=["cache"]
        )
        ids = jnp.arange(logits.shape[-1])
        banned = jnp.isin(ids, jnp.array([PAD, UNKNOWN, START])) | ((ids == END) & (index == 0))
        return jnp.where(banned, -jnp.inf, jax.nn.log_softmax(logits)), updated

    _, cache = model.apply(variables, source, beam, length, method="start", mutable=["cache"])
    # Without the penalty a beam of one stops at its first end token, which is greedy search.
    return beam_search(step, cache, limits, length=length, beam=beam, alpha=alpha * (beam > 1))
