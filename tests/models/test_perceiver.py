import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, assert_trees_close, random_images, random_variables, slow_but

import vit_jax
from vit_jax.layers.adapters import GridAdapter, Tokens, fourier_features
from vit_jax.layers.roles import Roles
from vit_jax.models.common.shapes import measure
from vit_jax.training.optim.optimizers import create_optimizer
from vit_jax.training.stacking import STACK

SMALL = dict(latents=5, width=12, cross_attends=3, depth=1, heads=2, bands=3)
BOTH = dict(inputs=("video", "audio"), video_patch=(2, 2, 2), audio_patch=(4,))


def small(inputs, /, **options):
    model = vit_jax.create_model("perceiver", 4, dtype="float32", **SMALL | options)
    return model, random_variables(model, inputs)


def both():
    return dict(video=random_images(2, 4, 4, 6, 3), audio=random_images(2, 22))


def test_the_frequencies_rise_evenly_to_half_the_resolution():
    features = fourier_features(jnp.array([0.05]), 6, [10])
    assert_close(np.arctan2(features[1:7], features[7:]) / np.pi / 0.05, [1, 1.8, 2.6, 3.4, 4.2, 5])
    assert fourier_features(jnp.zeros((7, 2)), 64, [224, 224]).shape == (7, 258)


def test_the_imagenet_model_has_the_papers_size_and_its_work_is_linear():
    assert round(measure(vit_jax.create_model("perceiver")).params, -5) == 44_900_000
    model = vit_jax.create_model("perceiver", **SMALL)
    first, second, third = (measure(model, (rows, 224, 3)).macs for rows in (100, 200, 300))
    assert third - second == second - first > 0


def test_a_token_is_its_patch_and_its_place():
    video = random_images(1, 4, 6, 9, 2)
    values = GridAdapter((2, 3, 3), bands=2).apply({}, video).values.reshape(2, 2, 3, -1)
    assert_close(values[1, 0, 1, :36], video[0, 2:, :3, 3:6].ravel(), 0)
    assert_close(values[1, 0, 1, 36:], fourier_features(jnp.array([1.0, -1, 0]), 2, [2, 2, 3]))


@pytest.mark.parametrize("positions", slow_but(["fourier", "learned"], 0))
def test_permuting_the_inputs_with_their_positions_changes_nothing(positions):
    images = random_images(2, 5, 7, 3)
    model, variables = small(images, positions=positions, position_width=6)
    tokens, order = model.apply(variables, images, method="tokens"), np.arange(35) * 11 % 35
    forward = jax.jit(model.apply, static_argnames="method")
    logits = forward(variables, Tokens(tokens.values[:, order], None), method="from_tokens")
    assert_close(logits, forward(variables, images))
    without = images.reshape(2, 35, 3)[:, order].reshape(images.shape)
    assert np.abs(forward(variables, without) - logits).max() > 1e-3


@pytest.mark.slow
def test_padding_is_masked_in_the_logits_and_the_gradient():
    points = random_images(2, 9, 3)
    model, variables = small(points, inputs="points")
    padded = np.insert(points, [0, 4, 9], np.nan, axis=1)
    both = jax.jit(jax.value_and_grad(lambda v, x: jnp.square(model.apply(v, x)).sum()))
    for actual, expected in zip(both(variables, padded), both(variables, points), strict=True):
        assert_trees_close({"x": actual}, {"x": expected})


@pytest.mark.slow
def test_shared_weights_equal_copies():
    images = random_images(2, 3, 4, 3)
    model, variables = small(images)
    params = dict(variables["params"])
    assert {"cross_0", "cross_1", "tower_0"} == {n for n in params if n[:5] in ("cross", "tower")}
    params |= {f"tower_{n}": params["tower_0"] for n in (1, 2)}
    params |= {f"{name}_2": params[f"{name}_1"] for name in ("cross", "input_norm")}
    apart = model.clone(share=False, scan=True, remat=True)
    assert_close(apart.apply({"params": params}, images), model.apply(variables, images))


@pytest.mark.slow
def test_each_modality_has_its_embedding_and_dropout_never_takes_all():
    inputs = both()
    model, variables = small(inputs, **BOTH, modality_dropout=(0.5, 0.2))
    values, mask = model.apply(variables, inputs, method="tokens")
    assert mask.shape == (2, 12 + 6) and mask.all()
    for kind, row in (("video", 0), ("audio", -1)):
        own = variables["params"][f"{kind}_token"]
        assert_close(values[1, row, -len(own) :], own, 0)

    many = {kind: x.repeat(1000, 0) for kind, x in inputs.items()}
    many["audio"][1000:] = np.nan
    rngs = {"dropout": jax.random.key(0)}
    mask = model.apply(variables, many, True, method="tokens", rngs=rngs).mask
    video, audio = mask[:, 0], mask[:, -1]
    assert (video | audio).all() and not audio[1000:].any()
    assert_close([1 - video[:1000].mean(), 1 - audio[:1000].mean()], [0.4, 0.1], 0.05)


@pytest.mark.parametrize(
    ("options", "inputs", "message"),
    [
        (dict(inputs="sound"), None, "inputs"),
        (dict(heads=5), None, "heads must divide width"),
        (dict(video_patch=(8, 8)), None, "takes 3 number"),
        (dict(modality_dropout=(0.1, 0.1)), None, "a share for each"),
        (dict(image_patch=(2, 2)), random_images(1, 4, 5, 3), "do not divide"),
        (dict(inputs="points"), random_images(9, 3), r"\[N, P, 3\]"),
        (BOTH, random_images(1, 8), "a dict of video and audio"),
    ],
)
def test_bad_options_and_inputs(options, inputs, message):
    with pytest.raises(vit_jax.UserError, match=message):
        small(inputs, **options)


def test_lamb_equals_optaxs_and_treats_a_stack_as_its_blocks():
    fields = dict(total_steps=9, warmup_steps=0, decay_type="constant", grad_norm_clip=0.0)
    config = vit_jax.load_config("perceiver:imagenet", **fields)
    params = {f"{n}/kernel": (n + 1) * random_images(3, 4, seed=n) for n in range(2)}

    def steps(optimizer, params):
        state = optimizer.init(params)
        for _ in range(3):
            updates, state = optimizer.update(jax.tree.map(jnp.sin, params), state, params)
            params = optax.apply_updates(params, updates)
        return params

    expected = steps(optax.lamb(config.base_lr, weight_decay=config.weight_decay), params)
    assert_trees_close(
        steps(create_optimizer(config, params, params, Roles()), params), expected, 1e-6
    )
    stack = {(name := f"tower/{STACK}/kernel"): np.stack(list(params.values()))}
    assert_close(
        steps(create_optimizer(config, stack, stack, Roles()), stack)[name],
        [*expected.values()],
        1e-6,
    )
