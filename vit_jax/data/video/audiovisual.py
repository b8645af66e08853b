"""A clip of a video together with the sound around it."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from vit_jax.core.log import log
from vit_jax.data.audio.decoding import NoSound, open_track
from vit_jax.data.audio.preprocessing import Sound
from vit_jax.data.image.decoding import ImageLike
from vit_jax.data.input_format import spread
from vit_jax.data.video.decoding import VideoLike, open_video
from vit_jax.data.video.preprocessing import Clips
from vit_jax.io.files import any_path

_NAMED_SILENT = 10
_silent: set[str] = set()


@dataclasses.dataclass(frozen=True)
class Audiovisual(Clips):
    """A view is a dict. A video without sound has NaN for it, which a Perceiver masks."""

    kind: ClassVar[str] = "audio_video"
    free_axes = ""

    sound: Sound = dataclasses.field(default_factory=Sound)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.sound, Mapping):
            object.__setattr__(self, "sound", Sound(**self.sound))

    @property
    def modalities(self) -> tuple[str, ...]:
        return ("video", *self.sound.modalities)

    @property
    def shape(self) -> Any:
        return self._named(super().shape, self.sound.shape)

    def blank(self) -> Any:
        return self._named(np.zeros(super().shape, np.uint8), self.sound.blank())

    def view(self, video: Any) -> Any:
        return self._named(super().view(video), self._sounds(video, [0.5])[0])

    def every_view(self, video: Any) -> Any:
        clips, crops = self.view_counts
        pictures = super().every_view(video)
        return self._named(pictures, self._sounds(video, spread(clips)).repeat(crops, 0))

    def view_at(
        self, video: VideoLike, place: float, treat: Callable[[ImageLike], np.ndarray]
    ) -> Any:
        return self._named(super().view_at(video, place, treat), self._sounds(video, [place])[0])

    def normalize(self, views: Any) -> Any:
        return {**views, "video": super().normalize(views["video"])}

    def _named(self, *parts: Any) -> dict[str, Any]:
        return dict(zip(self.modalities, parts, strict=True))

    def _sounds(self, video: VideoLike, places: Iterable[float]) -> np.ndarray:
        with open_video(video, self.fps or 1) as opened:
            middles = [min(self.times(opened, at).mean(), opened.duration) for at in places]
        seconds = self.sound.seconds
        if isinstance(video, str | os.PathLike) and not any_path(video).is_dir():
            with contextlib.suppress(NoSound), open_track(video, self.sound.rate) as track:
                latest = max(track.duration - seconds, 0)
                starts = np.clip(np.subtract(middles, seconds / 2), 0, latest)
                return np.stack([self.sound.features(track.read(at, seconds)) for at in starts])
        _report_silent(os.fspath(video) if isinstance(video, str | os.PathLike) else "An array")
        return np.full((len(middles), *self.sound.shape), np.nan, np.float32)


def _report_silent(name: str) -> None:
    """Each of the first few, and then whenever their number has doubled."""
    if name not in _silent:
        _silent.add(name)
        if (count := len(_silent)) <= _NAMED_SILENT or count.bit_count() == 1:
            log.warning(f"{name} has no sound, so only its picture counts ({count} such so far).")
