"""Panoptic segmentation: its files and its score."""

import json

import numpy as np
import numpy_scenes as plain
import pytest
from box_helpers import as_coco, save, scenes
from hypothesis import given
from hypothesis import strategies as st
from scene_helpers import write_panoptic

import vit_jax
from vit_jax import UserError
from vit_jax.data.boxes.dataset import open_boxes, open_segments
from vit_jax.data.columns import Columns
from vit_jax.tasks.detection.panoptic.predictor import as_segments
from vit_jax.tasks.detection.panoptic.quality import Segments, quality, tally
from vit_jax.weights.description import Description


@given(st.integers(0, 10**6))
def test_the_counts_are_those_of_the_definition(seed):
    rng = np.random.default_rng(seed)
    truth = rng.integers(7, size=(5, 6)).repeat(3, 0).repeat(3, 1)
    found = np.where(rng.random(truth.shape) < rng.random(), truth, np.roll(truth, 3, 0))
    truth[0, :7], found[0, :7] = np.arange(7), np.arange(7)
    labels, crowds = rng.integers(3, size=6), rng.random(6) < 0.3
    guessed = np.where(rng.random(6) < 0.7, labels, 0)
    ours = tally(Segments(truth, labels, crowds), Segments(found, guessed, crowds & False))
    segments = dict(enumerate(zip(labels, crowds, strict=True), 1))
    expected = plain.panoptic_counts(truth, segments, found, dict(enumerate(guessed, 1)))
    assert ours.keys() == expected.keys()
    for label, counts in expected.items():
        np.testing.assert_allclose(ours[label], counts)


def test_the_quality_is_a_mean_over_classes():
    tallies = [
        {0: np.array([1, 0.8, 1, 0])},
        {0: np.array([1, 0.6, 0, 1]), 2: np.array([0, 0, 1, 0])},
    ]
    found = quality(tallies, ["car", "unseen", "sky"], ["sky"])
    assert found["class_pq"] == pytest.approx({"car": 1.4 / 3, "sky": 0})
    assert (found["pq"], found["pq_things"], found["pq_stuff"]) == pytest.approx(
        (0.7 / 3, 1.4 / 3, 0)
    )


def test_slots_of_stuff_are_joined_and_padding_is_cut():
    slots = np.uint8([[1, 2, 3, 4, 4], [1, 2, 3, 0, 4]])
    found = dict(
        slots=slots, labels=np.array([1, 1, 0, 0, 0]), scores=np.array([0.8, 0.9, 0.75, 0.95, 0.99])
    )
    about = Description("x", {}, 2, ("car", "sky"), extras={"stuff": ["sky"]})
    segments, scores = as_segments(found, (2, 4), (4, 8), about)
    assert segments.numbers[::2, ::2].tolist() == [[2, 2, 3, 1], [2, 2, 3, 0]]
    assert (segments.labels.tolist(), scores) == ([0, 1, 0], [0.95, 0.9, 0.75])


def test_segments_are_read_with_their_pixels(tmp_path):
    data = open_segments(write_panoptic(tmp_path), Columns())
    assert data.classes == ("blue", "red", "wall", "floor") and data.stuff == {"wall", "floor"}
    assert data.splits["val"][0][0] == str(tmp_path / "val2017/s1_0.png")
    segments = Segments.of(data.splits["val"].objects[0])
    assert segments.labels[segments.numbers[[0, -1], 0] - 1].tolist() == [2, 3]
    assert segments.numbers.all() and len(segments.labels) == 4
    with pytest.raises(UserError, match="detect:panoptic"):
        open_boxes(tmp_path / "annotations/panoptic_val2017.json", Columns())


def test_a_picture_of_segments_never_stands_in_for_its_photo(tmp_path):
    photo = write_panoptic(tmp_path, val=2) / "val2017/s0_0.png"
    (content := as_coco(scenes(1)))["images"][0]["file_name"] = "s0_0.jpg"
    save(tmp_path / "annotations/instances_val2017.json", content)
    photo = photo.rename(photo.with_suffix(".jpg"))
    assert open_boxes(tmp_path, Columns()).splits["val"][0][0] == str(photo)
    photo.unlink()
    for reader in (open_boxes, open_segments):
        with pytest.raises(UserError, match="not below"):
            reader(tmp_path, Columns())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x["categories"][0].pop("isthing"), "needs isthing"),
        (lambda x: x["annotations"][0].update(file_name="no.png"), "'no.png', which is not in"),
        (lambda x: x["annotations"][0]["segments_info"][0].update(id=9), "No pixel .* segment 9"),
        (lambda x: x["annotations"][0]["segments_info"][0].update(category_id=1), "does not list"),
    ],
)
def test_a_fault_is_named(spoil, message, tmp_path):
    file = write_panoptic(tmp_path, val=2) / "annotations/panoptic_val2017.json"
    spoil(content := json.loads(file.read_text()))
    with pytest.raises(UserError, match=message):
        open_segments(save(file, content), Columns())


def test_an_empty_file_of_labels_is_not_left_out_in_silence(tmp_path):
    (write_panoptic(tmp_path) / "annotations/panoptic_train2017.json").write_bytes(b"")
    with pytest.raises(vit_jax.UserError, match=r"train2017\.json is an empty file"):
        vit_jax.train(
            "detect:panoptic", tmp_path / "run", dataset=tmp_path, model={"name": "resnet18"}
        )
