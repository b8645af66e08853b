import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, random_images, slow_but
from hypothesis import given
from hypothesis import strategies as st

from vit_jax.layers.attention import attend, attention_weights
from vit_jax.layers.dropout import drop, drop_path, drop_path_rates
from vit_jax.layers.resize import RESIZE_METHODS, resize_grid

sides = st.tuples(st.integers(1, 30), st.integers(1, 30))


@pytest.mark.parametrize("method", RESIZE_METHODS)
@pytest.mark.parametrize(("old", "new"), [(16, 30), (24, 42), (28, 14)])
def test_a_grid_of_ones_stays_ones(method, old, new):
    resized = resize_grid(np.ones((old, old, 2), np.float32), (new, new), method)
    assert_close(resized, np.ones((new, new, 2)), 1e-6)


def test_bilinear_aligns_corners():
    resized = resize_grid(np.array([[0.0, 1], [2, 3]])[..., None], (4, 4), "bilinear")[..., 0]
    assert_close(resized[0], [0, 1 / 3, 2 / 3, 1], 1e-6)
    assert_close(resized[:, 0], [0, 2 / 3, 4 / 3, 2], 1e-6)


def test_bicubic_is_torchs():
    resized = resize_grid(np.array([[0.0, 1, 0]])[..., None], (1, 5), "bicubic")
    assert_close(resized[0, :, 0], [-0.096, 0.46, 1, 0.46, -0.096], 1e-6)


@given(sides, sides)
def test_bilinear_keeps_a_plane_flat(old, new):
    def plane(size):
        y, x = (np.linspace(0, a - 1, b) for a, b in zip(old, size, strict=True))
        return (3 * y[:, None] - x)[..., None]

    assert_close(resize_grid(plane(old), new, "bilinear"), plane(new), 1e-6)


@pytest.mark.parametrize("dtype", slow_but([jnp.bfloat16, jnp.float16], 0))
def test_masked_attention_is_finite_in_16_bits(dtype):
    q, k, v = (jnp.asarray(8 * random_images(3, 2, 4, seed=seed), dtype) for seed in range(3))
    mask = np.array([[1, 1, 0], [0, 0, 0], [0, 0, 1]], bool)
    output, weights = attend(q, k, v, mask=mask), attention_weights(q, k, mask)
    grads = jax.grad(lambda *qkv: attend(*qkv, mask=mask).sum(), (0, 1, 2))(q, k, v)
    assert all(jnp.isfinite(each).all() for each in (output, *grads))
    assert not weights[:, ~mask].any()
    assert not output[1].any()
    np.testing.assert_array_equal(output[2], v[2])


def test_attention_dropout_is_drawn_for_each_example_and_keeps_the_mean():
    x = jnp.ones((500, 8, 1, 2))
    output = attend(x, x, x, dropout=0.25, dropout_key=jax.random.key(0))
    assert not np.array_equal(output[0], output[1])
    assert output.mean() == pytest.approx(1, abs=0.02)


def test_dropout_masks_are_independent_between_keys_and_neighbours():
    keys = jax.random.split(jax.random.key(0), 4)
    masks = np.array([drop(jnp.ones((64, 32, 128)), 0.3, key) for key in keys])
    assert_close(np.unique(masks), [0, 1 / 0.7])
    assert masks.mean() == pytest.approx(1, abs=0.003)
    for axis in range(4):
        assert abs(np.corrcoef(masks.ravel(), np.roll(masks, 1, axis).ravel())[0, 1]) < 0.004


def test_drop_path_drops_whole_examples_at_linearly_rising_rates():
    kept = np.asarray(drop_path(jnp.ones((2000, 3, 2)), 0.2, jax.random.key(0))).reshape(2000, 6)
    assert set(map(tuple, kept)) == {(0,) * 6, (1.25,) * 6}
    assert kept.mean() == pytest.approx(1, abs=0.04)
    assert drop_path_rates(0.3, 4) == pytest.approx([0, 0.1, 0.2, 0.3])
