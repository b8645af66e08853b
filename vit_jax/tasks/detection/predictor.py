"""A loaded detector: the objects in a user's images, as JSON, as COCO's results and as pictures."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.core.fields import Count, Share, checked
from vit_jax.core.log import log
from vit_jax.core.trees import Variables
from vit_jax.data.boxes import canvas as canvases
from vit_jax.data.boxes.dataset import ROLES, open_boxes
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset
from vit_jax.data.image.decoding import decode
from vit_jax.data.loader import Batch
from vit_jax.data.memory import Memory
from vit_jax.data.names import is_numeral
from vit_jax.io.files import PathLike, any_path
from vit_jax.runtime.compiling import jit_forward
from vit_jax.tasks.common import evaluating, outputs
from vit_jax.tasks.common.findings import Findings
from vit_jax.tasks.common.predictor import Program, Result
from vit_jax.tasks.common.pretrained import Pretrained
from vit_jax.tasks.detection import drawing, scoring
from vit_jax.tasks.detection.report import add_boxes
from vit_jax.weights import stablehlo
from vit_jax.weights.description import Stored

IDS = "category_ids"  # Among a description's extras: the data's own number for each class.


class BoxPredictor(Pretrained):
    """Call it on preprocessed images [N, H, W, C] for `boxes`, `scores` and `labels` in those."""

    reads: ClassVar[tuple[str, ...]] = ("boxes",)
    metrics: ClassVar[tuple[str, ...]] = ("ap", "ap50")
    reader: ClassVar[Any] = staticmethod(open_boxes)

    @classmethod
    def from_stored(cls, stored: Stored, *others: Any, **changes: Any) -> Self:
        if changes.get("num_classes", (old := stored.description).num_classes) != old.num_classes:
            stored = dataclasses.replace(stored, description=old.replace(extras={}))
        return super().from_stored(stored, *others, **changes)

    def predictions(
        self,
        inputs: Any,
        *,
        out: PathLike | None = None,
        threshold: float = 0.5,
        top_k: int | None = None,
    ) -> Iterator[Result]:
        """For each: `file`, and its `objects` from a score of `threshold`, the best first.

        Each has an `index`, a `label`, a `score` and a `box` (x0, y0, x1, y1) in the pixels of the
        upright image, and perhaps a `mask` as COCO's run lengths. With `out`, that folder gets a
        `picture` of each, and all objects as COCO's results.
        """
        checked("threshold", threshold, Share)
        most = top_k if top_k is None else checked("top_k", top_k, Count)
        return self.write(inputs, out, lambda picture: self._objects(picture, threshold, most))

    def write(self, inputs: Any, out: PathLike | None, find: Any) -> Iterator[Result]:
        """As `predictions`, with the objects that `find` gives for each picture."""
        items, results = self.items_of(inputs), list[Result]()
        targets = (
            None if out is None else outputs.targets_for(outputs.names_of(items), out, "_boxes.jpg")
        )
        try:
            for name, item, picture in self.pictures(items):
                result = dict(file=name if name is item else None, objects=find(picture))
                if targets:
                    outputs.save_picture(
                        drawing.with_found(picture, result["objects"]), targets[name][0]
                    )
                    result["picture"] = str(targets[name][0])
                    results.append(result | {"file": name})
                yield result
        finally:
            if out is not None and results:
                self._save_results(results, any_path(out))

    def lines(self, result: Result) -> Iterable[str]:
        yield self.title(result)
        for each in result["objects"]:
            yield "  {:6.1%}  {}  ({:.0f}, {:.0f}) to ({:.0f}, {:.0f})".format(
                each["score"], each["label"], *each["box"]
            )
        if not result["objects"]:
            yield "  Nothing reaches the threshold."

    def picture(self, item: Any, result: Result) -> Any:
        picture = decode(item, 3, self.description.preprocessing.value_range)
        return drawing.with_found(picture, result["objects"])

    def evaluate(
        self,
        dataset: PathLike,
        *,
        split: str | None = None,
        batch: int | None = None,
        tfds_data_dir: PathLike | None = None,
        include_seen: bool = False,
        columns: Mapping[str, str] | None = None,
        threshold: float = 0.5,
        findings: Findings | None = None,
    ) -> Result:
        """COCO's `ap`, `ap50`, `ap75` and AP by size, from 0 to 1, `class_ap`, `count` and `seen`.

        If the model and the data have masks, also `mask_ap` and `mask_ap50`. `threshold` is only
        for the report.
        """
        checked("threshold", threshold, Share)
        data = self.open_data(dataset, None, columns)
        examples: Any
        examples, seen = evaluating.to_score(self.description, data, split, include_seen)
        result = self.score(evaluator := self.evaluator(examples, batch))
        if findings:
            add_boxes(
                findings, self.description, examples, evaluator, result["class_ap"], threshold
            )
        return result | {"seen": seen}

    def open_data(
        self, dataset: PathLike, tfds_data_dir: Any = None, columns: Any = None
    ) -> Dataset:
        data = self.reader(dataset, Columns.of_model(self.description.columns, columns, ROLES))
        for note in data.notes:
            log.info(note)
        return data.knowing(self.description.memory or Memory(is_partial=True))

    def evaluator(self, examples: Any, batch: int | None) -> Any:
        return scoring.BoxEvaluator(
            self.detect, self.description, examples, self.usual_batch(batch)
        )

    def usual_batch(self, given: int | None) -> int:
        return given or jax.device_count() * (1 if jax.default_backend() == "cpu" else 4)

    def detect(self, variables: Variables, batch: Batch) -> Any:
        return self.model.apply(variables, model_input(self.preprocess, batch), batch["size"])

    def summary(self, result: Result) -> Iterable[str]:
        names = {"ap": "AP", "ap50": "AP50", "ap75": "AP75", "mask_ap": "mask AP"}
        first = ", ".join(f"{names[x]} {result[x]:.2%}" for x in names if x in result)
        rows = (f"  {x:7.2%}  {name}" for name, x in result["class_ap"].items() if x >= 0)
        return [f"{first} ({result['count']} images)", *rows]

    def program(self) -> Program:
        """It takes images on one wide canvas, and the height and the width of each within it."""
        view, batch = self.description.preprocessing, stablehlo.any_batch()
        canvas = canvases.canvas_for(tuple(sorted(view.resolution)), view.resolution)
        images = jax.ShapeDtypeStruct((batch, *canvas, view.channels), np.float32)
        inputs = images, jax.ShapeDtypeStruct((batch, 2), np.int32)
        return Program(self.model.apply, inputs, {"canvas": canvas})

    def _objects(self, picture: Any, threshold: float, most: int | None) -> list[Result]:
        found, seen = self.look_at(picture)
        found = scoring.in_file_pixels(found, seen, picture.size[::-1], threshold, most)
        rows = zip(*(found[x].tolist() for x in ("labels", "scores", "boxes")), strict=True)
        objects = [dict(index=n, label=self.labels[n], score=x, box=box) for n, x, box in rows]
        pairs = itertools.zip_longest(objects, found.get("masks", ()))
        return [x | {"mask": mask} if mask else x for x, mask in pairs]

    def look_at(self, picture: Any) -> tuple[Any, np.ndarray]:
        view = self.description.preprocessing
        row = canvases.on_canvas(view.decode(picture), view)
        return self.detect_one(row), row["size"]

    def detect_one(self, row: Batch) -> Any:
        found = jax.device_get(self._detect(self.variables, {k: x[None] for k, x in row.items()}))
        return {name: x[0] for name, x in found.items()}

    def _save_results(self, results: list[Result], out: Path) -> None:
        """COCO numbers its images as their files are named."""
        ids, rows = self.description.extras.get(IDS), []
        for result in results:
            stem = PurePath(result["file"]).stem
            image = dict(image_id=int(stem) if is_numeral(stem) else stem, file_name=result["file"])
            for each in result["objects"]:
                row = dict(category_id=ids[each["index"]] if ids else each["index"])
                row |= dict(bbox=scoring.as_xywh(each["box"]), score=each["score"])
                rows.append(
                    image | row | ({"segmentation": each["mask"]} if "mask" in each else {})
                )
        names = (out / f"coco_results{f'_{n}' * (n > 1)}.json" for n in itertools.count(1))
        outputs.save_bytes(
            json.dumps(rows).encode(), file := next(x for x in names if not x.exists())
        )
        log.info(f"The objects are in {file}, as COCO's results.")

    @functools.cached_property
    def _detect(self) -> Any:
        return jit_forward(self.detect)


def model_input(view: Any, batch: Batch) -> jax.Array:
    """Normalised, with exact zeros in the padding."""
    images, sizes = view.normalize(batch["input"]), batch["size"]
    rows, columns = np.indices(images.shape[-3:-1], sparse=True)
    is_real = (rows < sizes[:, :1, None]) & (columns < sizes[:, 1:, None])
    return jnp.where(jnp.expand_dims(is_real, (*range(1, images.ndim - 3), -1)), images, 0)
