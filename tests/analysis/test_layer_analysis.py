"""CKA and receptive fields."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import SMALL, SMALL_FAMILIES, assert_close, random_net, random_pixels
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ortho_group

from vit_jax import UserError, analysis
from vit_jax.analysis.cka import alignment
from vit_jax.analysis.receptive_field import radius
from vit_jax.data.video.preprocessing import Clips


def hsic(x, y):
    """Song et al. (2012), equation 5."""
    n, (a, b) = len(x), (z @ z.T - np.diag((z * z).sum(1)) for z in (x, y))
    terms = np.trace(a @ b) + a.sum() * b.sum() / (n - 1) / (n - 2) - 2 * (a @ b).sum() / (n - 2)
    return terms / n / (n - 3)


def plain_cka(x, y):
    x, y = (np.float64(z).reshape(len(z), -1) for z in (x, y))
    return hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y))


def streamed(x, y, batches=1):
    pairs = zip(np.split(x, batches), np.split(y, batches), strict=True)
    return alignment(((a @ a.T)[None], (b @ b.T)[None]) for a, b in pairs)[0, 0]


def related(count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 6))
    return x, np.tanh(x @ rng.normal(size=(6, 9))) + rng.normal(size=(count, 9)) / 2


@given(st.integers(4, 30), st.integers(0, 99), st.floats(0.01, 100))
def test_cka_ignores_rotation_scale_and_shift(count, seed, scale):
    x, y = related(count, seed)
    moved = scale * (x @ ortho_group.rvs(6, random_state=seed) + 3)
    assert_close(streamed(x, y), plain_cka(x, y), 1e-9)
    assert_close(streamed(moved, y), streamed(y, x), 1e-8)
    assert_close(streamed(moved, x), 1, 1e-8)


def test_batches_are_summed_before_the_ratio_and_near_the_whole():
    x, y = related(800, 0)
    parts = list(zip(np.split(x, 50), np.split(y, 50), strict=True))
    xy, xx, yy = (sum(hsic(p[i], p[j]) for p in parts) for i, j in ((0, 1), (0, 0), (1, 1)))
    assert_close(streamed(x, y, 50), xy / np.sqrt(xx * yy), 1e-9)
    assert abs(streamed(x, y, 50) - plain_cka(x, y)) < 0.03
    assert abs(streamed(x, np.roll(y, 1, 0), 50)) < 0.05
    assert streamed(x, x * [9, 1, 1, 1, 1, 1]) < 0.7


@pytest.mark.slow
def test_two_models_in_one_batch_give_the_full_cka():
    vit = random_net("vit", **SMALL, remat=True, scan=True)
    resnet = random_net("resnet", (16, 24), **SMALL_FAMILIES["resnet"])
    images = random_pixels(11, 8, 12, 3)
    inputs = np.stack([vit.preprocess(image) for image in images])
    blocks = vit.model.apply(vit.variables, inputs, mutable="intermediates")[1]["intermediates"]
    ours = [blocks["encoder"][f"block_{n}"]["output"] for n in (0, 1)]
    theirs = resnet.feature_maps(np.stack([resnet.preprocess(image) for image in images]))
    found = analysis.cka(vit, images, resnet)
    assert found.other_layers == ["encoder/stage_0_block_0", "encoder/stage_1_block_0"]
    assert_close(found.similarity, [[plain_cka(x, y) for y in theirs] for x in ours])


def test_layers_come_in_the_order_in_which_they_run():
    net = random_net("vit", **SMALL | dict(depth=11))
    found = analysis.cka(net, random_pixels(10, 8, 12, 3), every_layer=True, batch=4)
    inner = ["attention_norm", *(f"attention/{x}" for x in ("query", "key", "value", "out"))]
    inner += ["mlp_norm", "mlp/up", "mlp/down", ""]
    blocks = [f"encoder/block_{n}/{name}".rstrip("/") for n in range(11) for name in inner]
    assert found.layers == ["embedding", *blocks, "norm", "head"]
    assert found.count == 8  # The two that are left over make no batch.
    assert_close(np.diag(found.similarity), np.ones(len(found.layers)))


def test_cka_of_video_models_and_perceivers():
    clips, view = random_pixels(6, 2, 8, 8, 3), Clips((8, 8), frames=2)
    video = random_net("timesformer", view=view, **SMALL, attention="space")
    assert analysis.cka(video, clips).similarity.shape == (2, 2)
    small = dict(latents=4, width=8, cross_attends=2, depth=1, heads=2, bands=2)
    perceiver = random_net("perceiver", **small)
    layers = analysis.cka(perceiver, clips[:, 0]).layers
    assert layers == ["cross_0", "tower_0/block_0", "cross_1", "tower_0/block_0"]
    with pytest.raises(UserError, match="same inputs, unlike images, videos"):
        analysis.cka(video, clips, perceiver)
    with pytest.raises(UserError, match="no place in an image"):
        analysis.receptive_fields(perceiver, clips[:, 0])
    with pytest.raises(UserError, match="takes videos"):
        analysis.attention_distance(video, clips)


def test_too_few_or_equal_images_are_refused():
    net, images = random_net("vit", **SMALL), random_pixels(3, 8, 12, 3)
    with pytest.raises(UserError, match="needs 4 or more images, and has 3"):
        analysis.cka(net, images)
    with pytest.raises(UserError, match="batch must be at least 4"):
        analysis.cka(net, images, batch=3)
    with pytest.raises(UserError, match="all the same"):
        analysis.cka(net, [images[0]] * 4)
    with pytest.raises(UserError, match="needs 1 or more images, and has 0"):
        analysis.receptive_fields(net, [])


@pytest.mark.slow
def test_a_convolutions_field_is_the_square_that_it_reads():
    net = random_net("convnext", (40, 48), patch_size=2, widths=(4,), depths=(2,))
    images = random_pixels(3, 40, 48, 3)
    found = analysis.receptive_fields(net, images, batch=2)
    for field, reach in zip(found.fields, (3, 6), strict=True):
        inside = np.zeros((20, 24), bool)
        inside[10 - reach : 11 + reach, 12 - reach : 13 + reach] = True
        np.testing.assert_array_equal(field > 0, np.kron(inside, np.ones((2, 2), bool)))
    assert_close(analysis.receptive_fields(net, images, batch=3).fields, found.fields, 1e-6)
    assert radius(np.array([[0.5, 0, 0, 0, 0, 0, 0.5]])) == 3


def test_a_vit_without_attention_sees_only_the_central_patch():
    net = random_net("vit", (12, 20), **SMALL)
    variables = jax.tree.map(np.copy, net.variables)
    variables["params"]["encoder"]["block_0"]["attention"]["out"]["kernel"][:] = 0
    net = dataclasses.replace(net, variables=variables)
    first, second = analysis.receptive_fields(net, random_pixels(12, 20, 3)).fields
    assert_close(first[4:8, 8:12].sum(), 1)
    assert (second > 0).all()
