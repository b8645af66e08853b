"""A loaded STTN."""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from PIL import Image

from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset
from vit_jax.data.image.decoding import as_picture, decode
from vit_jax.data.restoration import holes as holing
from vit_jax.data.restoration.damage import as_bytes
from vit_jax.data.restoration.reading import open_videos
from vit_jax.data.video import writing
from vit_jax.data.video.decoding import open_video
from vit_jax.io.files import PathLike, any_path
from vit_jax.tasks.common import outputs
from vit_jax.tasks.common.likeness import compare, psnr
from vit_jax.tasks.common.predictor import Result
from vit_jax.tasks.restoration.base import Restorer, Run

_GROUP, _NEAR = 5, 11  # So many frames are filled at once, in the midst of so many neighbours.
_FAR, _EVERY = 6, 10  # And they see so many more, that far apart.
_MOST_SCORED = 100  # Frames of a video.
_FOLDER_RATE = 25.0


class SttnPredictor(Restorer):
    reads = ("filled videos",)
    metrics = ("hole_psnr", "psnr", "ssim")

    def fill(self, video: Any, masks: Any) -> Iterator[np.ndarray]:
        """Each frame as uint8 [H, W, 3], in its own size, with what `masks` marks filled in."""
        view = self.preprocess

        def small(frame: Image.Image, hole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if hole.shape != frame.size[::-1]:
                raise UserError(
                    "A mask is {1}x{0}, and its frame {3}x{2}.".format(
                        *hole.shape, *frame.size[::-1]
                    )
                )
            # Emptied first, and widened as far as the filter reads, so that nothing of it remains.
            emptied = Image.fromarray(
                np.where(hole[..., None], 0, np.asarray(frame)).astype(np.uint8)
            )
            touched = Image.fromarray(np.float32(hole)).resize(view.resolution[::-1], view.filter)
            return view.pixels(emptied), (np.asarray(touched) != 0)[..., None]

        with open_video(video) as opened:
            count = holing.frame_count(opened)
        filled = self._filled(
            self.run, (small(*x) for x in self._pairs(video, masks, count)), count
        )
        for (frame, hole), pixels in zip(self._pairs(video, masks, count), filled, strict=True):
            large = as_picture(pixels).convert("RGB").resize(frame.size, Image.Resampling.BICUBIC)
            yield np.where(hole[..., None], np.asarray(large), np.asarray(frame))

    def predictions(
        self, inputs: Any, *, out: PathLike | None = None, masks: Any = None
    ) -> Iterator[Result]:
        """For each: `file`, and the filled `frames`, or with `out` their file as `video`."""
        if masks is None:
            raise UserError(
                "Say what to fill with --masks: one image, or a folder with one for each frame."
            )
        names = outputs.names_of(items := self.items_of(inputs))
        targets = (
            None if out is None else outputs.targets_for(names, out, f"_filled{writing.ENDING}")
        )
        for name, item in zip(names, items, strict=True):
            result: Result = {"file": name if name is item else None}
            if not targets:
                yield result | {"frames": np.stack([*self.fill(item, masks)])}
                continue
            with open_video(item, _FOLDER_RATE) as video:
                rate, is_file = video.rate, name is item and any_path(item).is_file()
            writing.write_video(
                self.fill(item, masks), rate, targets[name][0], item if is_file else None
            )
            yield result | {"video": str(targets[name][0])}

    def lines(self, result: Result) -> Iterable[str]:
        return [self.title(result) + (f" -> {result['video']}" if "video" in result else "")]

    def picture(self, item: Any, result: Result) -> Any:
        return super().picture(result.get("video") or result["frames"], result)

    def read(self, dataset: Any, tfds_data_dir: Any, columns: Columns) -> Dataset:
        return open_videos(dataset, columns)

    def forward(self, variables: Variables, job: Any, *inputs: Any) -> Any:
        return self.model.apply(variables, self.preprocess.normalize(inputs[0]), inputs[1])

    def compare(self, run: Run, example: Any, job: str | None) -> Any:
        """At the model's own size, with a moving hole that depends on the video alone."""
        with open_video(example[0]) as video:
            numbers = range(min(holing.frame_count(video), _MOST_SCORED))
            good = np.stack([*map(self.preprocess.pixels, holing.frames_at(video, numbers))])
        rng = np.random.default_rng(zlib.crc32(good[0].tobytes()))
        holes = holing.random_holes(numbers, good.shape[1:3], rng, moving=True)
        filled = np.where(
            holes, [*self._filled(run, zip(good, holes, strict=True), len(good))], good
        )
        plain = np.stack([*map(from_border, good, holes)])
        each = [compare(*pair, luma=False) for pair in zip(good, filled, strict=True)]
        scores = {name: float(np.mean([x[name] for x in each])) for name in each[0]}
        for name, frames in dict(hole_psnr=filled, border_fill_psnr=plain).items():
            scores[name] = float(psnr(np.square(np.float64(frames) - good)[holes[..., 0]].mean()))
        return scores, [x[len(good) // 2] for x in (good * ~holes, filled, good)]

    def usual_batch(self, given: int | None) -> int:
        return 1

    def program(self) -> tuple[Any, ...]:
        function, (frames,) = super().program()
        return function, (frames, jax.ShapeDtypeStruct((*frames.shape[:-1], 1), bool))

    def _pairs(
        self, video: Any, masks: Any, count: int
    ) -> Iterator[tuple[Image.Image, np.ndarray]]:
        with open_video(video) as opened, holing.open_masks(masks, count) as holes:
            frames = (
                decode(x, 3, self.preprocess.value_range)
                for x in holing.frames_at(opened, range(count))
            )
            yield from zip(frames, holes, strict=True)

    def _filled(self, run: Run, pairs: Iterator[Any], count: int) -> Iterator[np.ndarray]:
        """For small frames and their holes. It holds only those that a later group may look at."""
        held, read = dict[int, Any](), 0
        for start in range(0, count, _GROUP):
            shown = seen_by(start, count)
            for number in range(read, read := max(read, max(shown) + 1)):
                held[number] = next(pairs)
            frames, holes = (np.stack(x)[None] for x in zip(*(held[n] for n in shown), strict=True))
            filled = as_bytes(run(None, frames, holes)[0])
            for number in range(start, min(start + _GROUP, count)):
                yield np.where(held[number][1], filled[shown.index(number)], held[number][0])
            held = {n: x for n, x in held.items() if n > start - (_FAR + 3) * _EVERY}


def seen_by(start: int, count: int) -> list[int]:
    """The frames that the group from `start` on looks at. Every group has as many."""
    first = max(min(start - (_NEAR - _GROUP) // 2, count - _NEAR), 0)
    near = range(first, min(first + _NEAR, count))
    far = sorted(
        (n for n in range(0, count, _EVERY) if n not in near), key=lambda n: abs(n - start)
    )
    return [*near, *far[: max(min(_FAR, -(-count // _EVERY) - 2), 0)]]


def from_border(frame: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """The smoothest filling, in which each pixel of the hole is the mean of its neighbours."""
    from scipy.sparse import csgraph, eye_array, kron
    from scipy.sparse.linalg import splu

    rows, columns = (eye_array(side, k=1) + eye_array(side, k=-1) for side in frame.shape[:2])
    neighbours = kron(rows, eye_array(frame.shape[1])) + kron(eye_array(frame.shape[0]), columns)
    laplacian, inside = csgraph.laplacian(neighbours.tocsr()).tocsr(), hole.ravel()
    values = np.float64(frame.reshape(len(inside), -1))
    if inside.any():
        values[inside] = splu(laplacian[inside][:, inside].tocsc()).solve(
            -laplacian[inside][:, ~inside] @ values[~inside]
        )
    return as_bytes(values.reshape(frame.shape))
