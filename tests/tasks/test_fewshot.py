import json

import flax.linen as nn
import numpy as np
import pytest
from helpers import (
    SMALL,
    assert_close,
    random_images,
    random_variables,
    slow_but,
    train_tiny,
    write_class_folders,
)

import vit_jax
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.main import main
from vit_jax.tasks.classification import fewshot


@pytest.mark.parametrize(("shots", "classes"), [(2, 5), (400, 5), (30, 2)])
def test_the_regression_is_the_closed_form(shots, classes):
    rng = np.random.default_rng(0)
    labels = np.tile(np.arange(classes), shots)
    mixing = rng.normal(size=(20, 20)) * np.logspace(0, 2, 20)
    x = (rng.normal(size=(len(labels), 20)) + np.eye(20)[labels]) @ mixing + 50
    queries = rng.normal(size=(300, 20)) @ mixing + 50
    a, b = ((each - x.mean(0)) / (x.std(0) + 1e-5) for each in (x, queries))
    targets = 2 * np.eye(classes)[labels] - 1
    weights = np.linalg.solve(a.T @ a + 1024 * np.eye(20), a.T @ targets)
    np.testing.assert_array_equal(fewshot.predict(x, labels, queries), (b @ weights).argmax(1))


@pytest.mark.parametrize(
    "options", slow_but([dict(pre_logits=5), dict(pool="distilled", distillation_token=True)], 0)
)
def test_the_features_are_those_of_the_model_without_its_head(options):
    images = random_images(2, 8, 8, 3)
    model = vit_jax.create_model("vit", 3, dtype="float32", **SMALL | {"depth": 1}, **options)
    variables, headless = random_variables(model, images), model.clone(num_classes=0)
    for each in (model, headless):
        assert_close(fewshot.features(each, variables, images), headless.apply(variables, images))


def test_a_model_without_a_module_named_head_is_refused():
    class Plain(nn.Module):
        num_classes: int = 2

        def __call__(self, images, train):
            return images[:, 0, 0, :2]

    with pytest.raises(vit_jax.UserError, match="named `head`"):
        fewshot.features(Plain(), {}, random_images(1, 2, 2, 3))


def test_fewer_shots_are_the_start_of_more_and_none_is_tested_on(colours):
    data = open_dataset(colours / "train")
    few, many = (fewshot.Episode(data, "holdout", [shots]) for shots in (2, 6))
    assert [label for _, label in many] == [0, 1, 2] * 6
    assert list(few) == list(many)[:6]
    assert len({file for file, _ in many} | set(many.test.images)) == 24


def test_evaluate_fits_classes_that_the_model_never_saw(tmp_path, trained, capsys):
    data = write_class_folders(tmp_path, {"grey": 10, "red": 10, "blue": 5}, seed=2)
    assert main(["evaluate", str(trained), f"--dataset={data}", "--shots=2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "accuracy": pytest.approx(1, abs=0.21),
        "count": 5,
        "shots": 2,
        "seen": 0,
    }
    for flags, message in (
        (["--shots=5"], "too few images for 5 shots: blue (4)."),
        (["--shots=1", "--split=all"], "test on another"),
        (["--shots=1", "--split=train"], "test on another"),
    ):
        assert main(["evaluate", str(trained), f"--dataset={data}", *flags]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_training_logs_what_evaluate_gives(tmp_path, colours):
    fields = {"fewshot.shots": "1,3", "fewshot.datasets": f"digits,{colours}"}
    result = train_tiny(tmp_path, colours, batch_eval=64, **fields)
    assert result[f"eval/fewshot/{colours.name}/1_shot"] == 1
    again = vit_jax.evaluate(vit_jax.load(tmp_path), "digits", shots=3, batch=50)
    assert 0.1 < result["eval/fewshot/digits/3_shot"] == again["accuracy"] < 1
