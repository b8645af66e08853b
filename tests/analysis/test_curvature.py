import dataclasses

import jax
import numpy as np
import optax
import pytest
from helpers import assert_close, random_net, random_pixels
from jax.flatten_util import ravel_pytree

from vit_jax import UserError, analysis
from vit_jax.analysis import landscape, ntk
from vit_jax.analysis.hessian import lanczos
from vit_jax.core.trees import named_leaves

TINY = dict(patch_size=2, width=4, depth=1, heads=2, mlp_dim=4)
IMAGES, LABELS = random_pixels(7, 8, 8, 1), np.array([0, 1, 2, 2, 1, 0, 1])
PAIRS = list(zip(IMAGES, LABELS, strict=True))


@pytest.fixture(scope="module")
def net():
    """With 17 tokens, so that attention takes its fast path."""
    return random_net("vit", (8, 8), channels=1, scale=0.6, **TINY)


def logits(net, params):
    return net.model.apply({"params": params}, net.preprocess.normalize(IMAGES))


def loss(net, params):
    return optax.softmax_cross_entropy_with_integer_labels(logits(net, params), LABELS).mean()


def test_the_top_eigenvalue_is_the_dense_hessians(net):
    flat, unravel = ravel_pytree(net.variables["params"])
    dense = jax.jit(jax.hessian(lambda x: loss(net, unravel(x))))(flat)
    found = analysis.hessian_eigenvalue(net, PAIRS, batch=3)
    assert found.converged and found.count == 7
    assert found.eigenvalue == pytest.approx(np.linalg.eigvalsh(np.float64(dense))[-1], rel=1e-4)


def test_lanczos_finds_the_highest_and_not_the_largest_in_size():
    values = np.float32([-50, -1, 0, 2, 3])
    *_, (top, _) = lanczos(lambda vector: values * vector, np.ones(5, np.float32), 5)
    assert top == pytest.approx(3, rel=1e-4)


@pytest.mark.parametrize("held", [7, 3])
def test_the_ntk_is_the_dense_one_however_many_gradients_fit(net, monkeypatch, held):
    flat, unravel = ravel_pytree(net.variables["params"])
    monkeypatch.setattr(ntk, "usable_memory", lambda: 16 * held * len(flat))
    jacobian = np.float64(jax.jit(jax.jacobian(lambda x: logits(net, unravel(x))))(flat))
    values = np.linalg.eigvalsh(np.einsum("acp,bcp->ab", jacobian, jacobian) / 3)[::-1]
    found = analysis.ntk_spectrum(net, IMAGES)
    assert_close(found.eigenvalues, values)
    assert found.condition == pytest.approx(values[0] / values[-1], rel=1e-3)


def test_twice_the_same_image_makes_the_ntk_singular(net):
    found = analysis.ntk_spectrum(net, [IMAGES[0], IMAGES[1], IMAGES[0]])
    assert found.condition == np.inf and found.to_json()["condition"] is None
    with pytest.raises(UserError, match="needs 2 or more images, and has 1"):
        analysis.ntk_spectrum(net, IMAGES[0])


def test_the_landscape_moves_each_filter_by_its_own_length(net):
    params, rng = net.variables["params"], np.random.default_rng(0)
    first, second = (landscape.direction(params, rng) for _ in range(2))
    for name, step in named_leaves(first).items():
        own = named_leaves(params)[name]
        if not name.endswith("kernel"):
            assert not step.any()
            continue
        shape = (-1, {"head/kernel": 3}.get(name, 4))
        assert_close(*(np.linalg.norm(x.reshape(shape), axis=0) for x in (step, own)))
    found = analysis.loss_landscape(net, PAIRS, points=3, span=0.5, batch=4)
    moved = jax.tree.map(lambda w, a, b: w - a / 2 + b / 2, params, first, second)
    assert_close(found.losses[1, 1], loss(net, params))
    assert_close(found.losses[0, 2], loss(net, moved))


def test_what_has_no_loss_is_refused(net):
    for examples, message in ((IMAGES, "needs labels"), ([(IMAGES[0], 3)], "from 0 to 2, not 3")):
        with pytest.raises(UserError, match=message):
            analysis.hessian_eigenvalue(net, examples)
    with pytest.raises(UserError, match="points must be odd"):
        analysis.loss_landscape(net, PAIRS, points=4)
    with pytest.raises(UserError, match="has no head"):
        analysis.loss_landscape(random_net("vit", classes=0, **TINY), PAIRS)
    broken = jax.tree.map(lambda x: x * np.nan, net.variables)
    with pytest.raises(UserError, match="diverged"):
        analysis.ntk_spectrum(dataclasses.replace(net, variables=broken), IMAGES)
