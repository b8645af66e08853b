"""Beam search with fixed shapes, for a batch of sentences under jit. Greedy is a beam of one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from vit_jax.core.tokens import END, PAD, START
from vit_jax.core.trees import Variables

_CHUNK = 40  # Divides the usual vocabulary sizes.
_FIRST_CACHE = 24  # Steps. Attention pays for the whole cache, and most sentences are short.


class Options(NamedTuple):
    """How each hypothesis can go on: `tokens` [N, K, C] at `log_p`, or its end at `end` [N, K]."""

    tokens: Array
    log_p: Array
    end: Array


# (cache, tokens [N, K], parents [N, K], index) -> (options, cache)
Step = Callable[[Any, Array, Array, Array], tuple[Options, Any]]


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
    step: Step, cache: Any, stages: Mapping[int, Any], limits: Array, *, beam: int, alpha: float
) -> Result:
    """Maximises log P / length_penalty, where the length counts the end token.

    A hypothesis may end when its end token would make it into the beam. The search stops once no
    open hypothesis could beat the best ended one, even with the largest penalty to divide by.

    Args:
      step: the model.
      cache: its first state.
      stages: by rising length, the shapes that the cache is padded to for so many steps.
      limits: [N], at most the last length. At that many tokens a sentence is made to end.
      beam: K.
      alpha: at least 0.
    """
    rows, length = limits.shape[0], max(stages)

    def may_improve(until: int, state: tuple[_Beams, Result]) -> Array:
        beams, best = state
        bound = beams.log_p[:, 0] / length_penalty(limits, alpha)
        return (best.steps < until) & (bound > best.scores).any()

    def extend(state: tuple[_Beams, Result]) -> tuple[_Beams, Result]:
        beams, best = state
        index = best.steps
        options, cache = step(beams.cache, beams.ids[:, :, index], beams.parents, index)

        going_on = beams.log_p[..., None] + options.log_p
        top, chosen = jax.lax.top_k(going_on.reshape(rows, -1), beam)
        top = jnp.where(index + 1 < limits[:, None], top, -jnp.inf)
        parents = chosen // going_on.shape[-1]
        tokens = jnp.take_along_axis(options.tokens.reshape(rows, -1), chosen, 1)
        ids = jnp.take_along_axis(beams.ids, parents[..., None], 1).at[:, :, index + 1].set(tokens)

        ending = beams.log_p + options.end
        ending = jnp.where(ending >= top[:, -1:], ending, -jnp.inf)
        scores = ending.max(1) / length_penalty(index + 1, alpha)
        ended = beams.ids[jnp.arange(rows), ending.argmax(1), 1:].at[:, index].set(END)
        better = scores > best.scores
        best_ids = jnp.where(better[:, None], ended, best.ids)
        best = Result(best_ids, jnp.where(better, scores, best.scores), index + 1)
        return _Beams(ids, top, parents, cache), best

    beams = _Beams(
        ids=jnp.full((rows, beam, 1 + length), PAD, jnp.int32).at[:, :, 0].set(START),
        log_p=jnp.full((rows, beam), -jnp.inf, jnp.float32).at[:, 0].set(0),
        parents=jnp.zeros((rows, beam), jnp.int32),
        cache=cache,
    )
    best = Result(beams.ids[:, 0, 1:], jnp.full(rows, -jnp.inf, jnp.float32), jnp.int32(0))
    for until, shapes in stages.items():
        beams = beams._replace(cache=jax.tree.map(_pad_to, beams.cache, shapes))
        going = functools.partial(may_improve, until)
        beams, best = jax.lax.while_loop(going, extend, (beams, best))
    return best


def shortlist(logits: Array, beam: int) -> Options:
    """Logits [N, K, V] -> options that include the best `beam` tokens that are not reserved."""
    total = jax.nn.logsumexp(logits, -1, keepdims=True)
    # The best k tokens lie in the k chunks with the highest maxima, which are far cheaper to find.
    # One more makes up for the first chunk, whose maximum may be a reserved token's.
    count, filling = beam + 1, -logits.shape[-1] % _CHUNK
    padded = jnp.pad(logits, ((0, 0), (0, 0), (0, filling)), constant_values=-jnp.inf)
    chunks = padded.reshape(*logits.shape[:2], -1, _CHUNK)
    _, best = jax.lax.top_k(chunks.max(-1), min(count, chunks.shape[2]))
    tokens = (best[..., None] * _CHUNK + jnp.arange(_CHUNK)).reshape(*logits.shape[:2], -1)
    kept = jnp.take_along_axis(chunks, best[..., None], 2).reshape(tokens.shape)
    log_p = jnp.where(tokens > END, kept - total, -jnp.inf)
    # A wide beam also takes options of no chance, and an id beyond the table would embed as NaN.
    tokens = jnp.minimum(tokens, logits.shape[-1] - 1)
    return Options(tokens, log_p, logits[..., END] - total[..., 0])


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

    def step(cache: Any, tokens: Array, parents: Array, index: Array) -> tuple[Options, Any]:
        logits, updated = model.apply(
            {**variables, **cache}, tokens, parents, index, method="step", mutable=["cache"]
        )
        options = shortlist(logits, beam)
        return options._replace(end=jnp.where(index > 0, options.end, -jnp.inf)), updated

    def start(steps: int) -> Any:
        return model.apply(variables, source, beam, steps, method="start", mutable=["cache"])[1]

    first = min(_FIRST_CACHE, length)
    cache, shapes = start(first), jax.eval_shape(lambda: start(length))
    grows = any(jax.tree.leaves(jax.tree.map(lambda a, b: a.shape != b.shape, cache, shapes)))
    stages = {first: cache, length: shapes} if grows else {length: shapes}
    # Without the penalty a beam of one stops at its first end token, which is greedy search.
    return beam_search(step, cache, stages, limits, beam=beam, alpha=alpha * (beam > 1))


def _pad_to(x: Array, like: Any) -> Array:
    return jnp.pad(x, [(0, new - old) for old, new in zip(x.shape, like.shape, strict=True)])
