"""The linear probe against scikit-learn, and as a config."""

import itertools

import numpy as np
import optax
import pytest
from helpers import (
    SMALL,
    SMALL_FAMILIES,
    assert_close,
    assert_trees_close,
    random_net,
    saved_steps,
)
from sklearn.linear_model import LogisticRegression

import vit_jax
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.tasks.classification import logistic
from vit_jax.tasks.classification.logistic import Criterion, Linear
from vit_jax.tasks.common import losses
from vit_jax.training.task import create_task


def blobs(count, classes=3, width=6, noise=1.5):
    rng = np.random.default_rng(0)
    labels = np.arange(count) % classes
    centres = rng.normal(size=(classes, width))
    return np.float32(centres[labels] + rng.normal(0, noise, (count, width))), labels


# scikit-learn 1.10 renames C, and its default is a penalty of 1 under either name.
@pytest.mark.parametrize("sigmoid", [False, True])
def test_the_solution_is_scikit_learns(sigmoid, monkeypatch):
    monkeypatch.setattr(logistic, "_CHUNK_VALUES", 100)
    x, labels = blobs(90)
    flags, start = labels[:, None] == np.arange(3), Linear(np.zeros((6, 3)), np.zeros(3))
    ours = logistic.solve(x, flags if sigmoid else labels, start, 1.0, Criterion(sigmoid))
    theirs = [LogisticRegression(tol=1e-8).fit(x, y) for y in (flags.T if sigmoid else [labels])]
    assert_close(ours.kernel, np.concatenate([each.coef_ for each in theirs]).T, 5e-3)
    assert_close(ours.bias, np.concatenate([each.intercept_ for each in theirs]), 5e-3)


@pytest.mark.parametrize(("loss", "several"), [("softmax", 0), ("sigmoid", 0), ("sigmoid", 1)])
def test_the_criterion_is_the_trainers_loss(loss, several):
    logits, labels = blobs(6, width=3)
    labels = logits[::-1] > 0 if several else labels
    expected = losses.LOSSES[loss](logits, losses.as_targets(labels, 3, 0.2)).sum()
    assert_close(Criterion(loss == "sigmoid", 0.2)(logits, labels)[0], expected)


def test_the_fit_does_not_depend_on_the_features_offset_or_scale():
    x, labels = blobs(60)
    plain, moved = (logistic.fit(each, labels, 3, Criterion()) for each in (x, 50 * x + 20))
    assert_close(moved.head(50 * x + 20), plain.head(x), 1e-2)
    assert moved.accuracy == plain.accuracy > 0.6


def test_cross_validation_does_not_believe_noise():
    x, labels = blobs(60, width=200, noise=1e3)
    fitted = logistic.fit(x, labels, 3, Criterion())
    assert fitted.accuracy < 0.5
    assert optax.softmax_cross_entropy_with_integer_labels(fitted.head(x), labels).mean() > 0.5


def test_one_example_a_class_and_a_feature_that_never_varies_are_enough():
    x, labels = blobs(3)
    x[:, 0] = 7
    head = logistic.fit(x, labels, 3, Criterion()).head
    assert head(x).argmax(1).tolist() == [0, 1, 2] and not head.kernel[0].any()


@pytest.mark.parametrize(
    "family",
    ["deit", *(pytest.param(x, marks=pytest.mark.slow) for x in SMALL_FAMILIES if x != "deit")],
)
def test_the_config_fits_a_head_in_one_pass_and_changes_nothing_else(
    family, colours, tmp_path, monkeypatch
):
    start = random_net(family, (16, 24), **SMALL_FAMILIES[family])
    vit_jax.export(start, tmp_path / "init")
    seen, view = [], type(start.preprocess).view
    monkeypatch.setattr(type(start.preprocess), "view", lambda *x: seen.append(x[1]) or view(*x))
    fields = dict(init=tmp_path / "init", dataset=colours, dtype="float32")
    result = vit_jax.train("probe", run := tmp_path / "run", **fields)
    assert {*seen} >= {*open_dataset(colours).split("train").images} and len(seen) <= 24 + 7 + 2
    assert (result["eval/count"], saved_steps(run)) == (7, [0]) and result["eval/accuracy"] > 0.8
    assert vit_jax.train("probe", run, **fields) == result

    vit_jax.export(vit_jax.load(run), tmp_path / "out")
    net = vit_jax.load(tmp_path / "out")
    assert net.labels == ["blue", "green", "red"]
    assert vit_jax.evaluate(net, colours)["loss"] == pytest.approx(result["eval/loss"], rel=1e-3)
    for each, layer in itertools.product((net, start), net.model.class_layers):
        del each.variables["params"][layer]
    assert_trees_close(net.variables, start.variables, 0)


@pytest.mark.long
def test_a_kept_head_gives_way_only_to_a_better_probe(trained, colours, tmp_path):
    def first_head(init, name):
        vit_jax.train("finetune", tmp_path / name, init=init, dataset=colours, total_steps=0)
        return vit_jax.load(tmp_path / name).variables["params"]["head"]

    assert_trees_close(
        first_head(trained, "a"), vit_jax.load(trained).variables["params"]["head"], 0
    )
    vit_jax.export(vit_jax.load(trained, labels="red,blue,green"), tmp_path / "wrong")
    first_head(tmp_path / "wrong", "b")
    assert vit_jax.evaluate(vit_jax.load(tmp_path / "b"), colours)["accuracy"] == 1


@pytest.mark.slow
def test_a_probe_silences_a_second_layer_for_the_classes_that_was_kept(colours, tmp_path):
    start = random_net("volo", (16, 24), **SMALL_FAMILIES["volo"])
    start.variables["params"]["patch_head"]["bias"] = np.float32([1e3, 0, 0])
    vit_jax.export(start, tmp_path / "init")
    init = vit_jax.load(tmp_path / "init", labels="blue,green,red")
    vit_jax.train("finetune", tmp_path / "run", init=init, dataset=colours, total_steps=0)
    assert vit_jax.evaluate(tmp_path / "run", colours)["accuracy"] > 0.5  # It has no blue ones.


def test_a_frozen_head_gets_no_probe(colours, tmp_path):
    vit_jax.export(random_net("vit", **SMALL), init := tmp_path / "init")
    fields = dict(init=init, dataset=colours, frozen="head/bias")
    assert create_task(vit_jax.load_config("finetune", **fields)).warm_start() is None
    with pytest.raises(vit_jax.UserError, match="since the head is frozen"):
        vit_jax.train("probe", tmp_path / "run", **fields)
    with pytest.raises(vit_jax.UserError, match="would learn nothing"):
        vit_jax.train("finetune", tmp_path / "run", total_steps=0, **fields)
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_several_labels_an_image_get_a_sigmoid_probe(colours, tmp_path):
    vit_jax.export(random_net("vit", **SMALL), init := tmp_path / "init")
    files = sorted(colours.glob("train/*/*"))
    rows = (f"{x},{x.parent.name}{';warm' * (x.parent.name != 'blue')}" for x in files)
    (table := tmp_path / "labels.csv").write_text("\n".join(["file,labels", *rows]))
    result = vit_jax.train("finetune", tmp_path / "run", init=init, dataset=table, total_steps=1)
    assert result["eval/map"] >= result["probe/map"] > 0.95
    assert vit_jax.load(tmp_path / "run").multi_label
