import json
import shutil

import numpy as np
import pytest
from helpers import assert_close, assert_trees_close, write_class_folders
from numpy_vit import checkpoint

import vit_jax
from vit_jax.data.dataset import Dataset
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.tasks import budget, heads
from vit_jax.tasks.classification import Classification
from vit_jax.training import checkpoints
from vit_jax.weights.stored import Description

ANIMALS = ("tench, Tinca tinca", "crane", "sea_lion", "crane")
WORDNET = [*(f"n{1440764 + number:08}" for number in range(999)), "n15075141"]
OTHER_WORDNET = [f"n{number:08}" for number in range(1000)]


def choose(classes, labels, count=None, indexed=False, reset=False):
    data = Dataset.from_names("data", {"all": (classes, classes)}, indexed)
    init = Description("vit", {}, count or len(labels), labels, Preprocessing())
    head = heads.choose(data, data.splits["all"], init, reset=reset)
    return head.kept, head.size, head.index.tolist()


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (dict(classes=["a", "b"], labels=("a", "b")), (True, 2, [0, 1])),
        (dict(classes=["a", "b"], labels=("B", "A")), (True, 2, [1, 0])),
        (dict(classes=["a", "b"], labels=("a", "c")), (False, 2, [0, 1])),
        (dict(classes=["a", "b"], labels=("a", "b", "c")), (False, 2, [0, 1])),
        (dict(classes=["a", "b"], labels=("a", "b"), reset=True), (False, 2, [0, 1])),
        (dict(classes=["a", "b"], labels=None, count=2), (True, 2, [0, 1])),
        (dict(classes=["a", "b"], labels=None, count=3), (False, 2, [0, 1])),
        (dict(classes=["1", "3"], labels=ANIMALS), (False, 2, [0, 1])),
        (dict(classes=["1", "3"], labels=ANIMALS, indexed=True), (True, 4, [1, 3])),
        (dict(classes=["1", "3"], labels=None, count=4, indexed=True), (True, 4, [1, 3])),
        (dict(classes=["1", "2"], labels=("1", "2"), indexed=True), (True, 2, [0, 1])),
        (dict(classes=WORDNET, labels=ANIMALS * 250), (True, 1000, list(range(1000)))),
        (dict(classes=OTHER_WORDNET, labels=ANIMALS * 250), (False, 1000, list(range(1000)))),
        (dict(classes=WORDNET, labels=WORDNET[::-1]), (True, 1000, list(range(1000))[::-1])),
    ],
)
def test_the_head_is_kept_only_for_the_same_classes(case, expected):
    assert choose(**case) == expected


def test_an_index_beyond_the_checkpoints_classes_is_refused():
    with pytest.raises(vit_jax.UserError, match=r"7 is beyond them.*reset_head"):
        choose(["1", "7"], ANIMALS, indexed=True)


def test_evaluation_finds_classes_by_synonym_and_refuses_ambiguous_ones():
    def place(*classes):
        data = Dataset.from_names("data", {"all": (classes, classes)})
        model = Description("vit", {}, 4, ANIMALS, Preprocessing())
        return heads.place_classes(data, model).tolist()

    assert place("Sea lion", "tench") == [2, 0]
    assert place("1", "3") == [1, 3]
    with pytest.raises(vit_jax.UserError, match="more than one: crane"):
        place("crane", "tench")


@pytest.mark.slow
def test_the_same_classes_at_a_new_resolution_start_from_the_loaded_model(
    trained, colours, tmp_path, capsys
):
    init = shutil.copytree(trained, tmp_path / "init")
    fields = dict(init=init, dataset=colours, resolution=16, total_steps=2, checkpoint_every=1)
    vit_jax.train("finetune", tmp_path / "run", frozen="head,positions", **fields)
    log = capsys.readouterr().err
    assert "from 2x3 to 4x4 (bilinear)" in log
    assert "Kept the head" in log
    before = vit_jax.load(trained, resolution=16).variables["params"]
    after = vit_jax.load(tmp_path / "run").variables["params"]
    for part in ("head", "positions"):
        assert_trees_close(after[part], before[part], 0)
    assert not np.array_equal(after["embedding"]["kernel"], before["embedding"]["kernel"])
    assert_close(after["embedding"]["kernel"], before["embedding"]["kernel"], 0.02)

    # A resume does not need `init` again.
    shutil.rmtree(init)
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "2")
    vit_jax.train("finetune", tmp_path / "run", frozen="head,positions", **fields)
    assert_trees_close(vit_jax.load(tmp_path / "run").variables["params"], after, 0)


def test_finetune_needs_only_init_dataset_and_resolution(tmp_path):
    np.savez(tmp_path / "google.npz", **checkpoint(pre_logits=7))
    data = write_class_folders(tmp_path / "data", {"green": 15, "red": 15})
    result = vit_jax.train(
        "finetune", tmp_path / "run", init=tmp_path / "google.npz", dataset=data, resolution=16
    )
    assert (result["eval/accuracy"], result["eval/count"]) == (1, 6)
    net = vit_jax.load(tmp_path / "run")
    assert (net.labels, net.preprocess.resolution) == (["green", "red"], (16, 16))
    assert json.loads((tmp_path / "run" / "config.json").read_text())["model"]["pre_logits"] == 0


def test_how_a_checkpoint_was_regularised_is_not_inherited(trained, colours, tmp_path):
    init = shutil.copytree(trained / "checkpoints" / "12", tmp_path / "init")
    metadata = json.loads((init / "metadata" / "metadata").read_text())
    metadata["meaning"]["options"] |= dict(dropout=0.3, norm_eps=1e-3)
    (init / "metadata" / "metadata").write_text(json.dumps(checkpoints.seal(metadata)))
    model = Classification(vit_jax.load_config("finetune", init=init, dataset=colours)).model
    assert (model.dropout, model.norm_eps) == (0, 1e-3)


def test_defaults_follow_the_data_and_the_machine():
    assert budget.choose_batch(1_281_167, devices=8, on_cpu=False) == 512
    assert budget.choose_batch(500, devices=1, on_cpu=False) == 16
    assert budget.choose_batch(500, devices=32, on_cpu=False) == 32
    assert budget.choose_batch(50_000, devices=1, on_cpu=True) == 8
    assert [budget.accelerator_steps(n) for n in (500, 50_000, 1_281_167)] == [500, 10_000, 20_000]
    b16_at_384 = 55 * 10**9
    assert budget.cpu_examples(500, 5, b16_at_384, cores=2) < 500
    assert budget.cpu_examples(500, 5, b16_at_384, cores=64) == 5000
    assert budget.cpu_examples(50_000, 100, b16_at_384, cores=2) == 4800
