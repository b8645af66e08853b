"""Every shipped config builds, and its step traces."""

import json
import re
import shutil

import jax
import pytest
from helpers import assert_trees_close, train_tiny

import vit_jax
from vit_jax.api.configs import list_configs
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.models.common.registry import find_model
from vit_jax.runtime import hardware
from vit_jax.training.config import derive_schedule
from vit_jax.training.fitting import fit
from vit_jax.training.planning.slices import Slice
from vit_jax.training.task import TASKS, create_task


def named_slice(name):
    """The TPU slice that a recipe is meant for, by the first line that describes it."""
    match = re.search(r"on (v\d\w*-\d+)", list_configs()[name])
    return match and match[1]


POD_RECIPES = [name for name in list_configs() if named_slice(name)]
ALWAYS_TRACED = (
    "bert:pretrain",
    "finetune",
    "perceiver:images",
    "pretrain:fashion_mnist",
    "translate:rnn",
)
# Two blocks are as good as twelve at showing a fault in a config, and trace far sooner.
SHALLOW = dict(depth=2, encoder_depth=1, decoder_depth=1, depths=(2, 1, 1, 1))


def traced(name, teacher, *, shallow=False, **fields):
    """With what only the user can give: the weights' architecture, and the size of their data."""
    config = vit_jax.load_config(name)
    if not config.model.name and hasattr(task := TASKS[config.task], "family"):
        fields |= {"model.name": task.family, "resolution": 48}
    elif not config.model.name:
        usual = dict(video="timesformer_b16", bert="bert_base")
        fields["model.name"] = usual.get(
            name.partition(":")[0], "igpt_s" if "igpt" in name else "vit_b16"
        )
    if "distilled" in name:
        fields["teacher.source"] = teacher
    sizes = dict(
        num_classes=10,
        train_size=100_000,
        resolution=28 if config.model.name or "igpt" in name else 224,
    )
    fields = {field: x for field, x in sizes.items() if config.get(field, 0) is None} | fields
    if config.task in ("code_generation", "text_to_image"):
        fields["resolution"] = 32  # In the place of their VQ-GAN's.
    if config.task == "audio":
        fields |= {"audio.rate": 8000, "audio.seconds": 1.0}
    if shallow:
        options = find_model(config.model.name or fields["model.name"]).resolve({})
        fields |= {f"model.{key}": x for key, x in SHALLOW.items() if key in options}
    config = vit_jax.load_config(name, **fields)
    fitted = fit(create_task(config, planning=True))
    with jax.set_mesh(fitted.stepper.mesh):
        return fitted, fitted.stepper.step.trace(fitted.stepper.abstract_state, fitted.batch)


# The slow test below traces the other pod recipes.
@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ALWAYS_TRACED else pytest.mark.slow)
        for name in (
            *(
                name
                for name in list_configs()
                if name not in POD_RECIPES and "multitask" not in name
            ),
            *("pretrain:deit_distilled", "pretrain:mixer_sam", "finetune:imagenet_512"),
            "video:vivit_ssv2",
        )
    ],
)
def test_the_step_traces(name, trained):
    fitted, step = traced(name, trained, shallow=True)
    state, means = step.out_info
    assert jax.tree.structure(state) == jax.tree.structure(fitted.stepper.abstract_state)
    assert means["loss"].total.shape == ()
    if jax.default_backend() == "cpu":
        assert name in POD_RECIPES or fitted.stepper.config.batch < 512


@pytest.mark.slow
@pytest.mark.parametrize("name", POD_RECIPES)
def test_a_pod_recipe_lowers_at_its_full_size(name, trained, monkeypatch):
    for platform, lowering in (("tpu", "tpu"), ("gpu", "cuda"))[: 1 + name.startswith("pretrain")]:
        monkeypatch.setattr(hardware, "platform", lambda platform=platform: platform)
        fields = dict(dtype="bfloat16", mesh=dict(fsdp=None, model=1))
        if name.startswith("semisupervised"):  # EfficientNet-L2 takes minutes to trace.
            fields["model.name"] = "efficientnet_b0"
        fitted, step = traced(name, trained, **fields)
        assert "xbf16>" in step.lower(lowering_platforms=(lowering,)).as_text()
    assert fitted.stepper.config.batch % Slice.named(named_slice(name)).cores == 0


def test_every_config_builds():
    for name in list_configs():
        config = vit_jax.load_config(name)
        assert set(config) - {"tasks"} == set(TASKS[config.task].default_config())


@pytest.mark.parametrize(
    ("name", "fields", "steps", "warmup"),
    [
        ("pretrain:imagenet21k", dict(train_size=14_000_000), 307_618, 10_000),
        ("pretrain:augreg21k", dict(train_size=14_000_000), 1_025_391, 10_000),
        ("pretrain:vit_s16", {}, 112_603, 10_000),
        ("pretrain:deit", {}, 375_342, 6_256),
        ("pretrain:convnext", {}, 93_836, 6_256),
        ("finetune:cifar100", {}, 10_000, 500),
    ],
)
def test_the_length_and_the_warm_up_are_the_papers(name, fields, steps, warmup):
    derive_schedule(config := vit_jax.load_config(name, **fields))
    assert (config.total_steps, config.warmup_steps) == (steps, pytest.approx(warmup, rel=1e-3))


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("pretrain:augreg", "model.pre_logits", True),
        ("pretrain:augreg21k", "model.pre_logits", False),
        ("video:timesformer_kinetics400", "batch", 64),
        ("video:timesformer_ssv2", "batch", 64),
        ("video:vivit_ssv2", "preprocess.crop_fraction", 256 / 288),
        ("video:vivit_ssv2", "augment.crop_shares", (0.67, 0.99)),
        ("perceiver:imagenet", "preprocess.mean", (0.485, 0.456, 0.406)),
        ("perceiver:imagenet", "preprocess.std", (0.229, 0.224, 0.225)),
        ("perceiver:imagenet", "preprocess.interpolation", "bicubic"),
        ("perceiver:modelnet40", "model.max_resolution", 2 * 1120),
    ],
)
def test_a_value_is_that_of_its_source(name, field, value):
    assert vit_jax.load_config(name)[field] == value


def test_a_sample_is_the_same_for_every_seed_and_spares_the_holdout(colours):
    def task(count, seed=0):
        fields = dict(dataset=colours / "train", train_examples=count, seed=seed)
        config = vit_jax.load_config("finetune:vtab", model={"name": "vit_ti16"}, **fields)
        return create_task(config)

    few, more = task(5), task(10, seed=1)
    assert (few.config.train_size, task(1000).config.train_size) == (5, 18)
    assert set(few.train.images) < set(more.train.images)
    assert more.held_out.images == open_dataset(colours / "train").split("holdout").images
    assert not set(more.held_out.images) & set(more.train.images)


def test_a_workdir_from_before_a_field_existed_goes_on(tmp_path, trained, colours):
    for number, resume in enumerate(
        (lambda run: vit_jax.train(run / "config.json", run), lambda run: train_tiny(run, colours))
    ):
        run = shutil.copytree(trained, tmp_path / str(number))
        shutil.rmtree(run / "checkpoints/12")
        stored = json.loads((run / "config.json").read_text())
        del stored["sam"], stored["teacher"], stored["augment"]["mixup"]
        del stored["launch"]["fields"]["sam.rho"]
        (run / "config.json").write_text(json.dumps(stored))
        resume(run)
        assert_trees_close(vit_jax.read_variables(run), vit_jax.read_variables(trained), 0)
