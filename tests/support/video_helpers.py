"""Videos whose frames tell their own number."""

from fractions import Fraction

import av
import numpy as np

BITS = 10


def numbered(count, size=(40, 24)):
    """uint8 [count, H, W, 3]. Each frame spells its number in vertical stripes."""
    bits = np.arange(count)[:, None] >> (np.arange(size[0]) * BITS // size[0]) & 1
    return np.broadcast_to(np.uint8(bits * 255)[:, None, :, None], (count, *size[::-1], 3))


def numbers(clip):
    """Of uint8 frames [..., H, W, C] that show the whole of a numbered one."""
    middles = ((np.arange(BITS) + 0.5) * clip.shape[-2] / BITS).astype(int)
    return ((clip.mean((-3, -1))[..., middles] > 127) @ 2 ** np.arange(BITS)).tolist()


def write_video(
    path, frames, codec="libx264", *, rate=25, times=None, sound=None, prepare=None, **container
):
    """`times` are in seconds; `sound` is float32 at 16 kHz; `prepare` may change the stream."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", **container) as file:
        streams = [] if sound is None else [file.add_stream("aac", rate=16_000, layout="mono")]
        if len(frames):
            stream = file.add_stream(codec, rate=rate)
            coder = stream.codec_context
            coder.height, coder.width = frames.shape[1:3]
            is_odd = coder.height % 2 or coder.width % 2
            coder.pix_fmt = "rgb8" if codec == "gif" else "yuv444p" if is_odd else "yuv420p"
            coder.gop_size = 12
            if times is not None:
                coder.time_base = Fraction(1, 1000)
            if prepare:
                prepare(stream)
            streams.append(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            if times is not None:
                frame.pts, frame.time_base = round(1000 * times[index]), Fraction(1, 1000)
            file.mux(stream.encode(frame))
        if sound is not None:
            frame = av.AudioFrame.from_ndarray(np.float32(sound)[None], "fltp", "mono")
            frame.sample_rate, frame.pts = 16_000, 0
            file.mux(streams[0].encode(frame))
        for each in streams:
            file.mux(each.encode())
    return path


def fading(kind, seed, count=8, size=(16, 12)):
    """Noise that gets "brighter" or "darker", so that no single frame tells which."""
    noise = np.random.default_rng(seed).integers(0, 40, (count, *size[::-1], 3))
    levels = np.linspace(20, 200, count)[:: 1 if kind == "brighter" else -1]
    return np.uint8(noise + levels[:, None, None, None])
