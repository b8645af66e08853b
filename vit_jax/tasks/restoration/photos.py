"""The loaded models that restore photos: IPT, and TTSR with its reference."""

import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from PIL import Image

from vit_jax.core.errors import UserError, check_choice
from vit_jax.core.trees import Variables
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset, Examples
from vit_jax.data.image.decoding import as_picture, decode_layers
from vit_jax.data.restoration import reading, tiles
from vit_jax.data.restoration.damage import Job, bicubic
from vit_jax.data.restoration.references import Reference
from vit_jax.io import limits
from vit_jax.io.files import PathLike
from vit_jax.tasks.common.likeness import compare
from vit_jax.tasks.common.predictor import Result
from vit_jax.tasks.restoration.base import Restorer, Run
from vit_jax.tasks.restoration.tiling import in_tiles

Mend = Callable[[np.ndarray], np.ndarray]  # uint8 [h, w, C] -> [scale * h, scale * w, C].

_ENDING = "_restored.png"


class _PhotoRestorer(Restorer):
    def written(
        self, inputs: Any, out: PathLike | None, restore: Callable[[Any], Image.Image]
    ) -> Iterator[Result]:
        for result in self.one_by_one(inputs, out, _ENDING, lambda item: {"image": restore(item)}):
            result["width"], result["height"] = result["image"].size
            yield result if out is None else {k: x for k, x in result.items() if k != "image"}

    def picture(self, item: Any, result: Result) -> Any:
        return result["image"] if "image" in result else self.preprocess.decode(result["picture"])

    def usual_batch(self, given: int | None) -> int:
        return given or jax.device_count() * (8 if jax.default_backend() == "cpu" else 32)

    def in_layers(self, item: Any, scale: int, mend: Mend) -> Image.Image:
        """Upright, with its opacity and its colour profile. A grey photo stays grey."""
        colour, opacity, profile = decode_layers(item, self.preprocess.value_range)
        size = scale * colour.width, scale * colour.height
        if size[0] * size[1] > limits.IMAGE_PIXELS:
            name = item if isinstance(item, str) else "the image"
            raise UserError(
                f"Enlarged {scale} times, {name} would have over {limits.IMAGE_PIXELS:,} pixels."
            )
        pixels = np.atleast_3d(np.asarray(colour))
        if opacity:
            pixels = _without_hidden_colours(pixels, np.asarray(opacity))
        if pixels.shape[2] < self.preprocess.channels:
            restored = as_picture(mend(pixels.repeat(3, 2))).convert("L")
        else:  # A model of grey images mends each channel by itself.
            parts = np.split(pixels, pixels.shape[2] // self.preprocess.channels, 2)
            restored = as_picture(np.concatenate([*map(mend, parts)], 2))
        if opacity:
            restored.putalpha(opacity.resize(size, Image.Resampling.BICUBIC))
        restored.info = {"icc_profile": profile} if profile else {}
        return restored

    def scored(
        self, good: np.ndarray, damaged: np.ndarray, job: Job, mend: Mend, border: int
    ) -> Any:
        """Noise is measured on all channels, and other damage on the luma."""
        plain, restored = bicubic(damaged, good.shape[:2]), mend(damaged)
        measure = functools.partial(compare, good, luma=not job.noise, border=border)
        before = {
            f"{'bicubic' if job.scale > 1 else 'input'}_{k}": x for k, x in measure(plain).items()
        }
        return measure(restored) | before, [plain, restored, good]

    def damaged(self, item: Any, job: Job) -> tuple[np.ndarray, np.ndarray]:
        """The good pixels and the damaged. The chance in the damage depends on the photo alone."""
        good = tiles.at_least(tiles.pixels_of(item, self.preprocess), [job.scale] * 2)
        good = tiles.cut(good, (0, 0), [side - side % job.scale for side in good.shape[:2]])
        return good, job.damage(good, np.random.default_rng(zlib.crc32(good.tobytes())))


class IptPredictor(_PhotoRestorer):
    reads = ("restored images",)

    def restore(self, photo: Any, job: str | None = None) -> Image.Image:
        """A file, a Pillow image or an array of any size -> the restored Pillow image."""
        chosen = self._job(job)
        return self.in_layers(photo, chosen.scale, self._mender(self.run, chosen))

    def predictions(
        self, inputs: Any, *, out: PathLike | None = None, job: str | None = None
    ) -> Iterator[Result]:
        """For each: `file`, `width`, `height`, and `image`, or with `out` its `picture` file."""
        return self.written(inputs, out, functools.partial(self.restore, job=self._job(job).name))

    def read(self, dataset: Any, tfds_data_dir: Any, columns: Columns) -> Dataset:
        scales = {Job.named(name).scale for name in self.model.jobs}
        return reading.open_photos(dataset, tfds_data_dir, columns, reading.DAMAGED, scales)

    def check_examples(self, examples: Examples, job: str | None) -> None:
        jobs = [self._job(job)] if job else [*map(Job.named, self.model.jobs)]
        if isinstance(examples, reading.PairedExamples):
            if (scale := examples.scale()) not in {x.scale for x in jobs}:
                raise UserError(
                    f"The pairs differ {scale} times in size, which suits none of: "
                    f"{', '.join(x.name for x in jobs)}."
                )
        else:
            for each in jobs:  # A job that needs pairs says so.
                each.damage(
                    np.zeros((each.scale, each.scale, 1), np.uint8), np.random.default_rng(0)
                )

    def forward(self, variables: Variables, job: Any, *inputs: Any) -> Any:
        return self.model.apply(variables, self.preprocess.normalize(inputs[0]), job=job)

    def compare(self, run: Run, example: Any, job: str | None) -> Any:
        (item, partner), each = example, {}
        jobs = [*map(Job.named, [job] if job else self.model.jobs)]
        if isinstance(partner, str):
            good, damaged = (tiles.pixels_of(x, self.preprocess) for x in example)
            scale = min((x.scale for x in jobs), key=lambda x: abs(x * len(damaged) - len(good)))
            pair, jobs = (
                tiles.aligned(good, damaged, scale, partner),
                [x for x in jobs if x.scale == scale],
            )
        for one in jobs:
            pair = pair if isinstance(partner, str) else self.damaged(item, one)
            each[one.name], pictures = self.scored(
                *pair, one, self._mender(run, one), one.scale * (one.scale > 1)
            )
        if len(each) == 1:
            return each[jobs[0].name], pictures
        means = {name: float(np.mean([x[name] for x in each.values()])) for name in self.metrics}
        return means | {
            f"{k}/{name}": x for k, own in each.items() for name, x in own.items()
        }, pictures

    def program(self, job: str | None = None) -> tuple[Any, ...]:
        function, inputs = super().program()
        return functools.partial(function, job=self._job(job).name), inputs

    def _job(self, name: str | None) -> Job:
        if name is None and len(jobs := self.model.jobs) > 1:
            raise UserError(
                f"This model has several jobs. Choose one with --job: {', '.join(jobs)}."
            )
        check_choice("job", name := name or self.model.jobs[0], self.model.jobs)
        return Job.named(name)

    def _mender(self, run: Run, job: Job) -> Mend:
        return lambda pixels: in_tiles(
            pixels, self.preprocess.resolution, job.scale, functools.partial(run, job.name)
        )

    def _facts(self) -> list[str]:
        return [*self.model.jobs]


class TtsrPredictor(_PhotoRestorer):
    reads = ("textured images",)

    def restore(self, photo: Any, reference: Any = None) -> Image.Image:
        """The photo enlarged, with the textures of a sharp `reference`, or else with its own."""
        return self.in_layers(
            photo, self.model.scale, self._mender(self.run, self._reference(reference))
        )

    def predictions(
        self, inputs: Any, *, out: PathLike | None = None, reference: Any = None
    ) -> Iterator[Result]:
        """As IPT's."""
        mend = self._mender(self.run, self._reference(reference))
        return self.written(inputs, out, lambda item: self.in_layers(item, self.model.scale, mend))

    def read(self, dataset: Any, tfds_data_dir: Any, columns: Columns) -> Dataset:
        return reading.open_photos(dataset, tfds_data_dir, columns, reading.REFERENCES)

    def forward(self, variables: Variables, job: Any, *inputs: Any) -> Any:
        return self.model.apply(variables, *map(self.preprocess.normalize, inputs))

    def compare(self, run: Run, example: Any, job: str | None) -> Any:
        """A photo without a reference gets none, since another view of itself would flatter."""
        (item, partner), enlarging = example, Job.named(f"x{self.model.scale}")
        reference = self._reference(partner if isinstance(partner, str) else None)
        return self.scored(
            *self.damaged(item, enlarging), enlarging, self._mender(run, reference), 0
        )

    def program(self) -> tuple[Any, ...]:
        function, (tile,) = super().program()
        sides = (self.model.scale * (x + 2 * self.model.reference_margin) for x in tile.shape[1:3])
        return function, (
            tile,
            jax.ShapeDtypeStruct((tile.shape[0], *sides, tile.shape[3]), np.float32),
        )

    def _reference(self, item: Any) -> Reference | None:
        sizes = self.preprocess.resolution, self.model.scale, self.model.reference_margin
        return None if item is None else Reference(tiles.pixels_of(item, self.preprocess), *sizes)

    def _mender(self, run: Run, reference: Reference | None) -> Mend:
        def compute(small: np.ndarray) -> np.ndarray:
            return run(
                None, small, *([np.stack([*map(reference.window, small)])] if reference else [])
            )

        return lambda pixels: in_tiles(
            pixels, self.preprocess.resolution, self.model.scale, compute
        )


def _without_hidden_colours(pixels: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    """A clear pixel gets the nearest visible colour, or its own would show as a fringe."""
    from scipy.ndimage import distance_transform_edt

    if opacity.all() or not opacity.any():
        return pixels
    return pixels[
        tuple(distance_transform_edt(opacity == 0, return_distances=False, return_indices=True))
    ]
