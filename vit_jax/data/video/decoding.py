"""The one video decoder. It gives the frames shown at given times, and holds two at once."""

import abc
import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.core.errors import UserError
from vit_jax.data.containers import open_container
from vit_jax.data.image.decoding import ImageLike
from vit_jax.data.media import IMAGES
from vit_jax.io.files import PathLike, any_path, files_in

VideoLike = PathLike | np.ndarray | Sequence[ImageLike]

_SEEK_BEYOND = 1.0  # Seconds. A shorter gap is decoded through.
_MOST_MISSING = 1.0  # Seconds that a file may lack of the length it declares.


class Video(abc.ABC):
    """
    Attributes:
      duration: in seconds.
      rate: the mean number of frames a second.
    """

    duration: float
    rate: float

    @abc.abstractmethod
    def frames(self, times: Iterable[float]) -> Iterator[ImageLike]:
        """Upright, for rising times. Past the end, the last frame."""


@contextlib.contextmanager
def open_video(video: VideoLike, listed_rate: float = 1.0) -> Iterator[Video]:
    """A file; or a folder, an array or a list of frames, which are played at `listed_rate`."""
    if not isinstance(video, str | os.PathLike):
        if isinstance(video, Image.Image) or getattr(video, "ndim", 4) != 4 or not len(video):
            raise UserError(
                "A video is a file, a folder of frames, a list of images or uint8 [T, H, W, C]."
            )
        yield _Listed(video, listed_rate)
    elif (path := any_path(video)).is_dir():
        files = sorted((f for f in files_in(path) if IMAGES.owns(f.name)), key=natural_order)
        if not files:
            raise UserError(f"The folder {path} holds no frames.")
        yield _Listed(files, listed_rate)
    else:
        with contextlib.ExitStack() as stack:
            yield _Encoded(str(path), stack)


def natural_order(file: Any) -> list[Any]:
    """frame_2 comes before frame_10."""
    parts = re.split(r"([0-9]+)", file.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


class _Listed(Video):
    def __init__(self, frames: Any, rate: float) -> None:
        self._frames, self.duration, self.rate = frames, len(frames) / rate, rate

    def frames(self, times: Iterable[float]) -> Iterator[ImageLike]:
        return (self._frames[min(int(time * self.rate), len(self._frames) - 1)] for time in times)


class _Encoded(Video):
    def __init__(self, path: str, stack: contextlib.ExitStack) -> None:
        self._path, self._stack = path, stack
        self._rewind()
        stream = self._stream
        self._start, self._tick = stream.start_time or 0, float(stream.time_base)
        self.rate = float(stream.average_rate or stream.guessed_rate or 25)
        # Without a count of frames, a declared duration is FFmpeg's guess.
        self.duration = ((stream.frames and stream.duration) or 0) * self._tick or self._measure()

    def frames(self, times: Iterable[float]) -> Iterator[ImageLike]:
        shown: Any = None
        worth_seeking = _SEEK_BEYOND
        for time in times:
            if shown is None or time - shown[0] > worth_seeking:
                before, (shown, decoded) = shown, self._decode_from(time)
                upcoming = next(decoded, None)
                if before and shown[0] <= before[0]:  # Key frames are rarer than that.
                    worth_seeking = 2 * (time - before[0])
            while upcoming and upcoming[0] <= time:
                shown, upcoming = upcoming, next(decoded, None)
            if not upcoming:
                self._check_whole(*shown)
            yield self._upright(shown[1])

    def _rewind(self) -> None:
        """By opening anew, since not every format can seek."""
        import av

        self._stack.close()
        self._container = self._stack.enter_context(open_container(self._path, "video"))
        cover_art = av.stream.Disposition.attached_pic
        streams = [s for s in self._container.streams.video if not s.disposition & cover_art]
        if not streams:
            holds = "sound but no picture" if self._container.streams.audio else "no picture"
            raise UserError(f"{self._path} is not a video: it holds {holds}.")
        self._stream, self._at_start = streams[0], True

    def _seek(self, time: float) -> bool:
        """To a key frame near `time`, mostly the one before."""
        import av

        self._at_start = False
        with contextlib.suppress(av.FFmpegError):
            self._container.seek(self._start + int(time / self._tick), stream=self._stream)
            return True
        return False

    def _measure(self) -> float:
        """The duration by the packets, of which only the last are read if the file has a length."""
        length = (self._container.duration or 0) / 1e6
        if length and self._seek(length) and (end := self._scan()[0]):
            return end
        self._rewind()
        end, count = self._scan()
        if not count:
            raise UserError(f"The video {self._path} has no frames.")
        self.rate = count / end if end else self.rate
        return count / self.rate

    def _scan(self) -> tuple[float, int]:
        """When the remaining packets end, or 0 if they have no times; and how many they are."""
        end, count, self._at_start = 0.0, 0, False
        for packet in self._container.demux(self._stream):
            count += bool(packet.size)
            if packet.pts is not None:
                lasts = (packet.duration or 0) * self._tick or 1 / self.rate
                end = max(end, (packet.pts - self._start) * self._tick + lasts)
        return end, count

    def _decode_from(self, time: float) -> tuple[tuple[float, Any], Iterator[tuple[float, Any]]]:
        """A frame that is not after `time`, and those that follow; each with its own time."""
        early = 0.0
        while time - early > _SEEK_BEYOND and self._seek(time - early):
            decoded = self._decode(sought=True)
            if (first := next(decoded, None)) and first[0] <= time:
                return first, decoded
            early = 4 * early or 1.0
        if not self._at_start:
            self._rewind()
        if not (first := next(decoded := self._decode(sought=False), None)):
            raise UserError(f"The video {self._path} has no frame that can be decoded.")
        return first, decoded

    def _decode(self, *, sought: bool) -> Iterator[tuple[float, Any]]:
        self._at_start = False
        by_count = self._container.format.name == "avi"  # It knows only the order of decoding.
        expected = None if sought else 0.0
        for packet in self._container.demux(self._stream):
            if by_count and expected is None and packet.dts is not None:
                expected = (packet.dts - self._start) * self._tick
            for frame in packet.decode():
                is_timed = frame.pts is not None and not by_count
                time = (frame.pts - self._start) * self._tick if is_timed else expected
                if time is None:
                    return
                yield time, frame
                expected = time + 1 / self.rate

    def _check_whole(self, time: float, last: Any) -> None:
        end = time + max((last.duration or 0) * self._tick, 1 / self.rate)
        if self._stream.frames and end < self.duration - _MOST_MISSING:
            raise UserError(
                f"The video {self._path} is cut short: it ends after {end:.1f} of "
                f"{self.duration:.1f} seconds."
            )

    def _upright(self, frame: Any) -> Image.Image:
        picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
        if (stretch := float(self._stream.sample_aspect_ratio or 1)) != 1:
            picture = picture.resize((max(round(picture.width * stretch), 1), picture.height))
        return picture.rotate(frame.rotation, expand=True) if frame.rotation else picture
