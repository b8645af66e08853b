"""Each exact fast path equals the plain one, gradients too; the lossy one keeps its bound."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    SMALL,
    assert_close,
    assert_trees_close,
    random_images,
    random_variables,
    slow_but,
)
from PIL import ExifTags, Image
from sklearn.datasets import load_sample_image

import vit_jax
from vit_jax.core.trees import named_leaves
from vit_jax.data.image.decoding import decode, decode_crop
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.layers.attention import Attention, attend
from vit_jax.layers.convolution import Conv
from vit_jax.layers.mlp import Mlp
from vit_jax.runtime import compiling, hardware
from vit_jax.runtime.macs import count_macs
from vit_jax.runtime.precision import rounding_once

QKV = [random_images(2, 3, tokens, 2, 8, seed=n) * 3 for n, tokens in enumerate((17, 21, 21))]


def plain(query, key, value):
    return attend(query, key, value, mask=np.True_)  # A short sequence with a mask has no other.


def with_derivatives(function, inputs, forward_mode=True):
    def measure(*inputs):
        output, backward = jax.vjp(function, *inputs)
        results = dict(output=output, backward=backward(jnp.cos(output)))
        if forward_mode:
            results["forward"] = jax.jvp(function, inputs, jax.tree.map(jnp.sin, inputs))[1]
        return jax.tree.map(jnp.float32, results)

    return jax.jit(measure)(*inputs)


@pytest.fixture
def on(monkeypatch):
    """Makes the layers choose as they would on a platform."""
    return lambda platform: monkeypatch.setattr(hardware, "platform", lambda: platform)


@pytest.mark.parametrize(
    ("platform", "lean"), slow_but([("cpu", False), ("tpu", False), ("tpu", True)], 0, 2)
)
def test_a_kernel_equals_plain_attention(on, platform, lean):
    on(platform)
    assert str(jax.make_jaxpr(attend)(*QKV)).count("select_n") == 0  # As the plain one has.
    expected = with_derivatives(plain, QKV)
    assert_trees_close(with_derivatives(lambda *x: attend(*x, lean=lean), QKV), expected)

    def errors(function):
        found = with_derivatives(function, [x.astype(jnp.bfloat16) for x in QKV], False)
        return np.array(
            [np.std(a - b) for a, b in zip(found["backward"], expected["backward"], strict=True)]
        )

    assert (errors(lambda *x: attend(*x, lean=lean)) < 1.5 * errors(plain)).all()
    assert np.isfinite(attend(QKV[0] * 1e4, *QKV[1:], lean=lean)).all()


def test_a_kernel_adds_a_bias_as_plain_attention_does():
    inputs = [*QKV, np.where(np.tri(17, 21), random_images(2, 17, 21), -1e30).astype(np.float32)]
    found, expected = (
        with_derivatives(lambda q, k, v, bias, m=mask: attend(q, k, v, bias=bias, mask=m), inputs)
        for mask in (None, np.True_)
    )
    assert_trees_close(found, expected)


def test_a_lean_kernel_keeps_no_scores(on):
    on("tpu")

    def kept(lean):
        backward = jax.eval_shape(lambda: jax.vjp(lambda *x: attend(*x, lean=lean), *QKV)[1])
        return [leaf.shape[-2:] for leaf in jax.tree.leaves(backward)]

    assert (21, 17) in kept(False)
    assert (21, 17) not in kept(True)


@pytest.mark.parametrize("qkv_bias", [True, False])
def test_one_query_needs_no_keys_or_values(qkv_bias):
    layer, inputs = Attention(2, qkv_bias), [random_images(3, 1, 16), random_images(3, 40, 12)]
    inputs.insert(0, random_variables(layer, *inputs))

    def whole(*inputs):
        return layer.apply(*inputs, mutable="intermediates")[0]

    assert_trees_close(with_derivatives(layer.apply, inputs), with_derivatives(whole, inputs))
    short, long = (count_macs(jax.make_jaxpr(f)(*inputs).jaxpr) for f in (layer.apply, whole))
    assert short < long / 4


@pytest.mark.slow
def test_a_model_is_the_same_as_every_platform_writes_it(on):
    model, images = (
        vit_jax.create_model("vit", 5, dtype="float32", **SMALL | {"depth": 6}),  # One is lean.
        random_images(2, 16, 20, 3),
    )
    inputs, results = [random_variables(model, images), images], {}
    for platform in ("gpu", "cpu", "tpu"):  # In float32 a GPU gets the plain equations.
        on(platform)
        results[platform] = with_derivatives(model.apply, inputs, False)
        assert_trees_close(results[platform], results["gpu"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("layer", [Mlp(24), Conv(16, 3, groups=16, use_bias=True)])
def test_a_cpus_layer_is_the_plain_one(on, layer, dtype):
    x = random_images(2, 4, 5, 16)
    inputs = [random_variables(layer, x), x]
    on("gpu")
    expected = with_derivatives(layer.apply, inputs)
    on("cpu")
    found = with_derivatives(layer.clone(dtype=dtype).apply, inputs)
    assert_trees_close(found, expected, 2e-5 if dtype == "float32" else 2e-2)


@pytest.mark.parametrize(
    "layer",
    [
        Conv(6, 3),
        Conv(6, 3, 2, same=True),
        Conv(6, 1, 2),
        Conv(6, 5, 3),
        Conv(8, 2, groups=8),
        Conv(8, 5, 2, groups=8),
        Conv(12, 3, 2, groups=4),
    ],
)
def test_a_cpus_convolution_has_every_derivative_of_the_plain_one(on, layer):
    x = random_images(4, 18, 19, 8)
    inputs = [random_variables(layer, x), x]

    def with_its_gradient(variables, x):
        slopes = jax.grad(lambda *x: jnp.sin(layer.apply(*x)).sum(), (0, 1))
        return jax.vmap(slopes, (None, 0))(variables, x.reshape(2, 2, *x.shape[1:]))[1]

    results = {}
    for platform in ("gpu", "cpu"):
        on(platform)
        results[platform] = [with_derivatives(f, inputs) for f in (layer.apply, with_its_gradient)]
    assert_trees_close(results["cpu"], results["gpu"])


@pytest.mark.parametrize("stride", [1, 2])
def test_a_cpus_convolution_in_bfloat16_has_the_gradients_of_float32(on, stride):
    x = np.float32(jnp.bfloat16(random_images(2, 9, 10, 32)))
    inputs, results = (random_variables(Conv(8, 3), x), x), []
    on("cpu")
    for dtype in (jnp.bfloat16, jnp.float32):
        layer = Conv(8, 3, stride, dtype=dtype)
        loss = jax.grad(lambda *x, f=layer.apply: jnp.square(jnp.float32(f(*x))).sum(), (0, 1))
        results.append(jax.tree.leaves(jax.jit(loss)(*inputs)))
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max())


def test_weights_are_rounded_once_and_follow_a_change():
    model, images = (
        vit_jax.create_model("vit", 5, dtype="bfloat16", **SMALL),
        random_images(2, 8, 8, 3),
    )
    variables, apply, seen = (
        jax.device_put(random_variables(model, images)),
        jax.jit(model.apply),
        [],
    )
    tolerance = 1e-6 if jax.default_backend() == "cpu" else 2e-2  # A GPU fuses them otherwise.
    once = rounding_once(lambda *inputs: seen.append(named_leaves(inputs[0])) or apply(*inputs))
    assert_close(jax.jit(lambda: once(variables, images))(), apply(variables, images), 2e-2)
    for _ in range(2):
        assert_close(once(variables, images), apply(variables, images), tolerance)
    kernel, others = "params/embedding/kernel", ("params/head/kernel", "params/norm/scale")
    assert seen[-1][kernel] is seen[-2][kernel] and seen[-1][kernel].dtype == jnp.bfloat16
    assert all(seen[-1][name].dtype == jnp.float32 for name in others)
    variables["params"]["embedding"]["kernel"] *= -1
    assert_close(once(variables, images), apply(variables, images), tolerance)


@pytest.mark.parametrize("flag", ["avx2", "avx512f"])
def test_a_tuned_forward_pass_is_the_same_and_nests(monkeypatch, on, flag):
    on("cpu")
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 0))
    monkeypatch.setattr(compiling, "cpu_flags", lambda: {flag})
    assert compiling._forward_options()
    x = random_images(40, 40)
    square = compiling.jit_forward(lambda x: x @ x)
    for result in (square(x), jax.jit(square)(x), jax.jit(lambda: square(x))()):
        assert_close(result, x @ x)
    assert_close(jax.grad(lambda x: square(x).sum())(x), x.sum(0)[:, None] + x.sum(1))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["china.jpg", "flower.jpg"])
def test_a_reduced_jpeg_is_within_its_bound_and_out_of_evaluation(tmp_path, name, orientation):
    exif, file = Image.Exif(), tmp_path / name
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(load_sample_image(name)[:425, :633]).save(file, exif=exif, quality=95)
    whole, box = decode(file), (10.5, 20.0, 400.0, 420.5)

    def choose(width, height):
        assert (width, height) == whole.size
        return box

    for side, shrinks in ((128, 1), (96, 2), (48, 4), (24, 8)):
        view = Preprocessing((side, side))
        picture, scaled = decode_crop(file, 3, choose, view.resolution)
        assert round(whole.width / picture.width) == shrinks
        gap = np.abs(view.resize(picture, scaled) - view.resize(whole, box).astype(int)).mean()
        assert gap <= (0 if shrinks == 1 else 2)
        np.testing.assert_array_equal(view.pixels(file), view.pixels(whole))
