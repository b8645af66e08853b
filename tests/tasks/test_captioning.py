"""Captions of photos and of events: their scores and their files."""

import json

import numpy as np
import pytest
from box_helpers import save, tiny
from scene_helpers import write_events

import vit_jax
from vit_jax import UserError
from vit_jax.data.captions.events import Events, frames_of, open_events
from vit_jax.data.columns import Columns
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.tasks.captioning import scoring
from vit_jax.training.task import create_task

CAPTIONS = ["a dog runs on the the grass", "two men play ball", "a red car"]
REFERENCES = [
    ["a brown dog runs on the grass", "a dog is running", "the dog runs across a field of grass"],
    ["two men play with a ball", "men are playing football on the grass"],
    ["a blue car on a road", "a car"],
]


def test_the_scores_are_those_of_cocos_server():
    """The figures are what pycocoevalcap 1.2 gives."""
    np.testing.assert_allclose(
        scoring.cider(CAPTIONS, REFERENCES), [2.7691125, 2.3531311, 1.3220395], rtol=1e-6
    )
    assert scoring.bleu(CAPTIONS, REFERENCES) == pytest.approx(41.87299, rel=1e-6)


def test_case_and_punctuation_do_not_count():
    assert " ".join(scoring.words(" A t-shirt , a Dog's - toy.")) == "a t-shirt a dog s toy"
    assert scoring.words("\u72d7\u8dd1\u3002") == ["\u72d7", "\u8dd1"]


def test_an_event_counts_by_its_time_and_its_words():
    truth = [[Events(np.array([[0, 10.0], [10, 20]]), [x[0] for x in REFERENCES[:2]])]]

    def score(*events):
        return scoring.of_events(
            [[dict(start=a, end=b, caption=REFERENCES[n][0]) for a, b, n in events]], truth
        )

    perfect = dict(cider=10, bleu=100, recall=1, precision=1, recall50=1)
    assert score((0, 10, 0), (10, 20, 1)) == pytest.approx(perfect)
    assert score((0, 10, 1), (10, 20, 0))["cider"] < 1
    half = score((0, 6, 0), (30, 40, 1))
    assert (half["recall"], half["precision"], half["recall50"]) == (0.25, 0.25, 0.5)
    assert score() == dict.fromkeys(perfect, 0)


def test_events_are_read_as_activitynet_has_them(tmp_path):
    content = json.loads((write_events(tmp_path) / "val_1.json").read_text())
    content["v_v0"]["timestamps"][0] = [0.6, 0]
    save(tmp_path / "val_2.json", content | {"v_gone": content["v_v0"]})
    save(tmp_path / "val_ids.json", [*content])
    data = open_events(tmp_path, Columns())
    video, accounts = data.splits["val"][0]
    assert [x.spans.tolist() for x in accounts] == [[[0, 0.6], [0.6, 2]]] * 2
    assert accounts[0].sentences == ["It is red.", "Then blue."] and "1 (v_gone)" in data.notes[0]
    with pytest.raises(UserError, match=r"lasts 2.0 s, but its events are of a video of 50.0 s"):
        frames_of(video, Preprocessing((8, 8)), 4, Events(25 * accounts[0].spans, [""] * 2))
    content["v_v0"]["sentences"].pop()
    with pytest.raises(UserError, match=r"'v_v0' in .* needs a sentence"):
        open_events(save(tmp_path / "val_1.json", content), Columns())


def test_the_spans_of_a_batch_fit_its_frames_and_its_captions(tmp_path):
    name, options = tiny("masked_transformer")
    fields = dict(dataset=write_events(tmp_path), model={"name": name, **options}, resolution=16)
    task = create_task(vit_jax.load_config("caption:events", batch=6, total_steps=1, **fields))
    batch, words = task.batches()[0], task.Predictor(task.model, {}, task.description).vocabulary
    for frames, spans, ids in zip(*map(batch.get, ("input", "spans", "ids")), strict=True):
        for (start, end), own in zip(spans, ids, strict=True):
            colours = frames[int(start + 1) : int(end - 1), 0, 0].argmax(-1)
            assert {*colours} == ({0} if "red" in words.decode(own) else {2}) or not own.any()
