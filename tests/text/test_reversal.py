"""Every kind of attention learns to reverse a sequence."""

import jax
import numpy as np
import optax
import pytest

import seq2seq
from seq2seq.models.rnn_attention import SCORES
from vit_jax.core.tokens import END, START, pad
from vit_jax.tasks.common.terms import token_losses

VOCAB, LONGEST, STEPS = 24, 8, 700
CONTENT_BASED = ("additive", "dot", "general", "qkv")
VARIANTS = [
    *(dict(score=score) for score in SCORES[1:]),
    # A window that moves forward has to be wide to reach the end of a source that it reverses.
    dict(span="local_monotonic", window=6),
    dict(span="local_predictive", window=4),
    dict(span="hard"),
    dict(self_attention="dot"),
    dict(self_attention="qkv"),
]


def batch(rng, size=64):
    rows = [
        rng.permutation(np.arange(4, VOCAB))[: rng.integers(4, LONGEST + 1)] for _ in range(size)
    ]
    source = np.stack([pad([*row, END], LONGEST + 1) for row in rows])
    return source, np.stack([pad([START, *row[::-1], END], LONGEST + 2) for row in rows])


@pytest.mark.slow
@pytest.mark.parametrize("options", VARIANTS, ids=lambda each: "-".join(map(str, each.values())))
def test_reversal(options):
    sizes = dict(width=32, hidden=48, dropout=0.0, max_positions=LONGEST + 1)
    model = seq2seq.create_model("rnn", VOCAB, dtype="float32", **sizes, **options)
    rng, rate = np.random.default_rng(0), optax.linear_schedule(0.015, 0, STEPS)
    tx = optax.chain(optax.clip_by_global_norm(1), optax.adam(rate))

    @jax.jit
    def step(variables, state, source, target, index):
        def loss(variables):
            key = jax.random.key(index)
            logits = model.apply(variables, source, target[:, :-1], True, rngs={"dropout": key})
            return token_losses(logits, target[:, 1:], 0).mean()

        updates, state = tx.update(jax.grad(loss)(variables), state)
        return optax.apply_updates(variables, updates), state

    variables = jax.jit(model.init)(jax.random.key(0), *batch(rng, 1))
    state = jax.jit(tx.init)(variables)
    for index in range(STEPS):
        variables, state = step(variables, state, *batch(rng), index)

    source, target = batch(rng, 200)
    inspect = jax.jit(lambda v: model.apply(v, source, target[:, :-1], mutable="intermediates"))
    logits, seen = jax.device_get(inspect(variables))
    wrong = (logits.argmax(-1) != target[:, 1:]) & (target[:, 1:] != 0)
    right = 1 - wrong.any(1).mean()

    words = target[:, 1:] > END
    anti_diagonal = words.sum(1, keepdims=True) - 1 - np.arange(LONGEST + 1)
    looked_at = seen["intermediates"]["weights"][:, 0].argmax(-1)
    aligned = (looked_at == anti_diagonal)[words].mean()
    print(f"{options}: {right:.1%} of sequences right, {aligned:.1%} on the anti-diagonal")
    assert right > 0.9
    if options.get("score") in CONTENT_BASED:
        assert aligned > 0.9
