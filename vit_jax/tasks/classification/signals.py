"""Classification of recordings, of point clouds, and of videos with their sound."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from vit_jax.core.fields import Amount, Count, Fields, Whole
from vit_jax.data.audio.decoding import open_track
from vit_jax.data.audio.preprocessing import Sound, SoundAugmentation
from vit_jax.data.dataset import Examples
from vit_jax.data.points.decoding import has_points
from vit_jax.data.points.preprocessing import Cloud, CloudAugmentation
from vit_jax.data.sources.places import locate
from vit_jax.data.sources.tfds import is_tfds
from vit_jax.data.video.audiovisual import Audiovisual
from vit_jax.tasks.classification.task import Classification
from vit_jax.tasks.classification.video import VideoClassification
from vit_jax.training.config import set_unset
from vit_jax.training.task import register_task

_KEPT_BYTES = 2**29
_MEASURED_RECORDINGS, _LONGEST_WINDOW = 200, 10.0


class SoundFields(Fields):
    rate: Count | None = None  # Samples a second. None: from `init` or the recordings.
    seconds: Amount | None = None  # The length of the window that the model hears.
    mels: Whole | None = None  # The bands of the spectrogram. 0: the model hears raw samples.
    windows: Count = 1  # Evaluation averages this many windows, spread over the recording.


class _Kept(Classification):
    """Keeps what it has read in memory, up to a limit, since reading costs more than a step."""

    class Config(Classification.Config, without=("resolution", "preprocess", "teacher")):
        pass

    def check_given(self) -> None:
        super().check_given()
        self._kept: dict[str, Any] = {}
        self._kept_bytes = 0

    @abc.abstractmethod
    def read(self, file: str) -> Any:
        """An array to stand for the file, or else the file."""

    def random_view(self, item: Any, rng: np.random.Generator) -> Any:
        if isinstance(file := item, str) and (item := self._kept.get(file)) is None:
            item = self.read(file)
            if self._kept_bytes < _KEPT_BYTES:
                self._kept[file] = item
                self._kept_bytes += getattr(item, "nbytes", 0)
        return super().random_view(item, rng)


@register_task("audio")
class AudioClassification(_Kept):
    class Config(_Kept.Config):
        augment: Fields = SoundAugmentation()
        audio: SoundFields = SoundFields()

    unit = "recordings"
    input_format = Sound
    recipe = "perceiver:audio"

    def is_sized(self) -> bool:
        return None not in (self.config.audio.rate, self.config.audio.seconds)

    def resolve_input(self, train: Examples | None) -> None:
        usual = self.earlier and self.earlier.preprocessing
        set_unset(self.config.audio, mels=usual.mels if usual else Sound.mels)
        if not self.is_sized():
            usual = usual or (_suited(train) if train else Sound())
            set_unset(self.config.audio, rate=usual.rate, seconds=usual.seconds)

    def make_preprocessing(self) -> Sound:
        return Sound(**self.config.audio)

    def read(self, file: str) -> Any:
        most = 4 * self.preprocessing.seconds
        with open_track(file, self.preprocessing.rate) as track:
            return track.read(0, most) if track.duration <= most else file


def _suited(train: Examples) -> Sound:
    """The recordings' usual rate, up to 16 kHz, and a window that holds 19 of 20 of them."""
    sample, found = train.sample(min(len(train), _MEASURED_RECORDINGS)), []
    for index in range(len(sample)):
        with open_track(sample[index][0], Sound.rate) as track:
            found.append((track.own_rate, track.duration))
    rates, durations = zip(*found, strict=True)
    seconds = min(max(math.ceil(10 * np.quantile(durations, 0.95)) / 10, 0.1), _LONGEST_WINDOW)
    return Sound(min(int(np.median(rates)), Sound.rate), seconds, mels=0)


@register_task("points")
class PointClassification(_Kept):
    class Config(_Kept.Config):
        augment: Fields = CloudAugmentation()
        points: Count | None = None  # The points of a cloud that the model sees. None: 512.

    unit = "clouds"
    input_format = Cloud
    recipe = "perceiver:points"

    @classmethod
    def suits(cls, dataset: str, fields: Mapping[str, Any]) -> float:
        if dataset == "digits" or is_tfds(dataset):
            return 0
        files = path.iterdir() if (path := locate(dataset, "")).is_dir() else [path]
        return 1e9 if any(map(has_points, files)) else super().suits(dataset, fields)

    def is_sized(self) -> bool:
        return True

    def resolve_input(self, train: Examples | None) -> None:
        usual = self.earlier.preprocessing if self.earlier else Cloud()
        set_unset(self.config, points=usual.count)

    def make_preprocessing(self) -> Cloud:
        return Cloud(self.config.points)

    def read(self, file: str) -> Any:
        return self.preprocessing.read(file)


@register_task("audio_video")
class AudioVideoClassification(VideoClassification):
    class Config(
        VideoClassification.Config,
        without=("audio.windows", "teacher", "augment.mixup", "augment.cutmix"),
    ):
        audio: SoundFields = SoundFields(rate=Sound.rate, seconds=Sound.seconds, mels=Sound.mels)

    input_format = Audiovisual

    def make_preprocessing(self) -> Audiovisual:
        clips = dataclasses.asdict(super().make_preprocessing())
        return Audiovisual(**clips, sound=Sound(**self.config.audio))
