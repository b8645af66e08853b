import logging

import av
import numpy as np
import pytest
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st
from sound_helpers import pitch_of, tone, write_sound
from video_helpers import numbered, numbers, write_video

from vit_jax import UserError
from vit_jax.data.audio.decoding import open_track
from vit_jax.data.audio.preprocessing import Sound, SoundAugmentation
from vit_jax.data.video.audiovisual import Audiovisual

RAW = Sound(8000, 0.5, mels=0)
SCALE = np.concatenate([tone(400 * (n + 1), 1) for n in range(5)])  # A second for each pitch.


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.wav", "pcm_u8", 8000, "mono"),
        ("a.WAV", "pcm_s16le", 44_100, "stereo"),
        ("a.wav", "pcm_s24le", 96_000, "5.1"),
        ("a.wav", "pcm_f32le", 11_025, "mono"),
        ("a.wav", "pcm_mulaw", 8000, "mono"),
        ("a.flac", "flac", 48_000, "stereo"),
        ("a.ogg", "vorbis", 44_100, "stereo"),
        ("a.ogg", "libopus", 48_000, "mono"),
        ("a.mp3", "libmp3lame", 22_050, "stereo"),
        ("a.m4a", "aac", 32_000, "mono"),
    ],
)
def test_every_format_rate_depth_and_layout_gives_the_same_stretch(
    tmp_path, name, codec, rate, layout
):
    def sweep(rate):
        time = np.arange(3 * rate) / rate
        return 0.5 * np.sin(2 * np.pi * (40 * time + 20 * time**2))

    channels = np.tile(sweep(rate), ({"mono": 1, "stereo": 2, "5.1": 6}[layout], 1))
    file = write_sound(tmp_path / name, channels, rate, codec, layout)
    late = 0
    if codec == "libmp3lame":  # It delays by 1,105 samples, of which PyAV 19 declares only 576.
        with av.open(str(file)) as container:
            (stream,) = container.streams
            late = 1105 / rate - float(stream.start_time * stream.time_base)
    with open_track(file, 8000) as track:
        assert track.duration == pytest.approx(3, abs=0.1)
        first = track.read(0, 0.5)
        for start in (0, 2, 0.125):
            expected = sweep(8000)[round(start * 8000) :][:4000]
            assert np.corrcoef(track.read(start + late, 0.5), expected)[0, 1] > 0.98
        assert np.corrcoef(track.read(0, 0.5), first)[0, 1] > 0.999


def test_channels_are_averaged_and_loudness_does_not_count(tmp_path):
    left, right = tone(300, 0.5, 8000), tone(500, 0.5, 8000)
    file = write_sound(tmp_path / "a.wav", [left, right], 8000, layout="stereo")
    assert_close(RAW(file), RAW((left + right) / 100), 1e-3)


def test_a_short_recording_is_padded_and_a_long_one_has_windows(tmp_path):
    short = Sound(seconds=1)(write_sound(tmp_path / "short.wav", tone(500, 0.3)))
    assert short.shape == (98, 40)
    assert np.isfinite(short[:28]).all() and np.isnan(short[28:]).all()
    assert np.isfinite(Sound()(tone(500, 0.001))[0]).all()
    assert np.isfinite(Sound()(np.zeros(16_000, np.float32))).all()
    views = Sound(mels=0, windows=3).every_view(write_sound(tmp_path / "long.wav", SCALE))
    assert [pitch_of(view, 16_000) for view in views] == [400, 1200, 2000]


def test_a_bad_recording_is_named(tmp_path):
    (tmp_path / "nothing.wav").touch()
    (tmp_path / "page.mp3").write_text("<html>Not found</html>")
    write_sound(tmp_path / "header.wav", [])
    write_sound(tmp_path / "nan.wav", np.full(800, np.nan), codec="pcm_f32le")
    write_video(tmp_path / "mute.mp4", numbered(3))
    causes = dict(
        nothing="empty", page="Cannot read", header="empty", nan="finite", mute="no sound"
    )
    for file in tmp_path.iterdir():
        with pytest.raises(UserError, match=causes[file.stem]) as error:
            RAW(file)
        assert str(file) in str(error.value)
    for array in (np.zeros(0), np.zeros((2, 80)), np.zeros(80, np.int16), np.full(80, np.inf)):
        with pytest.raises(UserError, match="finite floats"):
            RAW(array)
    with pytest.raises(UserError, match="too many"):
        Sound(8000, mels=200)


@given(st.integers(1, 9000), st.sampled_from([0, 20]), st.integers(0, 2**32))
def test_an_augmented_view_is_one_run_of_sound_between_padding(samples, mels, seed):
    rng, sound = np.random.default_rng(seed), Sound(8000, 0.5, mels)
    view = SoundAugmentation(speed=0.3, shift=0.2, time_mask=0.5, band_mask=0.5)(
        rng.normal(size=samples), sound, rng
    )
    real = np.isfinite(view).reshape(len(view), -1)
    assert view.shape == sound.shape and (real == real[:, :1]).all()
    assert set(np.diff(np.flatnonzero(real[:, 0]))) <= {1} and real.any()


def test_speed_moves_the_pitch_and_no_augmentation_changes_nothing():
    rng, long = np.random.default_rng(0), tone(1000, 2, 8000)
    pitches = [pitch_of(SoundAugmentation(speed=0.2)(long, RAW, rng), 8000) for _ in range(30)]
    assert 800 <= min(pitches) < 900 and 1100 < max(pitches) <= 1200
    assert_close(SoundAugmentation()(long[:4000], RAW, rng), RAW(long[:4000]))


def test_a_clip_comes_with_the_sound_of_its_own_moment(tmp_path):
    file = write_video(tmp_path / "a.mp4", numbered(125), sound=SCALE)
    both = Audiovisual((24, 40), frames=4, stride=2, views="3x1", sound=RAW)
    views = both.every_view(file)
    assert [frames[0] // 25 for frames in numbers(views["video"])] == [0, 2, 4]
    assert [pitch_of(each, 8000) for each in views["audio"]] == [400, 1200, 2000]


def test_a_silent_video_is_reported_once_and_its_sound_is_padding(tmp_path, caplog):
    file = write_video(tmp_path / "mute.mp4", numbered(10))
    with caplog.at_level(logging.WARNING, "vit_jax"):
        views = [Audiovisual((8, 8), frames=4)(file) for _ in range(2)]
    assert np.isnan(views[0]["spectrogram"]).all() and np.isfinite(views[0]["video"]).all()
    assert caplog.text.count(f"{file} has no sound") == 1
