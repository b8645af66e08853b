"""Which classes a head has, what they are called, and what its outputs mean."""

import dataclasses
import json

import numpy as np
import pytest
from helpers import SMALL, assert_close, random_net, write_image
from scipy.special import expit

import vit_jax
from vit_jax import UserError
from vit_jax.data.dataset import Dataset, Entries
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.main import main
from vit_jax.tasks.common.classes import choose_classes, place_classes
from vit_jax.weights.description import Description

ANIMALS = ("tench, Tinca tinca", "crane", "sea_lion", "crane")
WORDNET = [*(f"n{1440764 + number:08}" for number in range(999)), "n15075141"]
OTHER_WORDNET = [f"n{number:08}" for number in range(1000)]


def data_of(classes):
    return Dataset.from_names("data", {"all": Entries(classes, classes)})


def model_of(labels, count=None):
    return Description("vit", {}, count or len(labels), labels, Preprocessing())


def choose(classes, labels, count=None, keep=False):
    data = data_of(classes)
    return choose_classes(data, data.splits["all"], model_of(labels, count), keep=keep)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (dict(classes=["a", "b"], labels=("a", "b")), (True, 2, [0, 1])),
        (dict(classes=["a", "b"], labels=("B", "A")), (True, 2, [1, 0])),
        (dict(classes=["a", "b"], labels=("a", "c")), (False, 2, [0, 1])),
        (dict(classes=["a", "b"], labels=("a", "b", "c")), (False, 2, [0, 1])),
        (dict(classes=["a", "b"], labels=None, count=2), (False, 2, [0, 1])),
        (dict(classes=["0", "1"], labels=None, count=2), (False, 2, [0, 1])),
        (dict(classes=["0", "1"], labels=("cat", "dog")), (False, 2, [0, 1])),
        (dict(classes=["1", "3"], labels=ANIMALS), (False, 2, [0, 1])),
        (dict(classes=["1", "3"], labels=ANIMALS, keep=True), (True, 4, [1, 3])),
        (dict(classes=["1", "3"], labels=None, count=4, keep=True), (True, 4, [1, 3])),
        (dict(classes=["sea lion", "tench"], labels=ANIMALS, keep=True), (True, 4, [2, 0])),
        (dict(classes=["1", "2"], labels=("1", "2")), (True, 2, [0, 1])),
        (dict(classes=WORDNET, labels=ANIMALS * 250), (True, 1000, list(range(1000)))),
        (dict(classes=WORDNET, labels=None, count=1000), (True, 1000, list(range(1000)))),
        (dict(classes=OTHER_WORDNET, labels=ANIMALS * 250), (False, 1000, list(range(1000)))),
        (dict(classes=WORDNET, labels=WORDNET[::-1]), (True, 1000, list(range(1000))[::-1])),
    ],
)
def test_the_head_is_kept_only_for_the_same_names_or_when_asked(case, expected):
    head = choose(**case)
    assert (head.kept, head.size, head.index.tolist()) == expected
    assert head.kept or head.labels == tuple(case["classes"])


def test_a_head_that_cannot_be_kept_is_refused():
    with pytest.raises(UserError, match="not among the checkpoint's 4, or fit more than one: 7"):
        choose(["1", "7"], ANIMALS, keep=True)
    with pytest.raises(UserError, match="does not name its 2 classes"):
        choose(["a", "b"], None, 2, keep=True)


def test_evaluation_finds_classes_by_synonym_and_refuses_ambiguous_ones():
    def place(*classes):
        return place_classes(data_of(classes), model_of(ANIMALS)).tolist()

    assert place("Sea lion", "tench") == [2, 0]
    assert place("1", "3") == [1, 3]
    with pytest.raises(UserError, match="more than one: crane"):
        place("crane", "tench")


def test_unnamed_classes_are_found_by_number_and_never_by_the_alphabet():
    unnamed, named = model_of(None, 2), data_of(["goldfish", "tench"])
    assert place_classes(data_of(["1"]), unnamed).tolist() == [1]
    assert place_classes(dataclasses.replace(named, ordered=True), unnamed).tolist() == [0, 1]
    with pytest.raises(UserError, match=r"does not name its 2 classes.*--labels"):
        place_classes(named, unnamed)


def test_labels_name_a_models_classes(tmp_path):
    vit_jax.export(random_net("vit", **SMALL), source := tmp_path / "net")
    (file := tmp_path / "names.txt").write_bytes("\ufeffcrane\r\ntench\r\ncrane\r\n\r\n".encode())
    for labels in (["crane", "tench", "crane"], "crane, tench,crane", file, str(file)):
        assert vit_jax.load(source, labels=labels).labels == ["crane", "tench", "crane"]
    for labels, message in [
        ("a,b", "has 3 classes, but labels names 2"),
        ("a,,b", "number 2 is empty"),
        ("gone.txt", "gone.txt"),
    ]:
        with pytest.raises(UserError, match=message):
            vit_jax.load(source, labels=labels)


def edited(folder, file, **changes):
    settings = json.loads((folder / file).read_text()) | changes
    (folder / file).write_text(json.dumps({k: v for k, v in settings.items() if v is not None}))
    return folder


@pytest.mark.parametrize("problem", [None, "regression"])
def test_one_output_is_a_yes_or_no_or_else_a_value(problem, tmp_path, capsys):
    vit_jax.export(net := random_net("vit", classes=1, **SMALL), tmp_path / "a", "transformers")
    source = edited(tmp_path / "a", "config.json", problem_type=problem)
    photo = write_image(tmp_path / "data/class 0/photo.png")
    output = float(net(net.preprocess(photo)[None])[0, 0])
    vit_jax.export(vit_jax.load(source), tmp_path / "native")
    vit_jax.export(vit_jax.load(tmp_path / "native"), tmp_path / "back", "transformers")
    assert main(["predict", str(tmp_path / "back"), str(photo), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    if not problem:
        assert result["top"][0]["probability"] == pytest.approx(expit(output), abs=1e-5)
        return
    assert result == {"file": str(photo), "value": pytest.approx(output, abs=1e-5)}
    with pytest.raises(UserError, match="predicts values"):
        vit_jax.evaluate(vit_jax.load(source), tmp_path / "data")


def test_a_processor_decides_the_resolution(tmp_path):
    vit_jax.export(random_net("vit", (8, 8), **SMALL), source := tmp_path / "a", "transformers")
    resized = vit_jax.load(source, resolution=(16, 12))
    net = vit_jax.load(edited(source, "preprocessor_config.json", size=dict(height=16, width=12)))
    assert net.preprocess.resolution == (16, 12) and "16x12 px" in net.report[0]
    grids = (each.variables["params"]["positions"]["grid"] for each in (net, resized))
    assert_close(*map(np.asarray, grids), 0)
    unsized = vit_jax.load(edited(source, "preprocessor_config.json", size=None))
    assert unsized.preprocess.resolution == (8, 8)
