import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpy_rnn
import optax
import pytest
from helpers import assert_close, assert_trees_close, random_images, random_variables, slow_but
from text_helpers import SOURCE, TARGET, VOCAB, tiny

import seq2seq
from seq2seq.models.rnn_attention import SCORES, SPANS
from vit_jax import UserError
from vit_jax.core.trees import named_leaves
from vit_jax.layers.tokens import TokenEmbeddings, sinusoids
from vit_jax.tasks.common.terms import token_losses

BODIES = [
    dict(),
    dict(cell="gru", depth=2, self_attention="dot"),
    dict(bidirectional=False, depth=2, self_attention="qkv", tie_embeddings=False),
]
VARIANTS = [dict(score="none")] + [
    dict(score=score, span=span, window=2, **body)
    for (score, span), body in zip(itertools.product(SCORES[1:], SPANS), itertools.cycle(BODIES))
]


def label(options):
    return "-".join(map(str, options.values())) if isinstance(options, dict) else None


@pytest.mark.parametrize(("name", "count"), [("base", 63_082_496), ("big", 214_245_376)])
def test_the_papers_parameter_counts(name, count):
    model = seq2seq.create_model(f"transformer_{name}", 37_000)
    shapes = jax.eval_shape(model.init, jax.random.key(0), SOURCE, TARGET)
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == count


def test_sinusoids_are_interleaved_as_in_the_paper():
    expected = [np.sin(3), np.cos(3), np.sin(0.03), np.cos(0.03)]
    assert_close(sinusoids(4, 4, interleaved=True)[3], expected, 1e-7)


@pytest.mark.parametrize("options", slow_but(VARIANTS, 0, 1, 7, 13, 19, 20), ids=label)
def test_every_rnn_variant_equals_its_equations(options):
    model = tiny("rnn", **options)
    variables = random_variables(model, SOURCE, TARGET, scale=0.6)
    expected = [
        numpy_rnn.logits(model, variables["params"], source[source != 0], target)
        for source, target in zip(SOURCE, TARGET, strict=True)
    ]
    assert_close(jax.jit(model.apply)(variables, SOURCE, TARGET), expected)


@pytest.mark.parametrize(
    ("name", "options"),
    slow_but(
        [
            ("transformer_small", {}),
            ("transformer_small", dict(pre_norm=True, positions="learned", scan=True, remat=True)),
            ("rnn", dict(span="local_monotonic", window=1)),
            ("rnn", dict(score="additive", span="local_predictive", cell="gru", depth=2)),
        ],
        0,
        3,
    ),
    ids=label,
)
def test_cached_logits_equal_uncached_while_hypotheses_change_places(name, options):
    model, rng = tiny(name, **options), np.random.default_rng(0)
    variables = random_variables(model, SOURCE, TARGET)
    start = functools.partial(model.apply, beam=3, length=7, method="start", mutable="cache")
    step = jax.jit(functools.partial(model.apply, method="step", mutable="cache"))
    cache, prefixes = jax.jit(start)(variables, SOURCE)[1], np.zeros((2, 3, 0), int)
    for index in range(5):
        tokens, parents = rng.integers(2, VOCAB, (2, 3)), rng.integers(0, 3, (2, 3))
        prefixes = np.dstack([np.take_along_axis(prefixes, parents[..., None], 1), tokens])
        logits, cache = step(variables | cache, tokens, parents, index)
    more_padding = np.pad(SOURCE, ((0, 0), (0, 4))).repeat(3, 0)
    expected = jax.jit(model.apply)(variables, more_padding, prefixes.reshape(6, 5))[:, -1]
    assert_close(logits.reshape(6, VOCAB), expected)


def test_a_bidirectional_encoder_ignores_padding():
    model = tiny("rnn", depth=2)
    variables = random_variables(model, SOURCE, TARGET)
    encode = jax.jit(functools.partial(model.apply, variables, method="encode"))
    states, summary = encode(np.array([[5, 6, 7]]))
    padded_states, padded_summary = encode(np.array([[5, 6, 7, 0, 0]]))
    assert_close(padded_states[:, :3], states, 1e-6)
    assert_close(padded_summary, summary, 1e-6)


@pytest.mark.parametrize("name", slow_but(["transformer_small", "rnn"], 0))
def test_no_attention_falls_on_padding_and_bfloat16_is_close(name):
    model = tiny(name)
    variables = random_variables(model, SOURCE, TARGET)
    inspect = functools.partial(model.clone(dtype="bfloat16").apply, mutable="intermediates")
    logits, state = jax.jit(inspect)(variables, SOURCE, TARGET)
    weights = np.float32(named_leaves(state["intermediates"])[model.alignment])
    assert not weights[1, :, :, 4:].any()
    assert_close(weights.sum(-1), np.ones(weights.shape[:-1]), 0.01)
    assert logits.dtype == jnp.float32
    assert_close(logits, jax.jit(model.apply)(variables, SOURCE, TARGET), 0.05)


@pytest.mark.slow
def test_hard_attention_passes_a_gradient_to_its_scores():
    model = tiny("rnn", span="hard")

    def loss(variables):
        return model.apply(variables, SOURCE, TARGET, True, rngs=jax.random.key(0)).sum()

    grads = jax.jit(jax.grad(loss))(random_variables(model, SOURCE, TARGET))
    assert np.abs(grads["params"]["memory"]["key"]["kernel"]).max() > 1e-4


def test_training_and_evaluation_give_the_same_gradient_of_the_logits():
    embedding, x = TokenEmbeddings(VOCAB, 6, tied=True), random_images(2, 3, 6)
    variables = {"params": {"shared": {"embedding": random_images(VOCAB, 6, seed=1)}}}

    def loss(variables, x, train):
        return jnp.sin(embedding.apply(variables, x, train, method="logits")).sum()

    gradient = jax.jit(jax.grad(loss, (0, 1)), static_argnums=2)
    assert_trees_close(gradient(variables, x, True), gradient(variables, x, False), 1e-6)


def test_the_loss_is_smoothed_cross_entropy_without_padding():
    logits = np.float32(np.random.default_rng(0).normal(size=(2, 7, VOCAB)))
    targets = optax.smooth_labels(jax.nn.one_hot(SOURCE, VOCAB), 0.1)
    expected = optax.softmax_cross_entropy(logits, targets) * (SOURCE != 0)
    assert_close(token_losses(logits, SOURCE, 0.1), expected, 1e-6)


@pytest.mark.parametrize("name", ["transformer_small", "rnn"])
@pytest.mark.slow
def test_a_users_own_pmap_step_equals_one_device_and_learns(name):
    model = tiny(name, dropout=0.0)
    variables = random_variables(model, SOURCE, TARGET)

    def step(variables, source, target, axis=None):
        def loss(variables):
            logits = model.apply(variables, source, target[:, :-1], train=True)
            return optax.softmax_cross_entropy_with_integer_labels(logits, target[:, 1:]).mean()

        value, grads = jax.value_and_grad(loss)(variables)
        if axis:
            value, grads = jax.lax.pmean((value, grads), axis)
        return jax.tree.map(lambda x, grad: x - 0.1 * grad, variables, grads), value

    devices = min(jax.local_device_count(), 2)
    parallel, single = jax.pmap(functools.partial(step, axis="batch"), "batch"), jax.jit(step)
    copies, losses = jax.tree.map(lambda x: np.stack([x] * devices), variables), []
    for _ in range(3):
        shares = (x.reshape(devices, 2 // devices, -1) for x in (SOURCE, TARGET))
        copies, loss = jax.device_get(parallel(copies, *shares))
        variables = jax.device_get(single(variables, SOURCE, TARGET)[0])
        losses.append(loss[0])
    assert_trees_close(jax.tree.map(lambda x: x[-1], copies), variables)
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("transformer_bse", {}, "Did you mean 'transformer_base'"),
        ("rnn", dict(score="genral"), "Did you mean 'general'"),
        ("rnn", dict(heads=2), "Unknown option of rnn 'heads'"),
        ("rnn", dict(score="none", span="hard"), "would have no effect"),
        ("rnn", dict(hidden=7), "must be even"),
        ("transformer_base", dict(heads=7), "must divide width"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(UserError, match=message):
        seq2seq.create_model(name, VOCAB, **options)
