"""How a recording becomes a model's input: a window of samples, or its log-mel spectrogram."""

import dataclasses
import functools
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Amount, Count, Fields, Number, Rate, Share, Whole
from vit_jax.data.audio.decoding import Track, open_track
from vit_jax.data.input_format import InputFormat, pad_with_nan, spread
from vit_jax.data.media import RECORDINGS, Media

_WINDOW, _HOP = 0.025, 0.010  # Seconds.


@dataclasses.dataclass(frozen=True)
class Sound(InputFormat):
    """Call it on a file, or on floats at `rate`, for float32 [samples] or [frames, mels].

    A view has a deviation of 1 however loud it was. A short one is filled up with NaN.

    Attributes:
      mels: the bands of a spectrogram with a frame every 10 ms; 0 for the samples themselves.
      windows: evenly spaced along the recording, for evaluation.
    """

    kind: ClassVar[str] = "audio"
    media: ClassVar[Media] = RECORDINGS

    rate: Annotated[Count, Field(ge=1000)] = 16_000
    seconds: Annotated[Number, Field(ge=_WINDOW)] = 1.0
    mels: Whole = 40
    windows: Count = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mels and not mel_filters(self.rate, self.mels).any(0).all():
            raise UserError(
                f"{self.mels} mel bands are too many for {self.rate} Hz: some are empty."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        samples = round(self.seconds * self.rate)
        window, hop, _ = _sizes(self.rate)
        return (1 + (samples - window) // hop, self.mels) if self.mels else (samples,)

    @property
    def modalities(self) -> tuple[str, ...]:
        return ("spectrogram" if self.mels else "audio",)

    def view(self, item: Any) -> np.ndarray:
        with open_track(item, self.rate) as track:
            return self.features(stretch(track, 0.5, self.seconds))

    def every_view(self, item: Any) -> np.ndarray:
        with open_track(item, self.rate) as track:
            places = spread(self.windows)
            return np.stack([self.features(stretch(track, at, self.seconds)) for at in places])

    def features(self, samples: np.ndarray) -> np.ndarray:
        samples = (samples - samples.mean()) / max(samples.std(), 1e-6)
        if not self.mels:
            return pad_with_nan(samples, self.shape[0])
        logs = log_mel(samples, self.rate, self.mels)
        return pad_with_nan((logs - logs.mean()) / max(logs.std(), 1e-3), self.shape[0])


class SoundAugmentation(Fields):
    speed: Rate = 0.0  # Play faster or slower by up to this share, which moves the pitch too.
    shift: Amount = 0.0  # Start up to this many seconds earlier or later.
    time_mask: Share = 0.0  # Blank a run of up to this share of the spectrogram's frames.
    band_mask: Share = 0.0  # The same for its bands.

    def __call__(self, item: Any, sound: Sound, rng: np.random.Generator) -> np.ndarray:
        speed, shift = 1 + self.speed * rng.uniform(-1, 1), self.shift * rng.uniform(-1, 1)
        with open_track(item, sound.rate) as track:
            samples = stretch(track, rng.random(), sound.seconds * speed)
        cut = min(max(-shift * sound.rate, 0), len(samples) / 4)
        steps = np.arange(len(samples))
        view = sound.features(np.interp(np.arange(cut, len(samples), speed), steps, samples))
        length = int(np.sum(~np.isnan(view.reshape(len(view), -1)[:, 0])))
        view[_run(length, self.time_mask, rng)] = 0
        if sound.mels:
            view[:length, _run(sound.mels, self.band_mask, rng)] = 0
        later = min(round(max(shift, 0) / sound.seconds * len(view)), len(view) - length)
        return np.roll(view, later, 0)


def stretch(track: Track, place: float, seconds: float) -> np.ndarray:
    """`place` runs from 0 for the first such stretch to 1 for the last."""
    return track.read(place * max(track.duration - seconds, 0), seconds)


def log_mel(samples: np.ndarray, rate: int, mels: int) -> np.ndarray:
    """[frames, mels], of the power under Hann windows of 25 ms."""
    window, hop, size = _sizes(rate)
    samples = np.pad(samples.astype(np.float32), (0, max(window - len(samples), 0)))
    frames = np.lib.stride_tricks.sliding_window_view(samples, window)[::hop]
    spectra = np.fft.rfft(frames * np.hanning(window + 1)[:-1].astype(np.float32), size)
    # Not `@`, since a BLAS library's threads would spin beside the loader's.
    power = np.einsum("tf,fm->tm", spectra.real**2 + spectra.imag**2, mel_filters(rate, mels))
    return np.log(power + 1e-3)


@functools.cache
def mel_filters(rate: int, mels: int) -> np.ndarray:
    """[frequencies, mels]: triangles that are evenly spaced on HTK's scale, up to half the rate."""
    edges = 700 * (np.geomspace(1, 1 + rate / 2 / 700, mels + 2) - 1)
    frequencies = np.fft.rfftfreq(_sizes(rate)[2], 1 / rate)
    triangles = [np.interp(frequencies, edges[n : n + 3], [0, 1, 0]) for n in range(mels)]
    return np.array(triangles, np.float32).T


def _sizes(rate: int) -> tuple[int, int, int]:
    """In samples: the window, the hop and the transform."""
    window = round(_WINDOW * rate)
    return window, round(_HOP * rate), 1 << (window - 1).bit_length()


def _run(length: int, most: float, rng: np.random.Generator) -> slice:
    size = round(rng.uniform(0, most) * length)
    return slice(start := rng.integers(length - size + 1), start + size)
