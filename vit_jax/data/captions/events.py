"""Videos whose events each have a time and a sentence, in ActivityNet Captions' JSON."""

import os
from typing import Any, NamedTuple

import numpy as np

from vit_jax.core.errors import UserError, a_few, settings_of
from vit_jax.data.boxes.layouts.files import left_out
from vit_jax.data.captions.texts import as_lines
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.media import VIDEOS, is_hidden
from vit_jax.data.names import split_within
from vit_jax.data.sources.places import locate
from vit_jax.data.sources.tables.finding import Finder
from vit_jax.data.strings import Strings
from vit_jax.data.targeted import TargetedExamples
from vit_jax.data.video.decoding import open_video
from vit_jax.io import limits
from vit_jax.io.files import files_in, parse_json

_LAYOUT = (
    'Events come from JSON files such as train.json, where each video\'s name has its "timestamps" '
    'in seconds and its "sentences", as in ActivityNet Captions.'
)
_LEEWAY = 0.05  # The share by which a stated duration may differ from the video's, beyond a second.


class Events(NamedTuple):
    """One person's account of a video: `spans` [n, 2] in seconds, and the `duration` if stated."""

    spans: np.ndarray
    sentences: list[str]
    duration: float | None = None


def open_events(name: Any, columns: Columns) -> Dataset:
    """An example is a video with a list of `Events`, one from each file of its split."""
    if not isinstance(name, str | os.PathLike):
        raise UserError(f"This data must be a folder or a file. {_LAYOUT}")
    columns.refuse_for(path := locate(name, _LAYOUT, labels=(".json",)))
    root = path if path.is_dir() else path.parent
    folders = [each for each in (root, root / "captions", root / "annotations") if each.is_dir()]
    listed = [x for each in folders for x in files_in(each)] if path.is_dir() else [path]
    root = root.parent if root.name in ("captions", "annotations") else root
    find, found, missing = Finder(root, VIDEOS), dict[str, dict[str, list[Events]]](), []
    for file in (x for x in listed if x.suffix.lower() == ".json" and not is_hidden(x.name)):
        content = parse_json(file, limits.LABEL_BYTES)
        if not (
            isinstance(content, dict)
            and any("sentences" in x for x in content.values() if isinstance(x, dict))
        ):
            continue
        own = found.setdefault(split := split_within(file.stem)[0] or "all", {})
        for key, entry in sorted(content.items()):
            names = key, key.removeprefix("v_"), f"v_{key}"
            if video := next(filter(None, (find(x, file, split) for x in names)), None):
                own.setdefault(video, []).append(_events(entry, f"{key!r} in {file}"))
            else:
                missing.append(key)
    if not found or ("all" in found and len(found) > 1):
        raise UserError(f"Found no events in {path}, or a file that names no split. {_LAYOUT}")
    if not all(found.values()):
        raise UserError(f"None of a split's videos is below {root}, such as {a_few(missing, 3)}.")
    # Every copy of ActivityNet lacks those that have left YouTube.
    notes = left_out(f"Videos that are not below {root}, and are left out", sorted({*missing}))
    splits = {
        split: TargetedExamples(
            Strings.of(own), np.zeros(len(own), np.int32), targets=[*own.values()]
        )
        for split, own in found.items()
    }
    return Dataset(str(path), splits, (), layout="timed captions", notes=notes)


def frames_of(
    video: Any, view: Preprocessing, count: int, events: Events | None = None, part: Any = (0, 1)
) -> tuple[np.ndarray, float]:
    """uint8 [count, H, W, C], spread over that `part` of the video; and its duration in seconds."""
    stated = events and events.duration
    with open_video(video) as opened:
        is_file = isinstance(video, str | os.PathLike) and VIDEOS.owns(str(video))
        duration = opened.duration if is_file or not stated else stated
        last = events.spans[:, 1].max(initial=0) if events else 0
        if max(abs((stated or duration) - duration), last - duration) > 1 + _LEEWAY * duration:
            raise UserError(
                f"{video} lasts {duration:.1f} s, but its events are of a video of "
                f"{max(stated or 0, last):.1f} s. Give their times in seconds of this video."
            )
        shares = part[0] + (np.arange(count) + 0.5) / count * (part[1] - part[0])
        return np.stack([*map(view.pixels, opened.frames(shares * opened.duration))]), duration


def _events(entry: Any, where: str) -> Events:
    with settings_of(where):
        spans = np.array(entry["timestamps"], np.float64).reshape(len(entry["timestamps"]), 2)
        sentences = [as_lines(each, where).replace("\n", " ") for each in entry["sentences"]]
        duration = float(entry.get("duration") or 0) or None
    if len(spans) != len(sentences) or not np.isfinite(spans).all() or not all(sentences):
        raise UserError(f"{where} needs a sentence and two numbers of seconds for each event.")
    return Events(np.sort(spans.clip(0), 1), sentences, duration)  # ActivityNet has some reversed.
