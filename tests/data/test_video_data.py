import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from helpers import write_image
from PIL import Image
from video_helpers import numbered, numbers, write_video

from vit_jax import UserError
from vit_jax.data.media import VIDEOS
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.data.video import decoding as videos
from vit_jax.data.video.preprocessing import Clips


def shown(video, **fields):
    return numbers(Clips((24, 40), **dict(frames=4) | fields).every_view(video))


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("long") / "long.mp4", numbered(1000))


@pytest.mark.parametrize(
    ("name", "codec", "container"),
    [
        ("a.mp4", "libx264", {}),
        ("a.MOV", "libx264", {}),
        ("a.mkv", "libx264", {}),
        ("a.webm", "libvpx-vp9", {}),
        ("a.avi", "mpeg4", {}),
        ("reordered.avi", "libx264", {}),
        ("a.ts", "libx264", {}),
        ("a.mpg", "mpeg2video", {}),
        ("a.flv", "libx264", {}),
        ("a.gif", "gif", {}),
        ("no_times.h264", "libx264", {}),
        ("no_length.webm", "libvpx-vp9", dict(options={"live": "1"})),
        ("no_count.mp4", "libx264", dict(options={"movflags": "frag_keyframe+empty_moov"})),
    ],
)
def test_every_container_gives_the_frames_asked_for(tmp_path, name, codec, container):
    file = write_video(tmp_path / name, numbered(201), codec, **container)
    clips = shown(file, stride=2, views="3x1") + shown(file, stride=60)
    expected = [*([n, n + 2, n + 4, n + 6] for n in (0, 97, 194)), [10, 70, 130, 190]]
    np.testing.assert_allclose(clips, expected, atol=name == "a.mpg")  # It times only some frames.


def test_clips_are_spread_or_repeat_the_last_frame(tmp_path):
    file = write_video(tmp_path / "short.mp4", numbered(6))
    assert shown(file, stride=3, views="2x1") == [[0, 3, 5, 5]] * 2
    assert shown(file, frames=3, views="2x1") == [[0, 2, 4], [1, 3, 5]]
    assert shown(write_video(tmp_path / "one.mp4", numbered(3)[2:])) == [[2] * 4]


def test_frames_are_taken_by_time_at_any_rate(tmp_path):
    times = np.r_[np.arange(50) / 50, 1 + np.arange(11) / 10]  # A second at 50, and one at 10.
    variable = write_video(tmp_path / "variable.mp4", numbered(61), times=times)
    assert shown(variable, stride=1, fps=2, views="2x1")[0] == [0, 25, 50, 55]
    fast = write_video(tmp_path / "fast.mp4", numbered(100), rate=50)
    assert shown(fast, stride=2, fps=25, views="2x1")[0] == [0, 4, 8, 12]


def test_a_longer_soundtrack_does_not_lengthen_the_video(tmp_path):
    file = write_video(tmp_path / "a.mkv", numbered(50), sound=np.zeros(16_000 * 6))
    assert shown(file, stride=1, views="2x1")[1] == [46, 47, 48, 49]


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_a_phones_rotation_is_undone(tmp_path, degrees):
    stored = np.rot90(numbered(8), -degrees // 90, (1, 2))
    file = write_video(
        tmp_path / "a.mp4", stored, prepare=lambda s: s.set_display_rotation(degrees)
    )
    assert shown(file) == [[0, 2, 4, 6]]


def test_odd_sizes_wide_pixels_and_a_title_in_latin_1(tmp_path):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.container.metadata["title"] = "caf@@@"

    file = write_video(tmp_path / "a.mp4", numbered(8, (41, 23)), prepare=prepare)
    file.write_bytes(file.read_bytes().replace(b"@@@", b"\xe9\xe9\xe9"))
    assert shown(file) == [[0, 2, 4, 6]]
    with videos.open_video(file) as video:
        assert next(video.frames([0])).size == (82, 23)


def test_folders_arrays_and_buckets_give_the_same_clip(bucket):
    for n, frame in enumerate(frames := numbered(12)):
        (bucket.folder / "frames").mkdir(exist_ok=True)
        Image.fromarray(frame).save(bucket.folder / f"frames/frame_{n}.png")
    write_video(bucket.folder / "a.mp4", frames)
    for video in (
        frames,
        list(frames),
        bucket.folder / "frames",
        *(f"{bucket.url}/{x}" for x in ("frames", "a.mp4")),
    ):
        assert shown(video) == [[1, 4, 7, 10]]


def test_a_clip_costs_the_same_however_long_the_video(tmp_path, long_video, monkeypatch):
    decode, counted = videos._Encoded._decode, []
    monkeypatch.setattr(
        videos._Encoded,
        "_decode",
        lambda *a, **k: (counted.append(0) or x for x in decode(*a, **k)),
    )
    peaks = []
    for file in (write_video(tmp_path / "short.mp4", numbered(100)), long_video):
        for stride in (2, 0):
            counted.clear()
            tracemalloc.start()
            shown(file, stride=stride)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
            assert len(counted) <= (22 if stride else 80)
    assert max(peaks[2:]) < 1.2 * max(peaks[:2])


def test_4x3_views_of_a_long_wide_video_are_12_distinct_clips():
    video = np.zeros((200, 8, 24, 3), np.uint8)
    video[..., 0], video[..., 1] = np.arange(200)[:, None, None], np.arange(24)
    views = Clips(8, frames=3, stride=4, views="4x3", crop_fraction=1).every_view(video)
    assert views.shape == (12, 3, 8, 8, 3)
    starts = [[time, left] for time in (0, 64, 127, 191) for left in (0, 8, 16)]
    assert views[:, 0, 0, 0, :2].tolist() == starts
    tall = Clips(8, frames=3, views="1x3", crop_fraction=1).every_view(video.swapaxes(1, 2))
    assert tall[:, 0, 0, 0, 1].tolist() == [0, 8, 16]


def test_a_bad_file_is_named(tmp_path):
    whole = write_video(tmp_path / "a.mp4", numbered(200), options={"movflags": "faststart"})
    (tmp_path / "cut.mp4").write_bytes(whole.read_bytes()[: whole.stat().st_size * 2 // 3])
    (tmp_path / "text.mp4").write_text("not a video\n" * 50)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    (tmp_path / "empty.mp4").touch()
    write_video(tmp_path / "sound.mp4", [], sound=np.zeros(8000))
    causes = dict(
        cut="",
        text="Invalid data",
        list="",
        empty="empty",
        sound="sound but no picture",
        absent="No such",
    )
    for name, cause in causes.items():
        with pytest.raises(UserError, match=f"{name}.mp4.*{cause}"):
            shown(tmp_path / f"{name}.mp4", views="2x1")


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def listed(root, split, data=None):
    data = open_dataset(data or root, media=VIDEOS)
    return {file.removeprefix(f"{root}/"): data.classes[n] for file, n in data.split(split)}


def test_class_folders_hold_files_or_folders_of_frames(tmp_path):
    touch(
        tmp_path,
        "run/a.MP4",
        "run/a.jpg",
        "run/._a.mp4",
        "sit/b/1.jpg",
        "sit/b/2.jpg",
        "sit/x/c.avi",
    )
    assert listed(tmp_path, "all") == {"run/a.MP4": "run", "sit/b": "sit", "sit/x/c.avi": "sit"}


def test_images_and_videos_are_not_mistaken_for_each_other(tmp_path):
    for name in "ab":
        write_image(tmp_path / "images" / name / "0.png")
        touch(tmp_path, f"videos/{name}/0.mp4")
    with pytest.raises(UserError, match="no labelled videos"):
        open_dataset(tmp_path / "images", media=VIDEOS)
    with pytest.raises(UserError, match="--config=video"):
        open_dataset(tmp_path / "videos")


@pytest.mark.parametrize(
    "text",
    [
        "clips/air guitar/a.mp4 0\r\n\r\nclips/b 1\r\n",
        "clips/air guitar/a.mp4,0\nclips/b,1\n",
        "b, 1\na, 0\n",
        "Video;Label\na;0\nb;1\n",
    ],
)
def test_lists_name_videos_by_path_or_by_id(tmp_path, text):
    touch(tmp_path, "clips/air guitar/a.mp4", "clips/b/1.jpg")
    (tmp_path / "train.csv").write_text(text)
    assert listed(tmp_path, "train") == {"clips/air guitar/a.mp4": "0", "clips/b": "1"}
    touch(tmp_path, "other/clips/b.mp4")
    with pytest.raises(UserError, match="could mean any of"):
        listed(tmp_path, "train")


def test_kinetics_own_table_counts_the_videos_that_are_gone(tmp_path, capsys):
    touch(tmp_path, "val/-aB_000010_000020.mp4", "val/tai chi/c.mkv")
    rows = ["abseiling,-aB,10,20,val", "abseiling,gone,0,10,val", '"tai chi",c,5,15,val']
    (tmp_path / "validate.csv").write_text(
        "\n".join(["label,youtube_id,time_start,time_end,split", *rows])
    )
    expected = {"val/-aB_000010_000020.mp4": "abseiling", "val/tai chi/c.mkv": "tai chi"}
    assert listed(tmp_path, "val") == expected
    assert "1 of the 3 videos" in capsys.readouterr().err
