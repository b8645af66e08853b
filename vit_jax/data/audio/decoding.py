"""The one sound decoder, for recordings and for videos. It reads only the stretch asked for."""

import abc
import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.data.containers import open_container
from vit_jax.io.files import PathLike

_RUN_UP = 0.25  # Seconds to decode before a stretch, since most codecs need what came before.


class NoSound(UserError):
    """The file can be read, but has no audio."""


class Track(abc.ABC):
    """
    Attributes:
      duration: in seconds.
      own_rate: the samples a second that it is stored with.
    """

    duration: float
    own_rate: int

    @abc.abstractmethod
    def read(self, start: float, seconds: float) -> np.ndarray:
        """float32 [samples], the mean of all channels. It is shorter where the track ends."""


@contextlib.contextmanager
def open_track(sound: PathLike | np.ndarray, rate: int) -> Iterator[Track]:
    """To be read at `rate`. An array is floats [samples], at that rate already."""
    if isinstance(sound, str | os.PathLike):
        with contextlib.ExitStack() as opened:
            yield _Encoded(os.fspath(sound), opened, rate)
        return
    samples = np.asarray(sound)
    is_mono = samples.ndim == 1 and samples.size > 0
    if not (is_mono and samples.dtype.kind == "f" and np.isfinite(samples).all()):
        raise UserError(
            f"Sound is a file, or finite floats [samples] at {rate} Hz, not {samples.dtype} "
            f"{samples.shape}."
        )
    yield _Samples(samples, rate)


class _Samples(Track):
    def __init__(self, samples: np.ndarray, rate: int) -> None:
        self._samples, self.own_rate, self.duration = samples, rate, len(samples) / rate

    def read(self, start: float, seconds: float) -> np.ndarray:
        first, count = round(start * self.own_rate), round(seconds * self.own_rate)
        return self._samples[first : first + count].astype(np.float32)


class _Encoded(Track):
    def __init__(self, path: str, opened: contextlib.ExitStack, rate: int) -> None:
        self._path, self._opened, self._rate = path, opened, rate
        self._open()
        self._start, self._tick = self._stream.start_time or 0, float(self._stream.time_base)
        if self._stream.codec_context is None:
            raise UserError(f"The sound of {path} is in a format that cannot be decoded.")
        self.own_rate = self._stream.codec_context.sample_rate
        of_container = (self._container.duration or 0) / 1e6
        declared = (self._stream.duration or 0) * self._tick or of_container
        self.duration = declared if declared > 0 else self._count()

    def read(self, start: float, seconds: float) -> np.ndarray:
        samples = self._read(start, seconds)
        if start and not len(samples):  # It is shorter than it says.
            self.duration = self._count()
            samples = self._read(max(self.duration - seconds, 0), seconds)
        if not len(samples):
            raise UserError(f"The recording {self._path} is empty.")
        if not np.isfinite(samples).all():
            raise UserError(f"The recording {self._path} has samples that are not finite.")
        return samples

    def _open(self) -> None:
        self._opened.close()
        self._container = self._opened.enter_context(open_container(self._path, "recording"))
        if not self._container.streams.audio:
            raise NoSound(f"{self._path} has no sound.")
        self._stream, self._at_start = self._container.streams.audio[0], True

    def _count(self) -> float:
        return sum(frame.samples / frame.sample_rate for frame in self._decode(0))

    def _decode(self, time: float) -> Iterator[Any]:
        if time > 0:
            self._container.seek(self._start + int(time / self._tick), stream=self._stream)
        elif not self._at_start:
            self._open()  # A seek would miss the frames that MP3 and AAC put before the start.
        self._at_start = False
        return self._container.decode(self._stream)

    def _read(self, start: float, seconds: float) -> np.ndarray:
        import av

        frames = self._decode(start - _RUN_UP)
        if (first := next(frames, None)) is None:
            return np.zeros(0, np.float32)
        began = 0 if first.pts is None else (first.pts - self._start) * self._tick
        skip, wanted = max(round((start - began) * self._rate), 0), round(seconds * self._rate)
        resampler, parts, count = av.AudioResampler("flt", rate=self._rate), [], 0
        for frame in itertools.chain([first], frames, [None]):
            for part in resampler.resample(frame):
                parts.append(part.to_ndarray().reshape(part.samples, -1).mean(1))
                count += part.samples
            if count >= skip + wanted:
                break
        return np.concatenate([np.zeros(0, np.float32), *parts])[skip : skip + wanted]
