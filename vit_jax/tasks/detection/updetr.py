"""UP-DETR's pretraining: from images alone, DETR learns to find random crops of each."""

import dataclasses
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from PIL import Image

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Fields, PositiveShare, Share
from vit_jax.core.trees import Variables
from vit_jax.data.boxes import canvas as canvases
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset
from vit_jax.data.image import randaugment
from vit_jax.data.loader import Batch
from vit_jax.data.memory import Memory
from vit_jax.data.sources.layouts import ROLES, open_dataset
from vit_jax.io.files import PathLike
from vit_jax.layers.boxes.geometry import iou
from vit_jax.tasks.common.budget import derive_small_batches
from vit_jax.tasks.common.predictor import Predictor, Program, Result
from vit_jax.tasks.common.pretrained import Pretrained
from vit_jax.tasks.detection.predictor import BoxPredictor, model_input
from vit_jax.tasks.detection.steps import BoxTask
from vit_jax.training.config import set_unset
from vit_jax.training.evaluation import Evaluator
from vit_jax.training.task import register_task

_LEAST_CROP = 0.1  # Of each side.
_CPU_MACS_PER_CORE = 8e12


class CropAugmentation(Fields):
    # The shorter side is drawn from this share of the resolution's to all.
    min_scale: PositiveShare = 0.67
    color_jitter: Share = 0.4  # Change each crop's brightness, contrast and saturation by so much.


def random_crops(count: int, rng: np.random.Generator) -> np.ndarray:
    """[count, 4], from 0 to 1."""
    sides = rng.uniform(_LEAST_CROP, 1, (count, 2))
    starts = rng.random((count, 2)) * (1 - sides)
    return np.concatenate([starts, starts + sides], -1)


def with_crops(
    item: Any, view: Any, model: Any, augment: CropAugmentation, rng: np.random.Generator
) -> Batch:
    """An image on a square canvas, with the `patches` that are to be found at its `boxes`."""
    picture, canvas = view.decode(item), canvases.canvas_for((1, 1), view.resolution)
    size = canvases.fitted(picture.size[::-1], view.resolution, rng.uniform(augment.min_scale, 1))
    size = canvases.within(size, canvas)[::-1]
    shares, patches = random_crops(model.crops, rng), []
    for box in shares * (picture.size * 2):
        patch = picture.resize((model.crop_side,) * 2, view.filter, tuple(box))
        for name, amount in randaugment.draw_jitter(augment.color_jitter, rng):
            patch = randaugment.apply(patch, name, amount, rng)
        patches.append(np.atleast_3d(np.asarray(patch)))
    row = canvases.padded(picture.resize(size, view.filter), canvas, view)
    boxes = np.float32(shares * (size * 2))
    return row | dict(patches=np.stack(patches), boxes=boxes, labels=np.zeros(len(boxes), np.int32))


class CropFinder(BoxPredictor):
    """It finds where in an image a crop was taken."""

    reads = ("crops",)
    metrics = ("iou",)

    def predictions(  # type: ignore[override]
        self, inputs: Any, *, out: PathLike | None = None, crop: Any = None
    ) -> Iterator[Result]:
        """For each: `file`, and as the only one of its `objects` the place of the image `crop`."""
        if crop is None:
            raise UserError("UP-DETR finds a part of an image. Give that part with --crop=FILE.")
        view, model = self.description.preprocessing, self.model
        patch = np.atleast_3d(view.decode(crop).resize((model.crop_side,) * 2, view.filter))

        def find(picture: Image.Image) -> list[Result]:
            canvas = canvases.canvas_for((1, 1), view.resolution)
            row = canvases.on_canvas(view.decode(picture), view, canvas)
            row["patches"] = patch[None].repeat(model.crops, 0)
            found = self.detect_one(row)
            best, scale = found["scores"].argmax(), np.tile(picture.size / row["size"][::-1], 2)
            box, score = (found["boxes"][best] * scale).tolist(), found["scores"][best].item()
            return [dict(index=0, label="crop", score=score, box=box)]

        return self.write(inputs, out, find)

    evaluate = Pretrained.evaluate  # type: ignore[assignment]

    def open_data(
        self, dataset: PathLike, tfds_data_dir: Any = None, columns: Any = None
    ) -> Dataset:
        chosen = Columns.of_model(self.description.columns, columns, ROLES).aiming_at(None)
        data = dataclasses.replace(open_dataset(dataset, tfds_data_dir, columns=chosen), classes=())
        return data.knowing(self.description.memory or Memory(is_partial=True))

    def evaluator(self, examples: Any, batch: int | None) -> Any:
        view, plain = self.description.preprocessing, CropAugmentation(min_scale=1, color_jitter=0)

        def row(example: tuple[Any, Any]) -> Batch:
            picture = view.decode(example[0])
            rng = np.random.default_rng(zlib.crc32(picture.tobytes()))
            return with_crops(picture, view, self.model, plain, rng)

        return Evaluator(examples, row, self.measure, batch=self.usual_batch(batch))

    def measure(self, variables: Variables, batch: Batch) -> Mapping[str, Any]:
        return {"iou": iou(self.detect(variables, batch)["boxes"], batch["boxes"]).mean(1)}

    def detect(self, variables: Variables, batch: Batch) -> Any:
        images, patches = (
            model_input(self.preprocess, batch),
            self.preprocess.normalize(batch["patches"]),
        )
        return self.model.apply(variables, images, batch["size"], patches=patches)

    def summary(self, result: Result) -> Iterable[str]:
        return Predictor.summary(self, result)

    def program(self) -> Program:
        """It also takes the crops."""
        _, (images, sizes), *more = super().program()

        def function(variables: Variables, images: Any, sizes: Any, patches: Any) -> Any:
            return self.model.apply(variables, images, sizes, patches=patches)

        shape = images.shape[0], self.model.crops, *[self.model.crop_side] * 2, images.shape[-1]
        return Program(function, (images, sizes, jax.ShapeDtypeStruct(shape, np.float32)), *more)


@register_task("crop_finding")
class CropFinding(BoxTask):
    """The backbone is frozen, so it needs trained weights. Labels are not read."""

    class Config(
        BoxTask.Config, without=("num_classes", "reset_head", "keep_head", "columns.label")
    ):
        best_metric: str | None = "iou"
        frozen: Any = ("backbone",)
        augment: Fields = CropAugmentation()

    Predictor = CropFinder
    head = "updetr"

    def open_data(self) -> Dataset:
        columns = Columns.of_run(self.config, self.saved).aiming_at(None)
        return open_dataset(self.given_dataset(), self.config.tfds_data_dir, columns=columns)

    def derive(self) -> None:
        def on_cpu(cores: int) -> int:
            return min(int(_CPU_MACS_PER_CORE * cores / self.count_macs()), 60 * config.train_size)

        config = self.config
        derive_small_batches(config, "images", 60 * config.train_size, on_cpu)
        set_unset(config, base_lr=self.model.usual_rate * (3 if config.small_head else 0.5))
        super().derive()

    def init(self, key: jax.Array) -> Variables:
        """A query attends from the start to the cells like its crop. That is slow to learn."""
        variables = super().init(key)
        params = variables["params"]
        params["crop_projection"]["kernel"] = params["projection"]["kernel"][0, 0]
        for block in params["decoder"].values():
            block["cross_attention"]["key"] = dict(block["cross_attention"]["query"])
        return variables

    def as_row(self, example: tuple[Any, Any], rng: np.random.Generator) -> Batch:
        return with_crops(example[0], self.preprocessing, self.model, self.augment, rng)

    def more_inputs(self, batch: Batch) -> dict[str, Any]:
        return {"patches": self.preprocessing.normalize(batch["patches"])}
