"""Classification of recordings, of point clouds, and of videos with their sound."""

import abc
import dataclasses
import math
from typing import Any

import numpy as np
from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from vit_jax.data.audio.decoding import open_track
from vit_jax.data.audio.preprocessing import Sound, SoundAugmentation
from vit_jax.data.dataset import Examples
from vit_jax.data.points.preprocessing import Cloud, CloudAugmentation
from vit_jax.data.video.audiovisual import Audiovisual
from vit_jax.tasks.classification import Classification, classification_config
from vit_jax.tasks.video import VideoClassification, video_config
from vit_jax.training.config import set_unset
from vit_jax.training.task import register_task
from vit_jax.weights.stored import Description

_KEPT_BYTES = 2**29
_MEASURED_RECORDINGS, _LONGEST_WINDOW = 200, 10.0


def audio_config() -> ConfigDict:
    config = _without_images("audio", SoundAugmentation())
    config.audio = ConfigDict(dataclasses.asdict(Sound()))
    config.audio.update(rate=None, seconds=None, mels=None)
    return config


def points_config() -> ConfigDict:
    config = _without_images("points", CloudAugmentation())
    config.points = placeholder(int)
    return config


def audio_video_config() -> ConfigDict:
    config = video_config()
    config.task = "audio_video"
    config.audio = ConfigDict(dataclasses.asdict(Sound()))
    del (
        config.audio["windows"],
        config["teacher"],
        config.augment["mixup"],
        config.augment["cutmix"],
    )
    return config


def _without_images(task: str, augmentation: Any) -> ConfigDict:
    config = classification_config()
    for field in ("resolution", "preprocess", "augment", "teacher"):
        del config[field]
    config.task = task
    config.augment = ConfigDict(dataclasses.asdict(augmentation))
    return config


class _Kept(Classification):
    """Keeps what it has read in memory, up to a limit, since reading costs more than a step."""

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
    unit = "recordings"
    input_format = Sound
    augmentation = SoundAugmentation
    preprocessing: Sound

    @classmethod
    def default_config(cls) -> ConfigDict:
        return audio_config()

    def is_sized(self) -> bool:
        return None not in (self.config.audio.rate, self.config.audio.seconds)

    def resolve_input(self, init: Description | None, train: Examples | None) -> None:
        usual = init.preprocessing if init and isinstance(init.preprocessing, Sound) else None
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
    unit = "clouds"
    input_format = Cloud
    augmentation = CloudAugmentation
    preprocessing: Cloud

    @classmethod
    def default_config(cls) -> ConfigDict:
        return points_config()

    def is_sized(self) -> bool:
        return True

    def resolve_input(self, init: Description | None, train: Examples | None) -> None:
        usual = init.preprocessing if init and isinstance(init.preprocessing, Cloud) else Cloud()
        set_unset(self.config, points=usual.count)

    def make_preprocessing(self) -> Cloud:
        return Cloud(self.config.points)

    def read(self, file: str) -> Any:
        return self.preprocessing.read(file)


@register_task("audio_video")
class AudioVideoClassification(VideoClassification):
    input_format = Audiovisual

    @classmethod
    def default_config(cls) -> ConfigDict:
        return audio_video_config()

    def make_preprocessing(self) -> Audiovisual:
        clips = dataclasses.asdict(super().make_preprocessing())
        return Audiovisual(**clips, sound=Sound(**self.config.audio))
