import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, random_variables
from text_helpers import tiny

from vit_jax.core.tokens import END, START, pad
from vit_jax.layers import search

A, B = 4, 5


def scripted(table, alpha, beam=2):
    """Searches a model whose probabilities are `table[index][last token][next token]`."""
    log_p = np.full((12, 6, 6), -30.0, np.float32)
    for index, rows in enumerate(table):
        for last, row in rows.items():
            log_p[index, last, list(row)] = np.log(list(row.values()))

    def step(cache, tokens, parents, index):
        return search.shortlist(jnp.asarray(log_p)[index, tokens], beam), cache

    ids, scores, steps = search.beam_search(
        step, (), {12: ()}, jnp.array([12]), beam=beam, alpha=alpha
    )
    return np.trim_zeros(np.asarray(ids[0])).tolist(), float(scores[0]), int(steps)


SHORT_OR_LONG = [{START: {END: 0.5, A: 0.45, B: 0.05}}, *[{A: {A: 1}}] * 3, {A: {END: 1}}]


def test_the_length_penalty_lets_a_long_path_win_and_the_search_stops_when_it_is_sure():
    assert scripted(SHORT_OR_LONG, 0.6) == ([A] * 4 + [END], pytest.approx(-0.5877, abs=1e-4), 5)
    assert scripted(SHORT_OR_LONG, 0.0) == ([END], pytest.approx(-0.6931, abs=1e-4), 1)


def test_a_beam_finds_what_greedy_search_misses():
    table = [{START: {A: 0.6, B: 0.4}}, {A: {END: 0.5, A: 0.25, B: 0.25}, B: {END: 1}}]
    assert scripted(table, 0, beam=1)[0] == [A, END]
    assert scripted(table, 0, beam=2)[0] == [B, END]


@pytest.mark.parametrize("size", [7, 400, 1001])
def test_the_shortlist_holds_the_best_tokens_even_where_reserved_ones_lead(size):
    logits = np.float32(np.random.default_rng(0).normal(size=(20, 3, size)))
    logits[:10, :, : END + 1] += 9
    options = jax.device_get(jax.jit(search.shortlist, static_argnums=1)(logits, 3))
    log_p, order = np.asarray(jax.nn.log_softmax(logits)), np.argsort(-options.log_p)[..., :3]
    best = END + 1 + np.argsort(-log_p[..., END + 1 :])[..., :3]
    np.testing.assert_array_equal(np.take_along_axis(options.tokens, order, 2), best)
    assert_close(np.take_along_axis(options.log_p, order, 2), np.take_along_axis(log_p, best, 2))
    assert_close(options.end, log_p[..., END])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformer_small", "rnn"])
def test_a_beam_that_holds_every_prefix_equals_exhaustive_search(name, monkeypatch):
    monkeypatch.setattr(search, "_FIRST_CACHE", 2)
    model, length = tiny(name, vocab_size=7), 5
    source = np.stack([pad([*row, END], 4) for n in (1, 3) for row in np.eye(3, n, dtype=int) + 4])
    limits = np.array([5, 5, 4, 5, 3, 5])
    variables = random_variables(model, source, source, scale=0.5)
    paths = [[*p, END] for n in range(1, length) for p in itertools.product((4, 5, 6), repeat=n)]
    targets = np.stack([pad(path, length) for path in paths])
    lengths, inputs = (targets != 0).sum(1), np.insert(targets[:, :-1], 0, START, axis=1)
    apply, totals = jax.jit(model.apply), []
    for row in source:
        log_p = jax.nn.log_softmax(apply(variables, np.tile(row, (len(paths), 1)), inputs))
        totals.append(
            (np.take_along_axis(log_p, targets[..., None], 2)[..., 0] * (targets != 0)).sum(1)
        )

    decode = jax.jit(functools.partial(search.decode, model, length=length, beam=3**4))
    winners = set()
    for alpha in (0.0, 0.6, 3.0, 6.0):
        scores = np.array(totals) / ((5 + lengths) / 6) ** alpha
        scores[lengths > limits[:, None]] = -np.inf
        result = decode(variables, source, limits, alpha=alpha)
        np.testing.assert_array_equal(result.ids, targets[scores.argmax(1)])
        assert_close(result.scores, scores.max(1))
        winners |= set(lengths[scores.argmax(1)])
    assert len(winners) > 2, "The best paths must differ in length for this to test anything."


def test_a_beam_of_one_takes_the_likeliest_token_at_every_step():
    model, source = tiny("rnn"), np.random.default_rng(0).integers(4, 11, (16, 5))
    variables = random_variables(model, source, source, scale=1.0)
    decode = functools.partial(search.decode, model, length=30, beam=1, alpha=5.0)
    ids = np.asarray(jax.jit(decode)(variables, source, np.full(16, 30)).ids)
    logits = np.array(jax.jit(model.apply)(variables, source, np.insert(ids, 0, START, axis=1)))
    logits[:, 0, END] = -np.inf
    likeliest = END + logits[:, :29, END:].argmax(-1)
    np.testing.assert_array_equal(ids[:, :29], likeliest * (ids[:, :29] != 0))
    assert ((ids == END).sum(1) == 1).all()
