"""Writes a video without loss, so that each pixel stays exactly as it is given."""

import contextlib
import os
import tempfile
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data.containers import open_container
from vit_jax.io import cloud
from vit_jax.io.files import PathLike, replace_bytes, writing_to

ENDING = ".mkv"


def write_video(
    frames: Iterable[np.ndarray], rate: float, path: Path, sound_of: PathLike | None
) -> None:
    """uint8 [H, W, 3] each, as FFV1, with that file's sound. It appears whole or not at all."""
    is_remote = cloud.is_remote(path)
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".video-", dir=None if is_remote else path.parent
        ) as scratch:
            _encode(frames, rate, draft := Path(scratch, path.name), sound_of)
            if is_remote:
                return replace_bytes(path, draft.read_bytes())
            os.replace(draft, path)


def _encode(
    frames: Iterable[np.ndarray], rate: float, path: Path, sound_of: PathLike | None
) -> None:
    import av

    with contextlib.ExitStack() as stack:
        source = sound_of and stack.enter_context(open_container(sound_of, "video"))
        out = stack.enter_context(av.open(stack.enter_context(path.open("wb")), "w", "matroska"))
        stream: Any = out.add_stream("ffv1", Fraction(rate).limit_denominator(1001))
        tracks = {
            x: out.add_stream_from_template(x) for x in (source.streams.audio if source else ())
        }
        sound = (
            x for x in (source.demux([*tracks]) if source and tracks else ()) if x.dts is not None
        )

        def copy_sound(until: float) -> None:
            for packet in sound:
                is_late, packet.stream = (
                    packet.dts * packet.time_base > until,
                    tracks[packet.stream],
                )
                out.mux(packet)
                if is_late:
                    return

        for number, frame in enumerate(frames):
            if not number:
                encoder = stream.codec_context
                encoder.height, encoder.width, encoder.pix_fmt = *frame.shape[:2], "bgr0"
            out.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            copy_sound(number / rate)
        out.mux(stream.encode())
        copy_sound(float("inf"))
