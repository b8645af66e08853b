import jax
import jax.numpy as jnp
import numpy as np
import numpy_video
import pytest
from helpers import SMALL, assert_close, random_images, random_variables, slow_but, write_native

import vit_jax
from vit_jax.core.trees import named_leaves
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.video.preprocessing import Clips
from vit_jax.models.common.registry import find_model
from vit_jax.models.common.shapes import measure
from vit_jax.training.optim.layer_decay import rate_scales
from vit_jax.weights.description import Description

VARIANTS = [
    *(f"vivit_{each}" for each in ("joint", "factorised_encoder", "factorised_attention")),
    *(f"timesformer_{each}" for each in ("space", "joint", "divided", "sparse", "axial")),
]


def saved(folder, name, view, **options):
    options = SMALL | options
    model = vit_jax.create_model(name, 5, dtype="float32", **options)
    arrays = named_leaves(random_variables(model, random_images(1, *view.shape)))
    write_native(folder, Description(name, options, 5, None, view), arrays)
    return folder


@pytest.fixture(scope="module")
def image_vit(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("vit"), "vit", Preprocessing((8, 12)))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, (6, 12, 20)) for name in VARIANTS),
        *(("timesformer_sparse", s) for s in [(4, 16, 8), (1, 4, 12)]),
    ],
)
def test_each_variant_is_full_attention_under_its_mask(name, shape):
    model = vit_jax.create_model(name, 5, dtype="float32", activation="relu", **SMALL)
    clips = random_images(2, *shape, 3)
    variables = random_variables(model, clips)
    variant = name.partition("_")[2]
    expected = [numpy_video.forward(variables["params"], clip, variant) for clip in clips]
    assert_close(jax.jit(model.apply)(variables, clips), expected)


@pytest.mark.parametrize(
    ("name", "classes", "params", "within"),
    [
        ("ViViT-B/16x2", 400, 88_954_000, 0),
        ("timesformer_b16", 400, 121_566_352, 0),
        ("timesformer_joint_b16", 400, 86_112_400, 0),
        ("timesformer_space_b16", 400, 86_106_256, 0),
        ("vivit_factorized_encoder_b16", 400, 115.1e6, 5e4),
        ("vivit_factorised_attention_b16", 400, 117.3e6, 5e4),
        ("timesformer_sparse_b16", 174, 121.4e6, 5e4),
        ("timesformer_axial_b16", 174, 156.8e6, 5e4),
    ],
)
@pytest.mark.slow
def test_published_sizes(name, classes, params, within):
    assert measure(vit_jax.create_model(name, classes)).params == pytest.approx(params, abs=within)


def test_scan_and_remat_change_nothing_and_feature_maps_keep_time():
    clips = random_images(2, 3, 8, 12, 3)
    model = vit_jax.create_model("timesformer_axial", 5, dtype="float32", **SMALL)
    variables = random_variables(model, clips)
    looped = model.clone(scan=True, remat=True)
    assert_close(jax.jit(looped.apply)(variables, clips), jax.jit(model.apply)(variables, clips))
    for each in (model, model.clone(attention="space")):
        maps = jax.eval_shape(lambda m=each: m.apply(variables, clips, method="feature_maps"))
        assert [x.shape for x in maps] == [(2, 3, 2, 3, 16)] * 2


@pytest.mark.slow
def test_a_timesformer_starts_as_its_vit_and_its_zeroed_dense_learns(image_vit):
    images = random_images(2, 8, 12, 3)
    clips, expected = np.repeat(images[:, None], 4, 1), vit_jax.load(image_vit)(images)
    assert_close(vit_jax.load(image_vit, model="timesformer_space", frames=4)(clips), expected)
    net = vit_jax.load(image_vit, model="timesformer", frames=4)
    assert_close(net(clips), expected)
    grads = jax.jit(jax.grad(lambda v: net.model.apply(v, clips)[:, 0].sum()))(net.variables)
    for block in ("block_0", "block_1"):
        assert not net.variables["params"]["encoder"][block]["time_gate"]["kernel"].any()
        assert jnp.abs(grads["params"]["encoder"][block]["time_gate"]["kernel"]).max() > 1e-4


def test_factorised_attention_starts_as_the_vit_of_each_frame(tmp_path):
    source = saved(tmp_path, "vit", Preprocessing((8, 12)), pool="average")
    clips = random_images(1, 4, 8, 12, 3)
    net = vit_jax.load(source, model="vivit_factorised_attention", frames=4)
    assert_close(net(clips)[0], vit_jax.load(source)(clips[0, 1::2]).mean(0))


@pytest.mark.parametrize("tubelet", slow_but([2, 3], 0))
def test_tubelets_from_an_image_kernel(image_vit, tubelet):
    clips, image = random_images(1, tubelet, 8, 12, 3), vit_jax.load(image_vit)

    def logits(method):
        options = dict(frames=tubelet, tubelet=tubelet, tubelet_init=method)
        return vit_jax.load(image_vit, model="vivit", **options)(clips)

    assert_close(logits("central"), image(clips[:, tubelet // 2]))
    assert_close(logits("inflate"), image(clips.mean(1)))
    fresh = vit_jax.load(image_vit, model="vivit", tubelet_init="random")
    assert "Initialised afresh: embedding/kernel." in fresh.report


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The head is all zeros")
@pytest.mark.parametrize(
    "options",
    [
        dict(distillation_token=True, pool="distilled"),
        pytest.param(dict(layer_scale=0.5, pool="token_and_average"), marks=pytest.mark.slow),
        pytest.param(
            dict(positions="sincos2d", pool="attention", pre_logits=8), marks=pytest.mark.slow
        ),
    ],
)
def test_every_variant_starts_from_any_vit(tmp_path, options):
    source = saved(tmp_path, "deit", Preprocessing((8, 12)), depth=1, **options)
    for name in VARIANTS:
        one = {"temporal_depth": 1} if "encoder" in name else {}
        net = vit_jax.load(source, model=name, frames=4, resolution=(12, 8), num_classes=3, **one)
        clips = random_images(2, 4, 12, 8, 3)
        assert jax.eval_shape(net.model.apply, net.variables, clips).shape == (2, 3)
        assert net.model.activation == "gelu_exact"
        assert all("temporal" in line for line in net.report if "afresh" in line)


@pytest.mark.parametrize("name", slow_but(["timesformer", "vivit", "vivit_factorised_encoder"], 0))
def test_a_checkpoint_loads_at_another_frame_count_and_size(tmp_path, name):
    source = saved(tmp_path, name, Clips((8, 12), frames=8), depth=1)
    net, longer = vit_jax.load(source), vit_jax.load(source, frames=16, resolution=(12, 20))
    clips = random_images(1, 16, 12, 20, 3)
    assert_close(longer(clips), net(clips))  # Which resizes its tables as it runs.
    old, new = (each.variables["params"]["positions"]["grid"] for each in (net, longer))
    assert new.shape[-3:-1] == (3, 5) and longer.preprocess.shape == (16, 12, 20, 3)
    first = (0,) * (old.ndim - 3)
    assert_close(new[first][::2, ::2], old[first])
    assert_close(new[first][1, ::2], old[first].mean(0))


def test_the_temporal_stack_lies_above_the_spatial_one_for_layer_decay():
    names = ["time_positions/grid", "encoder/block_0/x", "temporal/encoder/block_0/x", "head/x"]
    scales = rate_scales(
        dict.fromkeys(names, np.zeros(1)), 0.5, vit_jax.create_model("vivit").roles()
    )
    assert [scales[name] for name in names] == [0.125, 0.25, 0.5, 1]


def test_bad_input_is_named(image_vit, tmp_path):
    model = vit_jax.create_model("vivit", **SMALL)
    resnet = tmp_path / "resnet"
    write_native(resnet, Description("resnet", {}, 0, None, Preprocessing()), {})
    for call, message in [
        (lambda: measure(model, (5, 8, 8, 3)), "Tubelets of 2 frames do not divide a clip of 5"),
        (lambda: measure(model, (8, 8, 3)), r"\[N, T, H, W, C\]"),
        (lambda: vit_jax.create_model("vivit", attention="axial"), "factorised_encoder"),
        (lambda: vit_jax.create_model("upernet_vivit_b16"), "an image of any size"),
        (lambda: vit_jax.load(image_vit, frames=4), "frames is not for vit"),
        (lambda: vit_jax.load(image_vit, model="vivit", views="3"), "4x3"),
        (lambda: vit_jax.load(resnet, model="vivit"), "not from a resnet"),
        (
            lambda: vit_jax.load(image_vit, model="vivit")(random_images(1, 8, 12, 3)),
            "N, T, H, W, 3",
        ),
    ]:
        with pytest.raises(vit_jax.UserError, match=message):
            call()
    assert find_model("TimeSformer-Axial-S/16").name == "timesformer_axial_s16"


@pytest.mark.slow
def test_a_fresh_timesformer_tells_a_clip_from_its_reverse():
    """With faint positions in time it hardly does, and then never learns a direction."""
    model, clip = (
        vit_jax.create_model("timesformer", 0, dtype="float32", **SMALL),
        random_images(1, 4, 4, 4, 3),
    )
    variables = jax.jit(model.init)(jax.random.key(0), clip)
    forwards, backwards = jax.jit(model.apply)(variables, np.concatenate([clip, clip[:, ::-1]]))
    assert np.abs(forwards - backwards).max() > 0.1
