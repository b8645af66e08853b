"""Video instance segmentation: its files, its clips, the linking of those, and its scores."""

import itertools

import numpy as np
import pytest
from box_helpers import save, tiny
from scene_helpers import as_youtube_vis, moving, run_lengths, write_davis

import vit_jax
from vit_jax import UserError
from vit_jax.data.boxes import outlines
from vit_jax.data.boxes.dataset import open_tracks
from vit_jax.data.columns import Columns
from vit_jax.tasks.detection.video import scoring
from vit_jax.tasks.detection.video.linking import Linker, clip_at, clip_starts
from vit_jax.training.task import create_task


def test_both_layouts_give_the_same_tracks(tmp_path):
    save(tmp_path / "ytvis/train.json", as_youtube_vis(tmp_path / "ytvis/train", 2))
    youtube = open_tracks(tmp_path / "ytvis", Columns())
    davis = open_tracks(write_davis(tmp_path / "davis"), Columns())
    assert {k: len(x) for k, x in davis.splits.items()} == dict(train=4, val=2)
    assert (youtube.classes, davis.classes) == (("blue", "red"), ("object",))
    for data in (youtube, davis):
        video = data.splits["train"].objects[0]
        assert [x.rpartition("/")[2] for x in video.frames] == [f"{5 * t}.png" for t in range(5)]
        assert video.at(0).labels.tolist() == [1]
        assert video.at(2).boxes.tolist() == [[8, 2, 22, 14], [26, 18, 40, 30]]
        np.testing.assert_array_equal(outlines.mask_of(video.at(2), 0), moving(0)[1][2] == 1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x["annotations"][0]["segmentations"].pop(), "4 masks for 5 frames"),
        (lambda x: x["videos"][0]["file_names"].__setitem__(1, "no.png"), "the frame 'no.png'"),
        (lambda x: x["videos"][0].update(width=50), "do not fill"),
        (lambda x: x["annotations"][0].update(video_id=7), "does not list"),
    ],
)
def test_a_fault_is_named(spoil, message, tmp_path):
    spoil(content := as_youtube_vis(tmp_path, 1))
    with pytest.raises(UserError, match=message):
        open_tracks(save(tmp_path / "tracks.json", content), Columns())


def test_a_track_keeps_its_slot_and_all_frames_move_alike(tmp_path):
    save(tmp_path / "train.json", as_youtube_vis(tmp_path / "train", 5))
    name, options = tiny("vistr", clip_frames=6)
    fields = dict(
        model={"name": name, **options}, resolution=(64, 96), small_head=False, total_steps=1
    )
    fields |= {"augment.color_jitter": 0.0, "augment.crop": 0.0, "batch": 4}
    batch = create_task(vit_jax.load_config("detect:video", dataset=tmp_path, **fields)).batches()[
        0
    ]
    assert batch["labels"].tolist() == [[[-1, 1]] + [[0, 1]] * 5] * 4
    for n, t, slot in np.argwhere(batch["labels"] >= 0):
        x, y = batch["boxes"][n, t, slot].reshape(2, 2).mean(0).astype(int)
        assert batch["input"][n, t, y, x].argmax() == (2, 0)[slot]
    for moves in np.diff(batch["boxes"][:, :5, 1, 0]):
        assert np.ptp(moves) < 1e-3 < abs(moves[0])


@pytest.mark.parametrize(("length", "frames"), [(1, 4), (4, 4), (5, 4), (23, 6), (3, 1)])
def test_clips_cover_a_video(length, frames):
    clips = [clip_at(start, length, frames) for start in clip_starts(length, frames)]
    assert {x for clip in clips for x in clip} == {*range(length)}
    assert frames == 1 or all(a[-1] >= b[0] for a, b in itertools.pairwise(clips))


def test_tracks_go_on_across_clips_whichever_query_has_them():
    numbers, linker = moving(0, 7)[1], Linker(7, (32, 48))
    for turn, start in enumerate(clip_starts(7, 3)):
        order = np.roll([1, 2, 9], turn)
        masks = numbers[start : start + 3, None, 1::4, 1::4] == order[:, None, None]
        chances = np.where(
            masks.any((2, 3))[..., None], np.eye(3)[order.clip(max=3) - 1], [0, 0, 1]
        )
        linker.add(
            start,
            dict(masks=np.float32(masks), chances=chances, boxes=np.ones((3, 3, 4))),
            (32, 48),
        )
    tracks = sorted(linker.tracks(["blue", "red"]), key=lambda x: x["index"])
    assert [[bool(x) for x in each["masks"]] for each in tracks] == [
        [False] + [True] * 6,
        [True] * 7,
    ]
    for number, each in enumerate(tracks, 1):
        assert (numbers[6][outlines.from_run_lengths(each["masks"][6])] == number).mean() > 0.7


def test_a_swap_of_identities_costs_the_score(tmp_path):
    video = open_tracks(write_davis(tmp_path), Columns()).splits["val"].objects[0]
    first, second = ([run_lengths(x == n) for x in moving(0)[1]] for n in (1, 2))

    def score(*tracks):
        found = [dict(index=0, score=0.9, masks=masks) for masks in tracks]
        return [scoring.score({3: video}, {3: found}, ["object"])[x] for x in ("ap", "mean_iou")]

    assert score(second, first) == pytest.approx([1, 1])
    assert score(first[:3] + second[3:], second[:3] + first[3:]) == pytest.approx([0, 0.6])
    assert score(first) == pytest.approx([51 / 101, 0.5])
    assert score() == [0, 0]
