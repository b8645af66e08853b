import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    SMALL,
    assert_close,
    assert_trees_close,
    random_images,
    random_variables,
    slow_but,
)

import vit_jax
from vit_jax.models.common.registry import find_model
from vit_jax.runtime import hardware, precision

IMAGES = random_images(4, 8, 12, 3)


def small(dtype="float32", **options):
    return vit_jax.create_model("vit", 5, dtype=dtype, **SMALL | options)


def value_and_grad(model, variables, **kwargs):
    def loss(variables):
        output = model.apply(variables, IMAGES, **kwargs)
        return jnp.sin(output[0] if "mutable" in kwargs else output).sum()

    return jax.jit(jax.value_and_grad(loss))(variables)


def test_names():
    spellings = ["ViT-B/16", "ViT-B_16", "VIT_B16", "ViT-Ti/4", "ViT-g/14", "ViT-G/14"]
    expected = ["vit_b16"] * 3 + ["vit_ti4", "vit_g14", "vit_bigg14"]
    assert [find_model(name).name for name in spellings] == expected
    g = vit_jax.create_model("ViT-g/14")
    assert (g.width, g.depth, g.mlp_dim, g.heads) == (1408, 40, 6144, 16)
    assert vit_jax.create_model("vit_s7").patch_size == 7


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("vit_b61x", {}, "Did you mean 'vit_b"),
        ("vit_b16", dict(dept=2), "Did you mean 'depth'"),
        ("vit_b16", dict(pool="avg"), "token, average, attention"),
        ("vit_b16", dict(heads=7), r"heads \(7\) must divide width \(768\)"),
        ("vit_b16", dict(dropout=1.0), "dropout must be"),
        ("vit_b16", dict(remat="no"), "must be of type bool"),
        ("vit_b16", dict(dtype="float16"), "Did you mean 'bfloat16'"),
    ],
)
def test_bad_models_are_refused(name, options, message):
    with pytest.raises(vit_jax.UserError, match=message):
        vit_jax.create_model(name, **options)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"remat": True}, {"scan": True}, {"remat": 1, "scan": 1}])
def test_remat_and_scan_change_neither_variables_nor_results(options):
    plain, other = small(), small(**options)
    key = jax.random.key(0)
    assert_trees_close(jax.jit(other.init)(key, IMAGES), jax.jit(plain.init)(key, IMAGES), 0)
    variables = random_variables(plain, IMAGES)
    assert_trees_close(value_and_grad(other, variables), value_and_grad(plain, variables))


def test_the_class_token_shortcut_is_exact_and_off_under_inspection():
    model = small()
    variables = random_variables(model, IMAGES)
    whole = value_and_grad(model, variables, mutable="intermediates")
    assert_trees_close(value_and_grad(model, variables), whole)
    for each in (model, small(scan=True, remat=True)):
        apply = functools.partial(each.apply, mutable="intermediates")
        last = jax.eval_shape(apply, variables, IMAGES)[1]["intermediates"]["encoder"]["block_1"]
        assert last["output"].shape == (4, 7, 16)
        assert last["attention"]["weights"].shape == (4, 2, 7, 7)


@pytest.mark.parametrize("scan", slow_but([False, True], 0))
@pytest.mark.parametrize("option", ["dropout", "attention_dropout", "drop_path"])
def test_regularisers_act_in_training_only_and_on_each_example(option, scan):
    model = small(scan=scan, remat=scan, **{option: 0.5})
    variables, same = random_variables(model, IMAGES), IMAGES[:1].repeat(16, 0)
    apply = jax.jit(model.apply, static_argnames="train")
    assert_close(apply(variables, same), jax.jit(small().apply)(variables, same))
    noisy = apply(variables, same, train=True, rngs={"dropout": jax.random.key(1)})
    assert np.ptp(np.asarray(noisy), axis=0).max() > 1e-3


@pytest.mark.parametrize(
    "options", slow_but([{}, dict(pool="attention", positions="sincos2d", scan=True)], 0)
)
def test_bfloat16_computes_in_16_bits_on_float32_weights(options):
    model = small("bfloat16", **options)
    shapes = jax.eval_shape(model.init, jax.random.key(0), IMAGES)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(shapes)} == {"float32"}
    variables = random_variables(model, IMAGES)
    logits, exact = (jax.jit(m.apply)(variables, IMAGES) for m in (model, small(**options)))
    assert logits.dtype == jnp.float32
    assert 1e-5 < np.abs(logits - exact).max() < 0.05


@pytest.mark.parametrize(
    ("platform", "capability", "version", "flags", "faster"),
    [
        ("tpu", None, (0, 10, 2), set(), True),
        ("gpu", "9.0", (0, 10, 2), set(), True),
        ("gpu", "7.5", (0, 12, 1), set(), False),
        ("cpu", None, (0, 12, 1), {"avx512_bf16"}, True),
        ("cpu", None, (0, 10, 2), {"avx512_bf16"}, False),
        ("cpu", None, (0, 12, 1), {"avx2"}, False),
    ],
)
def test_auto_takes_bfloat16_where_it_pays(
    monkeypatch, platform, capability, version, flags, faster
):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    monkeypatch.setattr(hardware, "devices", lambda: [device])
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr(precision, "cpu_flags", lambda: flags)
    assert vit_jax.create_model("vit_b16").dtype == ("bfloat16" if faster else "float32")


def test_a_size_that_the_patch_does_not_divide_is_refused():
    with pytest.raises(vit_jax.UserError, match=r"4 does not divide .* 8x13.*8x12"):
        small().init(jax.random.key(0), np.zeros((1, 8, 13, 3)))


def test_vmap_and_a_symbolic_batch():
    model = small()
    variables = random_variables(model, IMAGES)
    apply = jax.jit(functools.partial(model.apply, variables))
    assert_close(jax.vmap(apply)(IMAGES[:, None])[:, 0], apply(IMAGES))
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8, 12, 3"), jnp.float32)
    assert_close(jax.export.export(apply)(any_batch).call(IMAGES[:3]), apply(IMAGES)[:3])


@pytest.mark.slow
def test_a_users_own_pmap_step_equals_one_device_and_learns():
    model, tx, labels = small(), optax.sgd(0.1), np.arange(4)
    variables = random_variables(model, IMAGES)

    def step(variables, images, labels, axis=None):
        def loss(variables):
            logits = model.apply(variables, images, train=True)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        value, grads = jax.value_and_grad(loss)(variables)
        if axis:
            value, grads = jax.lax.pmean((value, grads), axis)
        return optax.apply_updates(variables, tx.update(grads, tx.init(variables))[0]), value

    devices = min(jax.local_device_count(), 2)
    parallel = jax.pmap(functools.partial(step, axis="batch"), "batch")
    copies = jax.tree.map(lambda x: np.stack([x] * devices), variables)
    single, losses = jax.jit(step), []
    for _ in range(5):
        copies, loss = parallel(
            copies, IMAGES.reshape(devices, -1, 8, 12, 3), labels.reshape(devices, -1)
        )
        variables, _ = single(variables, IMAGES, labels)
        losses.append(np.asarray(loss)[0])
    assert_trees_close(jax.tree.map(lambda x: np.asarray(x)[-1], copies), variables)
    assert losses[-1] < losses[0]
