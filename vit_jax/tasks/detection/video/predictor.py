"""A loaded model that follows the objects of a video."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from PIL import Image

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Share, checked
from vit_jax.core.trees import Variables
from vit_jax.data.boxes import canvas as canvases
from vit_jax.data.boxes import outlines
from vit_jax.data.boxes.augment import checked_picture
from vit_jax.data.boxes.dataset import open_tracks
from vit_jax.data.loader import Batch
from vit_jax.data.media import VIDEOS
from vit_jax.data.video.decoding import open_video
from vit_jax.io.files import PathLike
from vit_jax.tasks.common.pictures import distinct_colours, in_a_grid
from vit_jax.tasks.common.predictor import Program, Result
from vit_jax.tasks.common.pretrained import Pretrained
from vit_jax.tasks.detection.drawing import Mark, marked, short
from vit_jax.tasks.detection.predictor import BoxPredictor
from vit_jax.tasks.detection.video import scoring
from vit_jax.tasks.detection.video.linking import Linker, clip_at, clip_starts
from vit_jax.training.evaluation import Collector, counts

_MOST_SHOWN = 12


class TrackPredictor(BoxPredictor):
    """It takes video files, folders of frames, or uint8 [T, H, W, C], of any length."""

    reads = ("tracks",)
    metrics = ("ap", "mean_iou")
    reader = staticmethod(open_tracks)
    media = VIDEOS

    def predictions(  # type: ignore[override]
        self, inputs: Any, *, out: PathLike | None = None, threshold: float = 0.5
    ) -> Iterator[Result]:
        """For each: `file`, and its `tracks` from a score of `threshold`, the best first.

        Each has an `index`, a `label`, a `score`, and `boxes` and `masks` with an entry for each
        frame, which is None where it is not seen. With `out`, that folder gets a `picture` of each.
        """
        checked("threshold", threshold, Share)
        return self.one_by_one(
            inputs, out, "_tracks.jpg", lambda x: {"tracks": self._follow(x, threshold)}
        )

    def lines(self, result: Result) -> Iterable[str]:
        yield self.title(result)
        for number, each in enumerate(result["tracks"], 1):
            seen = f"{sum(map(bool, each['masks']))} of {len(each['masks'])} frames"
            yield f"  {each['score']:6.1%}  {each['label']} {number}, in {seen}"
        if not result["tracks"]:
            yield "  Nothing reaches the threshold."

    def picture(self, item: Any, result: Result) -> Any:
        colours, shown = distinct_colours(len(result["tracks"]) + 1).tolist(), []
        with open_video(item) as video:
            last = max(round(video.duration * video.rate), 1) - 1
            moments = np.unique(np.linspace(0, last, _MOST_SHOWN).round().astype(int))
            for moment, frame in zip(
                moments, video.frames((moments + 0.5) / video.rate), strict=True
            ):
                marks = [
                    Mark(
                        x["boxes"][moment],
                        f"{short(x['label'])} {n + 1}",
                        tuple(colours[n]),
                        outlines.from_run_lengths(x["masks"][moment]),
                    )
                    for n, x in enumerate(result["tracks"])
                    if x["masks"][moment]
                ]
                shown.append(marked(self.preprocess.decode(frame), marks))
        return in_a_grid(shown)

    evaluate = Pretrained.evaluate  # type: ignore[assignment]

    def evaluator(self, examples: Any, batch: int | None) -> Any:
        videos, view, frames = examples.objects, self.preprocess, self.model.clip_frames
        groups = dict[Any, list[tuple[int, int]]]()
        for place, video in enumerate(videos):
            clips = [(place, start) for start in clip_starts(len(video.frames), frames)]
            groups.setdefault(canvases.canvas_for(video.size, view.resolution), []).extend(clips)

        def row(clip: tuple[int, int]) -> Batch:
            video = videos[clip[0]]
            moments = clip_at(clip[1], len(video.frames), frames)
            return self._on_canvas([checked_picture(video.frames[n], video, view) for n in moments])

        def measure(variables: Variables, batch: Batch) -> Any:
            return self.detect(variables, batch) | {"seen": batch["size"]}

        size = batch or jax.device_count()
        collectors = [(x, Collector(x, row, measure, batch=size)) for x in groups.values()]

        def evaluate(variables: Variables, mesh: Mesh) -> Result:
            linkers = [Linker(len(video.frames), video.size) for video in videos]
            unread = {clip for clips in groups.values() for clip in clips}
            for clips, collector in collectors:
                for index, found in collector.each(variables, mesh):
                    linkers[clips[index][0]].add(clips[index][1], found, found["seen"])
                    unread.remove(clips[index])
            whole = sorted({*range(len(videos))} - {place for place, _ in unread})
            tracks = {place: linkers[place].tracks(self.labels) for place in whole}
            scores = scoring.score({place: videos[place] for place in whole}, tracks, self.labels)
            return scores | counts(len(whole), len(videos))

        return evaluate

    def summary(self, result: Result) -> Iterable[str]:
        names = {"ap": "AP", "ap50": "AP50", "mean_iou": "mean IoU"}
        first = ", ".join(f"{names[x]} {result[x]:.2%}" for x in names)
        return [f"{first} ({result['count']} videos)", *[*super().summary(result)][1:]]

    def program(self) -> Program:
        """It takes one clip of frames."""
        function, (images, sizes), *more = super().program()
        shape = images.shape[0], self.model.clip_frames, *images.shape[1:]
        return Program(function, (jax.ShapeDtypeStruct(shape, np.float32), sizes), *more)

    def _on_canvas(self, pictures: Sequence[Image.Image]) -> Batch:
        rows = [canvases.on_canvas(each, self.preprocess) for each in pictures]
        return dict(input=np.stack([row["input"] for row in rows]), size=rows[0]["size"])

    def _follow(self, item: Any, threshold: float) -> list[Result]:
        frames, held = self.model.clip_frames, dict[int, Image.Image]()
        with open_video(item) as video:
            length = max(round(video.duration * video.rate), 1)
            every = enumerate(
                map(self.preprocess.decode, video.frames((np.arange(length) + 0.5) / video.rate))
            )
            held |= itertools.islice(every, 1)
            linker = Linker(length, (size := held[0].size)[::-1])
            for start in clip_starts(length, frames):
                moments = clip_at(start, length, frames)
                held |= itertools.islice(every, moments[-1] - max(held))
                held = {moment: held[moment] for moment in moments}
                if any(each.size != size for each in held.values()):
                    name = item if isinstance(item, str | os.PathLike) else "The video"
                    raise UserError(f"{name} has frames of several sizes.")
                row = self._on_canvas([held[moment] for moment in moments])
                linker.add(start, self.detect_one(row), row["size"])
        return linker.tracks(self.labels, threshold)
