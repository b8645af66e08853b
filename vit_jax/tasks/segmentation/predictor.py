"""A loaded segmenter: masks for a user's images, as arrays or as files."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset
from vit_jax.data.image.decoding import ImageLike, decode
from vit_jax.data.masks.dataset import open_masks
from vit_jax.data.sources.layouts import ROLES
from vit_jax.io.files import PathLike
from vit_jax.tasks.common import evaluating, outputs
from vit_jax.tasks.common.findings import Findings
from vit_jax.tasks.common.predictor import Result
from vit_jax.tasks.common.pretrained import Pretrained
from vit_jax.tasks.segmentation import drawing
from vit_jax.tasks.segmentation.inference import Labeller
from vit_jax.tasks.segmentation.report import add_masks
from vit_jax.tasks.segmentation.scoring import MaskEvaluator
from vit_jax.tasks.segmentation.settings import Segmenting
from vit_jax.weights.description import Stored

_AS_TRAINED: Any = "as trained"


class MaskPredictor(Pretrained):
    """Call it on preprocessed images [N, H, W, C] for logits [N, H, W, classes]."""

    reads = ("masks",)
    metrics = ("miou",)
    may_differ = tuple(f"segmenting.{name}" for name in ("ignore", "window", "colours"))

    @classmethod
    def from_stored(cls, stored: Stored, *others: Any, **changes: Any) -> Self:
        old, settings = stored.description, Segmenting.of(stored.description)
        if changes.get("num_classes", old.num_classes) != old.num_classes:
            settings = dataclasses.replace(settings, colours=None, ignored_class=None)
        stored = dataclasses.replace(stored, description=settings.into(old))
        return super().from_stored(stored, *others, **changes)

    def predictions(
        self,
        inputs: Any,
        *,
        out: PathLike | None = None,
        top_k: int | None = None,
        window: str | None = None,
        scales: Sequence[float] | None = None,
        flip: bool = False,
    ) -> Iterator[Result]:
        """For each: `file`, `mask`, and its `classes` by falling `share`. See `segment`.

        `mask` is an array. With `out` it is a file in that folder, beside an `overlay`.
        """
        description, items = self.description, self.items_of(inputs)
        files = outputs.names_of(items)
        targets = (
            None if out is None else outputs.targets_for(files, out, "_mask.png", "_overlay.png")
        )
        for file, item, picture in self.pictures(items):
            mask = segment(self, picture, window=window, scales=scales, flip=flip)
            result: Result = dict(file=file if file is item else None, mask=mask)
            if targets:
                outputs.save_picture(drawing.as_picture(mask, description), targets[file][0])
                outputs.save_picture(drawing.overlay(picture, mask, description), targets[file][1])
                result |= dict(mask=str(targets[file][0]), overlay=str(targets[file][1]))
            shares = np.bincount(mask.ravel()) / mask.size
            order = [n for n in np.argsort(-shares, kind="stable").tolist() if shares[n]][:top_k]
            classes = [
                dict(index=n, label=description.names[n], share=float(shares[n])) for n in order
            ]
            yield result | {"classes": classes}

    def lines(self, result: Result) -> Iterable[str]:
        shares = (f"  {each['share']:6.1%}  {each['label']}" for each in result["classes"])
        written = f" -> {result['mask']}, {result['overlay']}" if "overlay" in result else ""
        return [f"{result['file'] or ''}{written}", *shares]

    def picture(self, item: Any, result: Result) -> Any:
        if "overlay" in result:
            return decode(result["overlay"])
        return drawing.overlay(item, result["mask"], self.description)

    def evaluate(
        self,
        dataset: PathLike,
        *,
        split: str | None = None,
        batch: int | None = None,
        tfds_data_dir: PathLike | None = None,
        include_seen: bool = False,
        columns: Mapping[str, str] | None = None,
        window: str | None = None,
        scales: Sequence[float] | None = None,
        flip: bool = False,
        ignore_label: int | None = _AS_TRAINED,
        findings: Findings | None = None,
    ) -> Result:
        """`miou`, `pixel_accuracy`, the `iou` of each class, `count` and `seen`. See `segment`.

        `ignore_label` is the value of the pixels that the masks leave unlabelled.
        """
        description, data = self.description, self.open_data(dataset, None, columns, ignore_label)
        examples, seen = evaluating.to_score(description, data, split, include_seen)
        labeller = Labeller(self.model, description, window, scales, flip)
        result = self.score(evaluator := MaskEvaluator(labeller, description, examples))
        if findings:
            masks = functools.partial(labeller, self.variables)
            add_masks(findings, description, examples, evaluator, result["iou"], masks)
        return result | {"seen": seen}

    def open_data(
        self,
        dataset: PathLike,
        tfds_data_dir: Any = None,
        columns: Any = None,
        ignored: Any = _AS_TRAINED,
    ) -> Dataset:
        description = self.description
        Columns.of_model({}, columns, ROLES).refuse_for(dataset)
        ignored = Segmenting.of(description).ignore_label if ignored == _AS_TRAINED else ignored
        masks = open_masks(dataset, ignored, description.num_classes)
        former = masks if description.data_fingerprint else None
        return masks.knowing(description.memory or evaluating.recalled(description, masks, former))

    def summary(self, result: Result) -> Iterable[str]:
        first = f"mIoU {result['miou']:.2%}, pixel accuracy {result['pixel_accuracy']:.2%}"
        shown = {name: f"{x:.2%}" if x >= 0 else "absent" for name, x in result["iou"].items()}
        rows = (f"  {iou:>7}  {name}" for name, iou in shown.items())
        return [f"{first} ({result['count']} images)", *rows]

    @functools.cached_property
    def _labellers(self) -> dict[str, Labeller]:
        return {}


def segment(
    net: Pretrained,
    image: ImageLike,
    *,
    window: str | None = None,
    scales: Sequence[float] | None = None,
    flip: bool = False,
) -> np.ndarray:
    """The index into `net.labels` for each pixel of the upright image, as int32 [H, W].

    Args:
      net: a segmenter, from `load`.
      image: a file, a Pillow image or a uint8 array, of any size.
      window: "slide" moves a window of the training size over it, and "whole" pads it. By default
        as the model was evaluated in training.
      scales: factors on its size, over which the probabilities are averaged.
      flip: average with its mirror image too.
    """
    if not isinstance(net, MaskPredictor):
        raise UserError(
            f"{net.description.model} is no segmenter. Train it with --config=segment first."
        )
    compiled, key = net._labellers, repr((window, scales, flip))
    if key not in compiled:
        compiled[key] = Labeller(net.model, net.description, window, scales, flip)
    return compiled[key](net.variables, image)
