"""SAM as an optax transformation, and in the trainer's step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    ROOT,
    SMALL,
    SMALL_FAMILIES,
    assert_trees_close,
    needs_two_devices,
    run_python,
    slow_but,
)
from step_helpers import classifier, configure, one_step

import vit_jax
from vit_jax.core.trees import named_leaves
from vit_jax.runtime import meshes
from vit_jax.training.step import Stepper


def update(tx, loss, params, state=None):
    state = tx.init(params) if state is None else state
    updates, state = tx.update(jax.grad(loss)(params), state, params, grad_fn=jax.grad(loss))
    return optax.apply_updates(params, updates), state


def half_square(w):
    return sum((x**2).sum() for x in jax.tree.leaves(w)) / 2


def test_one_step_by_hand_with_one_norm_over_all_arrays():
    tx, params = vit_jax.sam(optax.sgd(0.1), rho=0.5), {"a": jnp.array(3.0), "b": jnp.array(4.0)}
    moved, _ = jax.jit(functools.partial(update, tx, half_square))(params)
    assert moved == pytest.approx({"a": 2.67, "b": 3.56})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_zero_gradient_gives_no_nan_and_types_are_kept(dtype):
    seen = []

    def grad_fn(params):
        seen.append(params)
        return params

    tx = vit_jax.sam(optax.sgd(0.1), rho=4.0)
    for start, uphill in ((0, 0), (200, 202)):  # The latter's square overflows float16.
        params = jnp.full(4, start, dtype)
        updates, _ = tx.update(params, tx.init(params), params, grad_fn=grad_fn)
        assert (seen[-1].dtype, seen[-1].tolist()) == (dtype, [uphill] * 4)
        assert np.isfinite(np.float32(updates)).all()


def test_it_agrees_with_optaxs_opaque_mode():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 16, 5))
    ours = theirs = {"w": jnp.array(rng.normal(size=(5, 5))), "b": jnp.zeros(5)}

    def loss(params):
        return ((jnp.tanh(x @ params["w"] + params["b"]) - y) ** 2).sum()

    inner = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.05, weight_decay=0.1))
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.7))
    reference = optax.contrib.sam(inner, ascent, opaque_mode=True)
    step = jax.jit(functools.partial(update, vit_jax.sam(inner, 0.7), loss))
    our_state, state = inner.init(ours), reference.init(theirs)
    for _ in range(5):
        ours, our_state = step(ours, our_state)
        grads, again = jax.grad(loss)(theirs), lambda params, _: jax.grad(loss)(params)
        updates, state = reference.update(grads, state, theirs, grad_fn=again)
        theirs = optax.apply_updates(theirs, updates)
    assert_trees_close(ours, theirs, 1e-6)


@pytest.mark.parametrize(("axis_name", "expected"), [("i", 1.5), (None, 2.0)])
@needs_two_devices
def test_under_pmap_each_device_perturbs_alone_or_all_as_one(axis_name, expected):
    tx = vit_jax.sam(optax.sgd(1.0), 0.5, axis_name=axis_name)

    @functools.partial(jax.pmap, axis_name="i")
    def step(w, a, c):
        def grad_fn(w):
            own = jax.grad(lambda w: 0.5 * a * (w - c) ** 2)(w)
            return own if axis_name else jax.lax.pmean(own, "i")

        return tx.update(grad_fn(w), tx.init(w), w, grad_fn=grad_fn)[0]

    updates = step(np.zeros(2), np.float32([1, 3]), np.float32([1, -1]))
    assert updates.tolist() == [-expected] * 2


def test_it_chains_and_takes_an_injected_rho():
    make = optax.inject_hyperparams(lambda rho: vit_jax.sam(optax.sgd(0.1), rho))
    tx = optax.chain(optax.identity(), make(rho=optax.constant_schedule(0.5)))
    moved, _ = jax.jit(functools.partial(update, tx, half_square))(jnp.array([3.0, 4.0]))
    assert moved.tolist() == pytest.approx([2.67, 3.56])


def test_mistakes_are_named():
    tx, w = vit_jax.sam(optax.sgd(0.1)), jnp.ones(2)
    with pytest.raises(vit_jax.UserError, match="grad_fn="):
        tx.update(w, tx.init(w), w)
    with pytest.raises(vit_jax.UserError, match="the gradient alone"):
        tx.update(w, tx.init(w), w, grad_fn=jax.value_and_grad(half_square))
    with pytest.raises(vit_jax.UserError, match="rho must be"):
        vit_jax.sam(optax.sgd(0.1), rho=-1)
    with pytest.raises(vit_jax.UserError, match=r"group_size \(3\) must divide batch \(8\)"):
        configure(batch=8, sam=dict(rho=0.1, group_size=3))


class Parabolas(vit_jax.Task):
    """Each row's loss is `weight` x 0.5 a (w - c)^2, where noise from the key moves c."""

    def init(self, key):
        return {"params": {"w": jnp.zeros(())}}

    def batches(self):
        raise AssertionError

    def loss(self, variables, batch, key):
        c = batch["c"] + batch["noise"] * jax.random.normal(key, batch["c"].shape)
        losses = 0.5 * batch["a"] * (variables["params"]["w"] - c) ** 2
        return vit_jax.Loss((batch["weight"] * losses).sum(), batch["weight"].sum())


def gradient(a, c, rho, group_size=None, *, weight=1, noise=0, fsdp=1, **fields):
    sam = dict(rho=rho, group_size=group_size)
    config = configure(optimizer="sgd", base_lr=1.0, batch=len(a), sam=sam, **fields)
    stepper = Stepper(Parabolas(config), meshes.create_mesh(fsdp))
    columns = np.broadcast_arrays(*map(np.float32, (a, c, weight, noise)))
    batch = dict(zip(("a", "c", "weight", "noise"), columns, strict=True))
    state, means = stepper.step(stepper.create_state({}), batch)
    return -state.variables["params"]["w"].item(), means["loss"].compute().item()


@pytest.mark.parametrize(
    ("rho", "group_size", "expected"), [(0.5, 1, 1.5), (0.5, 2, 2), (0.5, None, 2), (0, 1, 1)]
)
def test_groups_by_hand(rho, group_size, expected):
    assert gradient([1, 3], [1, -1], rho, group_size) == (expected, 1.0)


@pytest.mark.parametrize("fsdp", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("accum_steps", slow_but([1, 2, 3], 1))
@pytest.mark.parametrize("group_size", [1, 4, 6, 12])
def test_groups_are_runs_of_rows_whatever_the_parts_and_the_mesh(group_size, accum_steps, fsdp):
    rng = np.random.default_rng(0)
    a, c, weight = rng.uniform(1, 3, 12), rng.normal(size=12), rng.integers(3, size=12)
    total = 0
    for rows in np.arange(12).reshape(-1, group_size):
        w = 0.5 * np.sign((weight * a * -c)[rows].sum())
        total += (weight * a * (w - c))[rows].sum()
    found, _ = gradient(a, c, 0.5, group_size, weight=weight, fsdp=fsdp, accum_steps=accum_steps)
    assert found == pytest.approx(total / weight.sum(), abs=1e-6)


@pytest.mark.parametrize("accum_steps", [1, 2])
def test_both_passes_draw_the_same_noise(accum_steps):
    """Then the step uphill adds just its own length to this gradient."""
    fields = dict(noise=1, accum_steps=accum_steps)
    plain, sharp = (gradient([1] * 8, 0, rho, **fields)[0] for rho in (0, 5))
    assert sharp == pytest.approx(plain + 5 * np.sign(plain), abs=1e-5)


@pytest.mark.slow
def test_batchnorm_has_a_plain_steps_statistics_and_one_group(caplog):
    def step(**sam):
        model = dict(name="resnet", **SMALL_FAMILIES["resnet"] | {"depths": (1,)})
        return one_step(classifier(model, accum_steps=2, sam=sam))[0]

    plain, whole, grouped = step(rho=0), step(rho=0.5), step(rho=0.5, group_size=2)
    assert "batch_stats from the whole batch" in caplog.text
    assert_trees_close(whole["batch_stats"], plain["batch_stats"], 1e-6)
    assert_trees_close(grouped, whole, 0)
    with pytest.raises(AssertionError):
        assert_trees_close(whole["params"], plain["params"], 1e-3)


@pytest.mark.slow
def test_in_bfloat16_it_changes_the_gradient_as_in_float32():
    def change(dtype):
        plain, sharp = (
            one_step(classifier(SMALL, dtype=dtype, sam=dict(rho=rho)))[0] for rho in (0, 0.2)
        )
        assert {x.dtype.name for x in jax.tree.leaves(sharp)} == {"float32"}
        pairs = zip(named_leaves(plain).values(), named_leaves(sharp).values(), strict=True)
        return np.concatenate([np.ravel(b - a) for a, b in pairs])

    low, full = change("bfloat16"), change("float32")
    assert np.linalg.norm(low - full) < 0.1 * np.linalg.norm(full)


ON_EIGHT = f"""
import sys
sys.path.insert(0, {str(ROOT / "tests/support")!r})
import jax, numpy as np
from helpers import SMALL, assert_trees_close
from step_helpers import classifier, one_step
from vit_jax.runtime import hardware

model = SMALL | dict(depth=1, dropout=0.2, attention_dropout=0.1)
for group_size, accum_steps, meshes in eval(sys.argv[1]):
    def step(devices, fsdp, tensor):
        fields = dict(sam=dict(rho=0.5, group_size=group_size), augment=dict(mixup=0.8))
        fields |= dict(batch=32, accum_steps=accum_steps, mesh=dict(fsdp=fsdp, model=tensor))
        with hardware.pretending(jax.devices()[:devices]):
            return one_step(classifier(model, **fields))[0]

    alone = step(1, 1, 1)
    for mesh in meshes:
        assert_trees_close(step(8, *mesh), alone, 1e-5)
        print("same")
"""


@pytest.mark.slow
def test_the_update_is_the_same_on_1_and_8_devices():
    cases = [
        (2, 1, [(1, 1), (1, 2)]),
        (4, 1, [(1, 1)]),
        (8, 1, [(1, 1), (8, 1), (2, 2)]),
        (4, 2, [(1, 1), (8, 1)]),
        (16, 4, [(1, 1)]),
        (None, 2, [(1, 1), (8, 1)]),
    ]
    printed = run_python("-c", ON_EIGHT, repr(cases), devices=8)
    assert printed.count("same") == sum(len(meshes) for _, _, meshes in cases)


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [1, 2])
def test_more_groups_take_no_more_memory(fsdp):
    def scratch_bytes(group_size):
        fields = dict(batch=32, sam=dict(rho=0.1, group_size=group_size), mesh=dict(fsdp=fsdp))
        fitted = classifier(SMALL | dict(width=128, mlp_dim=1024, patch_size=8), **fields)
        with jax.set_mesh(fitted.stepper.mesh):
            lowered = fitted.stepper.step.lower(fitted.stepper.abstract_state, fitted.batch)
            return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(2) <= 1.05 * scratch_bytes(8)
