"""The kernels that keep no scores: equal to the plain equations, and chosen where they belong."""

import functools
import logging
import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, assert_trees_close, random_images, slow_but
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental.pallas.ops.tpu import splash_attention
from step_helpers import classifier, one_step, planned

from vit_jax.core.log import log
from vit_jax.layers.attention import attend
from vit_jax.layers.kernels import blockwise, checking, choosing, cudnn, splash
from vit_jax.layers.kernels.checking import Trial
from vit_jax.runtime import hardware, meshes

PADDING, CAUSAL = (True, False, False, True), (False, False, True, True)


@pytest.fixture(autouse=True)
def forget():
    """What was traced or checked with another test's stand-ins."""
    cached = checking.fault, choosing._say_once
    yield
    for each in cached:
        each.cache_clear()
    jax.clear_caches()


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    choosing._say_once.cache_clear()
    caplog.set_level(logging.INFO, log.name)
    return caplog


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(choosing, "_LONG", dict(cpu=16, gpu=16, tpu=16))
    monkeypatch.setattr(blockwise, "_CACHED_SCORES", 100)
    monkeypatch.setattr(blockwise, "_FEWEST_ROWS", 7)


@pytest.fixture
def gpu(monkeypatch):
    """Without a GPU, XLA's version of the call stands in for cuDNN, and holds it to its limits."""
    real = jax.nn.dot_product_attention

    def stand_in(query, key, value, implementation, **options):
        assert implementation == "cudnn" and query.shape[1] % 2 == key.shape[1] % 2 == 0
        for name in {"mask", "bias"} & options.keys():
            assert options[name].shape[2:] == (query.shape[1], key.shape[1])
        return real(query, key, value, implementation="xla", **options)

    if jax.default_backend() != "gpu":
        monkeypatch.setattr(hardware, "platform", lambda: "gpu")
        monkeypatch.setattr(cudnn, "runs_on", lambda _: True)
        monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)


def tokens(*batch, dtype="float32"):
    shapes = [(*batch, length, 2, 8) for length in (17, 21, 21)]
    return [jnp.asarray(2 * random_images(*x, seed=n), dtype) for n, x in enumerate(shapes)]


def assert_as_plain(function, *inputs, tolerance=2e-5):
    with choosing.plain_only(True):
        expected = jax.jit(function)(*inputs)
    found = jax.jit(function)(*inputs)
    assert_trees_close(*(jax.tree.map(jnp.float32, x) for x in (found, expected)), tolerance)


def with_gradient(function):
    def both(*inputs):
        output, backward = jax.vjp(function, *inputs)
        return dict(output=output, backward=backward(jnp.cos(output)))

    return both


TRIALS = [
    dict(),
    dict(bias=True),
    dict(mask=PADDING, dropout=True),
    dict(mask=CAUSAL),
    dict(dropout=True),
]


@pytest.mark.parametrize("kernel", [blockwise.for_cache, blockwise.for_accelerator])
@pytest.mark.parametrize("options", [{}, dict(bias=True, mask=PADDING, dropout=True)])
def test_the_blockwise_form_equals_the_equations(small_blocks, kernel, options):
    assert checking.largest_gap(kernel, Trial(17, 21, 8, "float32", **options)) < 1e-5


@pytest.mark.parametrize("options", TRIALS)
def test_cudnn_equals_the_equations_at_odd_lengths(gpu, options):
    assert not checking.fault(cudnn.attend, Trial(97, 97, **options))


@pytest.mark.parametrize("mask", slow_but([None, (PADDING,)], 1))
def test_the_pallas_kernel_equals_the_equations_in_its_interpreter(monkeypatch, mask):
    make = splash_attention.make_splash_mha_single_device
    interpreted = functools.partial(make, interpret=True)
    monkeypatch.setattr(splash_attention, "make_splash_mha_single_device", interpreted)
    monkeypatch.setattr(splash, "_BLOCKS", (128,))
    assert not checking.fault(splash.attend, Trial(129, 201, mask=mask))


@pytest.mark.parametrize("path", ["small_blocks", "gpu"])
def test_windows_a_blind_query_and_dropout_come_out_as_in_the_equations(request, path, said):
    request.getfixturevalue(path)
    dtype, tolerance = ("bfloat16", 4e-2) if path == "gpu" else ("float32", 2e-5)
    mask = (random_images(2, 1, 1, 17, 21) > 0) & (np.arange(17) != 3)[:, None]
    bias = np.where(np.tri(17, 21), random_images(3, 2, 17, 21), -np.inf).astype(np.float32)

    def twice(query, key, value, bias):
        noise = dict(dropout=0.3, dropout_key=jax.random.key(5))
        masked = attend(query, key, value, mask=mask, **noise)
        return jnp.stack([attend(query, key, value, bias=bias), masked])

    with jax.set_mesh(meshes.create_mesh()):
        assert_as_plain(with_gradient(twice), *tokens(2, 3, dtype=dtype), bias, tolerance=tolerance)
    expected = "cuDNN's fused kernel" if path == "gpu" else "the blockwise form"
    assert said.messages == [f"Attention uses {expected}."]


def energy(query, key, value):
    return jnp.sin(attend(query, key, value)).sum()


def looped(*inputs):
    step = jax.checkpoint(lambda total, _: (total + energy(inputs[0] * total, *inputs[1:]), None))
    return jax.lax.scan(step, 0.5, length=1)[0]


def along(function):
    return lambda *x: jax.jvp(function, x, jax.tree.map(jnp.cos, x))[1]


@pytest.mark.parametrize(
    "function",
    slow_but(
        [
            along(energy),
            along(jax.grad(energy, (0, 1, 2))),
            jax.grad(lambda *x: jnp.square(jax.grad(looped)(*x)).sum(), (0, 1, 2)),
            jax.grad(along(energy), (0, 1, 2)),
            jax.vmap(jax.grad(energy, (0, 1, 2))),
            jax.grad(lambda q, k, v: jax.vmap(energy, (0, None, None))(q, k[0], v[0]).sum(), 1),
        ],
        *(0, 1, 2, 5),
    ),
)
def test_every_derivative_and_vmap_work(small_blocks, function):
    assert_as_plain(lambda *x: dict(result=function(*x)), *tokens(2), tolerance=1e-4)


def test_it_works_eagerly_and_in_a_users_shard_map(small_blocks):
    inputs, mesh = tokens(2), jax.sharding.Mesh(jax.devices(), "rows")
    rows = jax.P("rows")
    mapped = jax.shard_map(jax.grad(energy), mesh=mesh, in_specs=rows, out_specs=rows)
    assert_trees_close(dict(x=jax.jit(mapped)(*inputs)), dict(x=jax.grad(energy)(*inputs)))


def test_the_memory_of_a_gradient_is_linear_in_the_tokens():
    def scratch(length):
        shapes = [jax.ShapeDtypeStruct((1, length, 2, 16), "float32")] * 3
        compiled = jax.jit(jax.grad(energy, (0, 1, 2))).lower(*shapes).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(8192) < 2.2 * scratch(4096) < 2 * 4096**2 * 4  # Both heads' scores.


@pytest.mark.parametrize(
    "fields",
    slow_but(
        [
            {"mesh.model": 2},
            {"sam.rho": 0.1, "sam.group_size": 4},
            {"mesh.fsdp": 2, "accum_steps": 2},
        ],
        1,
    ),
)
@pytest.mark.long
def test_a_sharded_step_is_that_of_the_equations(small_blocks, fields, said):
    def step():
        model = SMALL | dict(patch_size=2, depth=1, pool="average", attention_dropout=0.2)
        return one_step(classifier(model, **fields))[0]

    with choosing.plain_only(True):
        expected = step()
    assert not said.messages
    assert_trees_close(step(), expected)
    assert said.messages == ["Attention uses the blockwise form."]


@pytest.mark.parametrize("fault", ["ignores the lengths", "raises"])
def test_a_kernel_that_fails_on_this_machine_is_not_used(gpu, monkeypatch, said, fault):
    def broken(query, key, value, **_):
        if fault == "raises":
            raise RuntimeError("No engine.")
        return jnp.einsum(
            "nhqk,nkhd->nqhd", jax.nn.softmax(jnp.einsum("nqhd,nkhd->nhqk", query, key)), value
        )

    monkeypatch.setattr(jax.nn, "dot_product_attention", broken)
    assert_as_plain(lambda *x: dict(y=attend(*x)), *tokens(2, dtype="bfloat16"), tolerance=0)
    assert ("No engine." if fault == "raises" else "it is off by") in said.messages[0]
    assert said.messages[1:] == ["Attention uses the plain equations."]


@pytest.mark.parametrize(
    ("capability", "expected"), [("7.5", False), ("8.0", True), ("10.0", True), ("gfx90a", False)]
)
def test_cudnn_is_for_ampere_and_later(capability, expected):
    assert cudnn.runs_on(SimpleNamespace(compute_capability=capability)) is expected


@pytest.fixture
def lowered(monkeypatch):
    """A recipe's step on the mesh of two devices, as it is written for another platform."""
    monkeypatch.setattr(cudnn, "runs_on", lambda _: True)
    monkeypatch.setattr(checking, "fault", lambda *_: "")
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91_200)

    def lower(platform, config, **fields):
        monkeypatch.setattr(hardware, "platform", lambda: platform.replace("cuda", "gpu"))
        fitted = planned(config, dtype="bfloat16", accum_steps=1, **fields)
        with jax.set_mesh(fitted.stepper.mesh):
            traced = fitted.stepper.step.trace(fitted.stepper.abstract_state, fitted.batch)
            return traced.lower(lowering_platforms=(platform,)).as_text()

    return lower


SIZES = dict(num_classes=10, train_size=1000, batch=4)


@pytest.mark.parametrize(
    ("config", "model"),
    [
        ("pretrain:imagenet", dict(depth=2)),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in (
                ("pretrain:swin", dict(depths=(2,), heads=(3,))),
                ("bert:pretrain_base", dict(depth=2)),
                ("translate:wmt14_base", dict(encoder_depth=1, decoder_depth=1)),
                ("pretrain:deit", dict(name="deit_b16_distilled", depth=2)),
                ("pretrain:imagenet", dict(name="hybrid", depth=2, stem_depths=(1, 1, 1))),
                ("segment:setr_ade20k", dict(depth=4, remat=False)),
                ("video:vivit_kinetics400", dict(depth=2, remat=False)),
                ("video:timesformer_kinetics400", dict(depth=2)),
                ("perceiver:modelnet40", dict(remat=False)),
            )
        ),
    ],
)
def test_every_familys_step_holds_cudnns_call(lowered, config, model):
    sizes = {} if config.startswith(("bert", "translate")) else SIZES
    text = lowered("cuda", config, model=model, **sizes)
    passes = re.findall(r"custom_call @__cudnn\$fmha\w*Softmax(Backward)?\(", text)
    assert passes.count("") == passes.count("Backward") > 0  # So no forward pass runs twice.


@pytest.mark.parametrize(("resolution", "calls"), [(384, 0), (512, 3)])
def test_a_tpu_gets_the_pallas_kernel_for_long_sequences(lowered, resolution, calls):
    text = lowered("tpu", "pretrain:imagenet", model=dict(depth=2), resolution=resolution, **SIZES)
    assert text.count("@tpu_custom_call") == calls  # One forward, and two backward.
