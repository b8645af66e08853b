"""MAE, MoCo v3 and Image GPT. Their comparisons with transformers are in the models' tests."""

import jax
import numpy as np
import pytest
from helpers import (
    assert_close,
    assert_trees_close,
    metrics,
    random_images,
    random_pixels,
    random_variables,
    slow_but,
)
from pretraining_helpers import VIT, one_step, task_of
from scipy.special import log_softmax

import vit_jax
from vit_jax.core.trees import named_leaves
from vit_jax.layers.sampling import OPEN, sample
from vit_jax.models.common.shapes import measure
from vit_jax.tasks.common.pretraining import spread_of

DECODER = dict(decoder_width=8, decoder_depth=1, decoder_heads=2, decoder_mlp_dim=8)
MODELS = dict(
    mae=VIT | DECODER,
    moco=VIT | dict(projector_width=12, key_width=6),
    igpt=dict(name="igpt", width=8, depth=2, heads=2, mlp_dim=8, colours=5),
)
IMAGES = random_pixels(20, 8, 12, 3)


def tiny(method, **fields):
    return task_of(
        f"selfsupervised:{method}", **dict(dataset=IMAGES, model=MODELS[method]) | fields
    )


@pytest.mark.parametrize(
    ("name", "options", "count"),
    slow_but(
        [
            ("next_pixel_igpt_s", {}, 76_682_240),
            ("mae_vit_b16", dict(positions="sincos2d"), 111_655_680),
            ("clip_vit_b32", dict(pre_norm=True), 151_277_313),
        ],
        0,
    ),
)
def test_the_parameters_are_the_papers(name, options, count):
    model = vit_jax.create_model(name, 0, **options)
    assert measure(model, model.backbone.usual_shape).params == count


def test_mae_knows_nothing_of_the_hidden_patches():
    model, images = tiny("mae").model, random_images(1, 8, 12, 3)
    variables, noise = random_variables(model, images), np.arange(6.0)[None]
    guess = jax.jit(lambda x: model.apply(variables, x, noise, method="guess").values)
    hidden, seen = images.copy(), images.copy()
    hidden[:, 4:], seen[:, :4, :4] = 0, 0
    np.testing.assert_array_equal(guess(hidden), guess(images))
    assert np.abs(guess(seen) - guess(images)).max() > 1e-3


def test_mocos_loss_and_its_slow_copy_follow_the_paper():
    task = tiny("moco", batch=8, accum_steps=2, base_lr=0.1, key_momentum=0.8, temperature=0.3)
    before, after, means = one_step(task)
    views = task.preprocessing.normalize(task.batches()[0]["input"])
    backbone = jax.jit(
        lambda params, x: task.model.backbone.apply({"params": params["backbone"]}, x)
    )

    def mlp(params, x):
        for n in range(count := len(params) // 3 + 1):
            x = x @ params[f"dense_{n}"]["kernel"]
            x = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)
            x = (
                np.maximum(x * params[f"scale_{n}"] + params[f"bias_{n}"], 0)
                if n < count - 1
                else x
            )
        return x

    fast, slow, expected = before["params"], before["momentum"], 0
    for one, other in ((0, 1), (1, 0)):
        q = mlp(fast["predictor"], mlp(fast["projector"], np.array(backbone(fast, views[:, one]))))
        k = mlp(slow["projector"], np.array(backbone(slow, views[:, other])))
        cosines = q @ k.T / np.outer(np.linalg.norm(q, axis=1), np.linalg.norm(k, axis=1))
        expected -= 2 * 0.3 * np.diag(log_softmax(cosines / 0.3, 1)).mean()
    assert_close(means["loss"], expected, 1e-4)

    kept = 1 - 0.2 * (1 + np.cos(np.pi / 4)) / 2
    mixed = jax.tree.map(
        lambda a, b: kept * a + (1 - kept) * b, slow, {x: after["params"][x] for x in slow}
    )
    assert_trees_close(after["momentum"], mixed)
    assert_trees_close(after["params"]["backbone"]["embedding"], fast["backbone"]["embedding"], 0)


def test_a_completion_draws_what_the_whole_pass_would():
    model, images = tiny("igpt").model, random_images(3, 3, 4, 3)
    variables, key = random_variables(model, images, scale=1), jax.random.key(1)
    completed = jax.jit(lambda x: model.complete(variables, x, 5, key))(images)
    logits = jax.jit(lambda x: model.apply(variables, x, method="guess")[0])(completed)
    given, ids = (
        model.apply(variables, x, method=lambda m, x: m.backbone.quantize(x))
        for x in (images, completed)
    )
    kept, keys = given.at[:, 5:].set(OPEN), jax.random.split(key, 3)
    drawn = sample(lambda cache, _, n: (logits[:, n], cache), ids[:, 0], kept, keys)
    np.testing.assert_array_equal(ids, drawn)


def test_a_backbone_whose_patches_cannot_be_hidden_is_refused():
    with pytest.raises(vit_jax.UserError, match="selfsupervised:moco"):
        tiny("mae", model={"name": "resnet18"})


def test_a_collapse_is_told_once_the_warm_up_is_over():
    task = tiny("mae", total_steps=400, warmup_steps=100, base_lr=0.5)
    same, different = (spread_of(x)["spread"].total for x in (np.ones((4, 9)), np.eye(4)))
    task.check_progress(99, {"spread": same})
    task.check_progress(100, {"spread": different})
    with pytest.raises(vit_jax.TrainingDiverged, match=r"images differ, so base_lr \(0.5\)"):
        task.check_progress(100, {"spread": same})


@pytest.mark.slow
def test_a_collapse_stops_the_run_before_it_is_saved(tmp_path):
    dark = np.zeros((20, 8, 12, 3), np.uint8)
    dark.reshape(20, -1)[range(20), range(20)] = 1  # Or they would be copies.
    fields = dict(dataset=dark, model=MODELS["moco"], batch=4, total_steps=90)
    fields |= dict(checkpoint_every=50, augment={"min_crop_area": 1.0})
    with pytest.raises(vit_jax.TrainingDiverged, match=r"collapsed by step 50.*all alike"):
        vit_jax.train("selfsupervised:moco", tmp_path, **fields)
    assert not list(tmp_path.glob("checkpoints/50"))


@pytest.mark.parametrize(
    "method",
    [pytest.param(x, marks=pytest.mark.long if x == "mae" else pytest.mark.slow) for x in MODELS],
)
def test_a_run_learns_is_watched_and_starts_a_classifier(method, colours, tmp_path):
    fields = dict(dataset=colours, model=MODELS[method], resolution=8, batch=8, total_steps=40)
    result = vit_jax.train(
        f"selfsupervised:{method}",
        run := tmp_path / "run",
        base_lr=0.01,
        checkpoint_every=40,
        **fields,
    )
    losses = [loss for _, loss in metrics(run, "train/loss")]
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) and result["eval/accuracy"] > 0.8
    events = b"".join(file.read_bytes() for file in run.glob("events.*"))
    assert (b"\x89PNG" in events) == (method != "moco")

    tuning = task_of("finetune", init=run, dataset=colours)
    stored, taken = named_leaves(vit_jax.read_variables(run)), tuning.pretrained()
    for name in named_leaves(tuning.abstract_variables).keys() - {
        "params/head/bias",
        "params/head/kernel",
    }:
        np.testing.assert_array_equal(taken[name], stored[name.replace("/", "/backbone/", 1)])
    assert vit_jax.load(run, num_classes=0).description.model == MODELS[method]["name"]
