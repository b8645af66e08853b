"""What holds for every family: names, options, feature maps, transformations, and training."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    SMALL,
    SMALL_FAMILIES,
    assert_close,
    assert_trees_close,
    family_fields,
    metrics,
    random_images,
    random_net,
    random_variables,
    slow_but,
    train_family,
    train_on,
)

import vit_jax
from vit_jax.core.trees import named_leaves
from vit_jax.models.common.registry import find_model
from vit_jax.training.task import create_task

IMAGES = random_images(2, 16, 24, 3)
DROPOUT = {"dropout": jax.random.key(0)}


def small(family, dtype="float32", **options):
    return vit_jax.create_model(family, 5, dtype=dtype, **SMALL_FAMILIES[family] | options)


def test_the_papers_spellings():
    spellings = {
        "R50+ViT-B_16": "r50_vit_b16",
        "R26+S/32": "r26_vit_s32",
        "R+Ti/16": "r_vit_ti16",
        "DeiT-S": "deit_s16",
        "DeiT-Ti/16-distilled": "deit_ti16_distilled",
        "Swin-T": "swin_t",
        "ConvNeXt-XL": "convnext_xl",
        "ResNet-50": "resnet50",
        "BiT-R152x4": "bit_r152x4",
        "Mixer-B/16": "mixer_b16",
        "EfficientNet-B7": "efficientnet_b7",
        "RegNetY-16GF": "regnety_16gf",
        "ResNeXt-101-64x4d": "resnext101_64x4d",
        "T2T-ViT_t-14": "t2t_vit_t_14",
        "Twins-SVT-S": "twins_svt_s",
        "CoAtNet-7": "coatnet_7",
        "V-MoE-B/16": "vmoe_b16",
    }
    assert {each: find_model(each).name for each in spellings} == spellings
    assert [find_model(name).name for name in vit_jax.list_models()] == vit_jax.list_models()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("swin_t", dict(depths=(2, 2)), "equally many"),
        ("swin_t", dict(heads=(3, 5, 12, 24)), r"heads \(5\) must divide .* \(192\)"),
        ("swin_t", dict(scan=True), "Unknown option of swin_t 'scan'"),
        ("convnext_t", dict(widths=(8, 0, 8, 8)), "widths must be at least 1"),
        ("resnet50", dict(depths=()), "depths must have at least 1"),
        ("resnet50", dict(depths="2x2"), "depths must be a whole number"),
        ("bit_r50x1", dict(width=48), r"groups \(32\) must divide"),
        ("vit_b16", dict(pool="distilled"), "needs distillation_token"),
        ("vit_b16", dict(norm_after_pool=True), 'needs pool="average"'),
        ("vit_b16", dict(rope="eva02", heads=128), "whose width 4 divides, not 6"),
        ("vivit_b16", dict(rope="eva02"), "cannot have rope"),
        ("resnet18", dict(cardinality=2), "need bottleneck=True"),
        ("regnety_4gf", dict(group_width=48), r"group_width \(48\) must divide"),
        ("pvt_s", dict(reductions=(8, 4, 2, 2)), "last of reductions must be 1"),
        ("twins_svt_s", dict(heads=(2, 4)), r"heads \(2, 4\) and depths .* equally many"),
        ("cmt_s", dict(heads=(1, 2, 4, 7)), r"heads \(7\) must divide"),
        ("vmoe_b16", dict(experts=1), "above the number of experts"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(vit_jax.UserError, match=message):
        vit_jax.create_model(name, **options)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("convnext_t", (1, 8, 64, 3), "needs 32 px a side"),
        ("pvt_s", (1, 64, 31, 3), "needs 32 px a side"),
        ("ceit_s", (1, 64, 40, 3), "nearest that fits is 64x32"),
        ("r_vit_ti16", (1, 48, 48, 3), "multiples of 32"),
        *((name, (64, 64, 3), "must be a batch") for name in SMALL_FAMILIES),
    ],
)
def test_bad_images_are_refused(name, shape, message):
    with pytest.raises(vit_jax.UserError, match=message):
        jax.eval_shape(vit_jax.create_model(name).init, jax.random.key(0), np.zeros(shape))


@pytest.mark.parametrize("family", SMALL_FAMILIES)
def test_feature_maps_in_bfloat16_for_any_batch(family):
    model = small(family, "bfloat16")
    variables = jax.eval_shape(model.init, jax.random.key(0), IMAGES)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {"float32"}
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 16, 24, 3"), jnp.float32)
    maps = jax.eval_shape(
        functools.partial(model.apply, method="feature_maps"), variables, any_batch
    )
    expected = [((16 // stride, 24 // stride), jnp.bfloat16) for stride in model.strides]
    assert len(maps) == 2 and [(x.shape[1:3], x.dtype) for x in maps] == expected
    assert jax.eval_shape(model.apply, variables, any_batch).dtype == jnp.float32


@pytest.mark.slow
@pytest.mark.parametrize("family", [x for x in SMALL_FAMILIES if x != "mixer"])
def test_weights_go_to_another_resolution_as_a_larger_input_takes_them(family, tmp_path):
    options = (
        SMALL_FAMILIES[family] | {"always_shift": True}
        if family == "swin"
        else SMALL_FAMILIES[family]
    )
    net = random_net(family, size=(16, 24), **options)
    vit_jax.export(net, tmp_path)
    larger, images = vit_jax.load(tmp_path, resolution=(16, 40)), random_images(1, 16, 40, 3)
    assert_close(larger(images), jax.jit(net.model.apply)(net.variables, images))


@pytest.mark.parametrize("options", [dict(scan=True), dict(remat=True)])
def test_todays_options_are_the_same_in_a_loop_and_without_the_shortcut(options):
    modern = dict(registers=2, rope="dinov3", qk_norm=True, gated_mlp=True, pre_norm=True)
    model = vit_jax.create_model("vit", 5, dtype="float32", **SMALL | modern)
    variables = random_variables(model, IMAGES)
    whole = jax.jit(functools.partial(model.apply, mutable="intermediates"))(variables, IMAGES)[0]
    assert_close(jax.jit(model.clone(**options).apply)(variables, IMAGES), whole)


@pytest.mark.parametrize("scan", [False, True])
def test_a_vits_feature_maps_are_its_blocks_outputs(scan):
    model = small("deit", scan=scan)
    variables = random_variables(model, IMAGES)
    maps = jax.jit(functools.partial(model.apply, method="feature_maps"))(variables, IMAGES)
    _, state = jax.jit(functools.partial(model.apply, mutable="intermediates"))(variables, IMAGES)
    for grid, block in zip(maps, state["intermediates"]["encoder"].values(), strict=True):
        assert_close(grid[:, 1, 2], block["output"][:, 2 + 6 + 2])


@pytest.mark.slow
@pytest.mark.parametrize("family", SMALL_FAMILIES)
def test_remat_changes_nothing_and_every_weight_learns(family):
    def gradient(model):
        def loss(params):
            inputs = variables | {"params": params}, IMAGES
            logits, state = model.apply(*inputs, train=True, mutable="batch_stats", rngs=DROPOUT)
            return jnp.sin(logits).sum(), state

        return jax.jit(jax.grad(loss, has_aux=True))(variables["params"])

    variables = random_variables(small(family), IMAGES)
    grads, other = gradient(small(family)), small(family, remat=True)
    assert_trees_close(gradient(other.clone(scan=True) if family == "mixer" else other), grads)
    named = named_leaves(grads[0])
    # These cannot change the logits: CeiT's head reads no patch of its last block.
    idle = ("key/bias", *["block_1/mlp/"] * (family == "ceit"))
    assert not [n for n, x in named.items() if not (np.any(x) or any(part in n for part in idle))]


@pytest.mark.parametrize("family", slow_but(["swin", "convnext", "mixer"], 0))
def test_stochastic_depth_is_drawn_for_each_example(family):
    model, same = small(family, drop_path=0.5), IMAGES[:1].repeat(8, 0)
    apply = jax.jit(functools.partial(model.apply, train=True))
    noisy = apply(random_variables(model, IMAGES), same, rngs=DROPOUT)
    assert np.ptp(np.asarray(noisy), axis=0).max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [pytest.param(n, marks=() if n == "resnet" else pytest.mark.slow) for n in SMALL_FAMILIES],
)
def test_a_run_learns_and_loads_as_it_was_evaluated(tmp_path, colours, family):
    gentler = dict(base_lr=0.004) if family == "t2t_vit" else {}  # It stalls at the usual rate.
    result = train_family(family, tmp_path, colours, total_steps=40, **gentler)
    assert result["eval/accuracy"] == 1
    assert vit_jax.evaluate(vit_jax.load(tmp_path), colours)["loss"] == pytest.approx(
        result["eval/loss"], abs=1e-5
    )


def test_a_vit_recipe_takes_a_model_that_does_not_scan(colours, tmp_path):
    (tmp_path / "config.py").write_text(
        "import vit_jax\n"
        "def get_config():\n"
        "    config = vit_jax.load_config('finetune')\n"
        "    config.model.update(name='resnet', width=4, depths=[1], scan=None, remat=None)\n"
        "    return config\n"
    )
    config = vit_jax.load_config(tmp_path / "config.py", dataset=colours).unlock()
    task = create_task(config)
    assert (task.model.depths, task.model.remat) == ((1,), False)


@pytest.mark.parametrize(
    ("family", "mesh"),
    [
        ("resnet", {}),
        *((name, dict(fsdp=2, model=2)) for name in SMALL_FAMILIES),
    ],
)
@pytest.mark.slow
def test_eight_devices_train_as_one_does(tmp_path, colours, family, mesh):
    """With one image a device, BatchNorm's statistics are right only if they are global."""
    fields = family_fields(family) | dict(dataset=str(colours), optimizer="sgd", total_steps=3)
    for devices, more in ((1, {}), (8, {"mesh": mesh})):
        train_on(devices, tmp_path / str(devices), fields | more)
    assert_trees_close(*(vit_jax.read_variables(tmp_path / n) for n in "81"), 1e-5)
    assert_close(*(metrics(tmp_path / n, "train/loss") for n in "81"), 1e-5)
