"""Recordings of tones."""

import av
import numpy as np


def tone(pitch, seconds, rate=16_000):
    return np.float32(0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate))


def pitch_of(samples, rate):
    return np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)


def write_sound(path, samples, rate=16_000, codec="pcm_s16le", layout="mono"):
    """`samples` is [S], or [channels, S]."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate=rate, layout=layout, options={"strict": "-2"})
        file.start_encoding()
        if np.size(samples):
            frame = av.AudioFrame.from_ndarray(np.float32(np.atleast_2d(samples)), "fltp", layout)
            frame.sample_rate, frame.pts = rate, 0
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path
