"""Training, scoring and predicting with a segmenter."""

import json
import shutil

import jax
import numpy as np
import pytest
from helpers import SMALL_FAMILIES, assert_trees_close, snapshot, train_tiny, write_native
from hypothesis import given
from hypothesis import strategies as st
from mask_helpers import NAMES, TINY_SEGMENTER, save, scene, train_segmenter, write_data_set
from PIL import Image
from sklearn.metrics import accuracy_score, jaccard_score

import vit_jax
from vit_jax.core.trees import named_leaves
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.sources import tfrecord
from vit_jax.main import main
from vit_jax.models.common.shapes import abstract_variables
from vit_jax.tasks.segmentation import inference
from vit_jax.tasks.segmentation.scoring import confusion, summarise
from vit_jax.tasks.segmentation.settings import Segmenting
from vit_jax.training.optim.optimizers import DECAYS
from vit_jax.training.task import create_task
from vit_jax.weights.description import Description


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_data_set(tmp_path_factory.mktemp("scenes"))


@pytest.fixture(scope="module")
def run(tmp_path_factory, scenes):
    """A finished workdir, and its last metrics."""
    return (workdir := tmp_path_factory.mktemp("segmenter")), train_segmenter(workdir, scenes)


def task_for(scenes, **fields):
    config = vit_jax.load_config("segment", dataset=scenes, **fields)
    return create_task(config)


def test_miou_by_hand_skips_ignored_pixels_and_absent_classes():
    result = summarise(confusion(np.array([0, 0, 1, -1]), np.array([0, 1, 1, 0]), 3), "abc")
    assert (result["miou"], result["pixel_accuracy"]) == (0.5, 2 / 3)
    assert result["iou"] == pytest.approx(dict(a=0.5, b=0.5, c=np.nan), nan_ok=True)


@given(st.lists(st.tuples(st.integers(-1, 299), st.integers(0, 3)), max_size=40))
def test_miou_equals_scikit_learns(pairs):
    labels, predictions = np.int16([(0, 1), *pairs]).T
    result = summarise(confusion(labels, predictions, 300), range(300))
    kept = labels[labels >= 0], predictions[labels >= 0]
    assert result["miou"] == pytest.approx(jaccard_score(*kept, average="macro"))
    assert result["pixel_accuracy"] == pytest.approx(accuracy_score(*kept))


def test_the_loss_adds_the_auxiliary_heads_and_is_zero_where_all_is_ignored(scenes):
    task = task_for(scenes, **TINY_SEGMENTER)
    variables = jax.tree.map(jax.numpy.zeros_like, jax.eval_shape(task.init, jax.random.key(0)))
    batch, loss = task.batches()[0], jax.jit(lambda v, b: vars(task.loss(v, b, jax.random.key(0))))
    batch["label"][:, :2] = -1
    some = loss(variables, task.prepare(batch, None))
    assert 0 < some["weight"] == (batch["label"] >= 0).sum() < batch["label"].size
    assert some["total"] / some["weight"] == pytest.approx((1 + 3 * 0.4) * np.log(3), rel=1e-5)
    none = loss(variables, task.prepare(batch | {"label": 0 * batch["label"] - 1}, None))
    assert (none["total"], none["weight"]) == (0, 0)
    assert DECAYS["polynomial"](0.5) == pytest.approx(0.5**0.9)


def test_class_balance_weighs_a_rare_class_more_and_keeps_the_mean(scenes):
    labels = np.int16([0] * 16 + [2] + [-1] * 3).reshape(2, 2, 5)
    for balance, expected in ((0, [1, 1]), (0.5, [0.85, 3.4]), (1, [17 / 32, 8.5])):
        task = task_for(scenes, **TINY_SEGMENTER, class_balance=balance)
        assert task.prepare({"label": labels}, None)["weights"][1, ::2] == pytest.approx(expected)


class ByChannel:
    """A pixel's class is its brightest channel, but the window's first column is always class 0."""

    def __init__(self, edge=0):
        self.edge, self.shapes = edge, set()

    def apply(self, variables, images, train):
        self.shapes.add(images.shape[1:3])
        return images.at[:, :, 0, 0].add(self.edge)


def labelled(pixels, model, short_side=0, ignored_class=None, **views):
    view, segmenting = (
        Preprocessing((6, 9)),
        Segmenting(255, short_side, ignored_class=ignored_class),
    )
    known = segmenting.into(Description("x", {}, 3, None, view))
    return inference.Labeller(model, known, **views)({}, pixels)


@pytest.mark.parametrize("size", [(1, 1), (4, 40), (6, 9), (23, 10)])
@pytest.mark.parametrize(("window", "flip"), [("slide", False), ("slide", True), ("whole", True)])
def test_windows_put_every_pixel_back_in_its_place(size, window, flip):
    expected, model = np.random.default_rng(0).integers(3, size=size), ByChannel()
    found = labelled(np.uint8(255 * np.eye(3)[expected]), model, window=window, flip=flip)
    np.testing.assert_array_equal(found, expected)
    assert model.shapes == {(6, 9) if window == "slide" else (32, 64 if size[1] > 32 else 32)}


def test_overlaps_are_averaged_and_a_flip_sees_the_other_edge():
    assert [(s.start, s.stop) for s in inference.spans(2048, 768)][-2:] == [
        (1024, 1792),
        (1280, 2048),
    ]
    green = np.uint8(255 * np.eye(3)[np.ones((6, 15), int)])
    assert np.flatnonzero(labelled(green, ByChannel(3))[0] == 0).tolist() == [0]
    assert np.flatnonzero(labelled(green, ByChannel(5))[0] == 0).tolist() == [0, 6]
    assert np.flatnonzero(labelled(green, ByChannel(9), flip=True)[0] == 0).tolist() == [
        0,
        6,
        8,
        14,
    ]


@pytest.mark.parametrize("views", [dict(short_side=40), dict(short_side=10, scales=(1, 2, 3))])
def test_scaled_logits_come_back_at_the_images_size_in_any_strips(views, monkeypatch):
    monkeypatch.setattr(inference, "_STRIP_VALUES", 500)
    expected = np.kron(np.random.default_rng(0).integers(3, size=(2, 3)), np.ones((10, 10), int))
    found = labelled(np.uint8(255 * np.eye(3)[expected]), ByChannel(), **views)
    assert np.mean(found == expected) > 0.99


def test_the_class_in_the_ignored_labels_place_is_never_predicted():
    pixels = np.full((4, 5, 3), (250, 0, 99), np.uint8)
    assert (labelled(pixels, ByChannel(), short_side=8, ignored_class=0) == 2).all()


@pytest.mark.long
def test_it_learns_and_evaluate_gives_the_trainers_figures(run, scenes, capsys):
    workdir, result = run
    assert result["eval/miou"] > 0.9 and result["eval/count"] == 3
    assert main(["evaluate", str(workdir), f"--dataset={scenes}", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores.pop("seen") == 0
    assert scores.pop("iou") == {name: result[f"eval/iou/{name}"] for name in NAMES}
    assert scores == {name: result[f"eval/{name}"] for name in ("miou", "pixel_accuracy", "count")}


@pytest.mark.long
def test_samples_go_to_tensorboard(run):
    from tensorboardX.proto.event_pb2 import Event

    events = map(Event.FromString, tfrecord.read_all(next(run[0].glob("events.*"))))
    pictures = [value.tag for e in events for value in e.summary.value if value.HasField("image")]
    assert pictures == [f"eval/sample_{n}" for n in range(3)]


@pytest.mark.long
def test_predict_writes_what_evaluate_scores_and_overwrites_nothing(tmp_path, run, scenes, capsys):
    (workdir, result), out = run, tmp_path / "out"
    command = ["predict", str(workdir), str(scenes / "val/images"), f"--out={out}", "--json"]
    assert main(command) == 0
    pairs = []
    for line in map(json.loads, capsys.readouterr().out.splitlines()):
        mask, overlay = Image.open(line["mask"]), Image.open(line["overlay"])
        truth = np.asarray(Image.open(line["file"].replace("images", "masks")))
        assert mask.mode == "P" and overlay.width > mask.width + 30
        assert sum(each["share"] for each in line["classes"]) == pytest.approx(1)
        pairs.append(np.stack([truth, mask])[:, truth != 255])
    assert jaccard_score(*np.hstack(pairs), average="macro") == pytest.approx(result["eval/miou"])
    before = snapshot(out)
    assert main(command) == 2 and "Nothing is overwritten" in capsys.readouterr().err
    assert snapshot(out) == before and len(before) == 6


def test_a_classifier_starts_the_backbone_at_a_crop_of_another_shape(scenes, trained, caplog):
    task = task_for(scenes, init=trained, resolution="16x40", total_steps=1)
    arrays, before = task.pretrained(), vit_jax.read_variables(trained)["params"]
    assert task.config.model.name == "setr_naive_vit"
    assert arrays["params/positions/grid"].shape == (4, 10, 16)
    np.testing.assert_array_equal(arrays["params/embedding/kernel"], before["embedding"]["kernel"])
    assert not any("head" in name for name in arrays)
    assert "Dropped: head, norm.\n  Initialised afresh: head." in caplog.text


def test_a_share_of_the_blocks_is_kept_also_under_another_decoder(tmp_path, scenes, caplog):
    def write(name, model, options, arrays, **more):
        known = Description(model, options, 3, None, Preprocessing(16), **more)
        write_native(tmp_path / name, known, arrays)
        return tmp_path / name

    def zeros(model):
        shapes = named_leaves(abstract_variables(model, (16, 16, 3)))
        return {name: np.zeros(x.shape, np.float32) for name, x in shapes.items()}

    whole = write("whole", "vit_ti16", {}, zeros(vit_jax.create_model("vit_ti16", 3)))
    task = task_for(scenes, init=whole, total_steps=1, resolution=16, depth_share=0.25)
    assert (
        task.model.backbone.depth == 3
        and "block_9, encoder/block_10, encoder/block_11, h" in caplog.text
    )
    known = task.description
    cut = write("cut", known.model, known.options, zeros(task.model), extras=known.extras)
    assert (
        task_for(scenes, init=cut, total_steps=1, model={"name": "upernet"}).model.backbone.depth
        == 3
    )


@pytest.mark.long
def test_a_segmenter_keeps_as_much_of_its_decoder_as_still_fits(run, scenes, colours):
    def kept(**fields):
        names = task_for(scenes, init=run[0], total_steps=1, **fields).pretrained()
        return tuple(
            f"params/head/{layer}/kernel" in names for layer in ("auxiliary_0", "classifier")
        )

    assert kept() == (True, True)
    assert kept(reset_head=True) == (True, False)
    assert kept(model={"name": "setr_pup"}) == (False, False)
    config = vit_jax.load_config("finetune", init=run[0], dataset=colours, total_steps=1)
    assert create_task(config).config.model.name == "vit"


@pytest.mark.long
def test_mistakes_are_named(tmp_path, run, scenes, trained, colours, capsys):
    photo, workdir = save(tmp_path / "a.png", scene()[0]), run[0]
    save(tmp_path / "a.jpg", scene()[0])
    for words, message in (
        (["evaluate", workdir, f"--dataset={colours}"], "no images with masks"),
        (["evaluate", workdir, f"--dataset={scenes}", "--shots=1"], "Unknown option 'shots'"),
        (["evaluate", workdir, f"--dataset={scenes}", "--scales=0"], "scales must be"),
        (["evaluate", workdir, f"--dataset={scenes}", "--ignore-label=7"], "has the label 255"),
        (["evaluate", trained, f"--dataset={colours}", "--flip"], "Unknown option 'flip'"),
        (["predict", trained, photo, f"--out={tmp_path}"], "This vit takes: top_k"),
        (["predict", workdir, tmp_path, f"--out={tmp_path}"], "would get the same file"),
    ):
        assert main(list(map(str, words))) == 2
        assert message in capsys.readouterr().err
    with pytest.raises(vit_jax.UserError, match="not a classifier"):
        train_tiny(tmp_path / "run", colours, **{"teacher.source": workdir})


@pytest.mark.slow
def test_a_resume_is_exact_and_a_soup_is_scored_by_miou(tmp_path, run, scenes):
    again = shutil.copytree(run[0], tmp_path / "run")
    shutil.rmtree(again / "checkpoints/40")
    train_segmenter(again, scenes)
    assert_trees_close(vit_jax.read_variables(again), vit_jax.read_variables(run[0]), 0)
    made = vit_jax.soup([again, run[0]], tmp_path / "soup", greedy=True, dataset=scenes)
    assert (made["metric"], made["score"]) == ("miou", run[1]["eval/miou"])
    pixels, mask = scene((31, 45), seed=7)
    found = vit_jax.segment(vit_jax.load(tmp_path / "soup"), pixels, scales=(1, 1.5), flip=True)
    assert np.mean(found[1:] == mask[1:]) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("setr_pup_vit", {"mesh.fsdp": 2, "model.depth": 2, "model.scan": True, "sam.rho": 0.05}),
        ("setr_mla_deit", {"dtype": "bfloat16", "ema_decay": 0.5, "accum_steps": 2}),
        *((f"upernet_{family}", {"window": "whole"}) for family in ("swin", "convnext", "resnet")),
    ],
)
def test_every_decoder_learns(tmp_path, scenes, name, fields):
    base = dict(TINY_SEGMENTER)
    if (family := name.removeprefix("upernet_")) in SMALL_FAMILIES:
        base = {k: v for k, v in base.items() if not k.startswith("model.") or "_width" in k}
        base |= {f"model.{option}": value for option, value in SMALL_FAMILIES[family].items()}
        base |= dict(resolution=32, short_side=40)
    fields = base | fields | {"model.name": name, "total_steps": 80, "checkpoint_every": 80}
    assert vit_jax.train("segment", tmp_path, dataset=scenes, **fields)["eval/miou"] > 0.75
