"""COCO's average precision, from pycocotools, in the pixels of each file."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables
from vit_jax.data.boxes import canvas as canvases
from vit_jax.data.boxes import outlines
from vit_jax.data.boxes.augment import checked_picture
from vit_jax.data.boxes.dataset import BoxedExamples
from vit_jax.data.boxes.objects import Objects
from vit_jax.data.loader import Batch
from vit_jax.data.unreadable import tolerance
from vit_jax.training.evaluation import Collector, counts
from vit_jax.weights.description import Description

Found = Mapping[str, np.ndarray]  # One image's part of what a detector gives.

_USUAL_MOST = 100
_SIZES = ("small", "medium", "large")


class Outcome(NamedTuple):
    """Of one image at an IoU of 0.5, by the places of its objects and of what was found.

    Attributes:
      finders: for each object that counts, the score of what found it, or 0.
      wrong: what was found where there is no such object.
    """

    finders: dict[int, float]
    wrong: list[int]


def in_file_pixels(
    found: Found, seen: Any, size: tuple[int, int], least: float = 0, most: int | None = None
) -> dict[str, np.ndarray]:
    """Without the empty slots, and with each mask as run lengths.

    `seen` is the size at which the model saw the image.
    """
    kept = np.flatnonzero((found["scores"] > 0) & (found["scores"] >= least))[:most]
    own, scale = {k: x[kept] for k, x in found.items()}, np.tile(np.divide(size, seen)[::-1], 2)
    if "masks" in own:
        pairs = zip(own["masks"], own.pop("mask_frames", own["boxes"]) * scale, strict=True)
        masks = [outlines.as_run_lengths(outlines.pasted(*pair, size)) for pair in pairs]
        own["masks"] = np.array(masks, object)
    return own | {"boxes": own["boxes"] * scale}


class Scanner:
    """Runs `detect` on examples, in batches of one canvas each."""

    def __init__(
        self,
        detect: Callable[[Variables, Batch], Any],
        description: Description,
        examples: BoxedExamples,
        batch: int,
    ) -> None:
        view, groups = description.preprocessing, dict[Any, list[int]]()
        for place, objects in enumerate(examples.objects):
            groups.setdefault(canvases.canvas_for(objects.size, view.resolution), []).append(place)

        def measure(variables: Variables, batch: Batch) -> Any:
            return detect(variables, batch) | {"seen": batch["size"]}

        self.description, self.examples = description, examples
        self._groups = [
            (places, Collector(examples.take(np.array(places)), self.row, measure, batch=batch))
            for places in groups.values()
        ]

    def row(self, example: tuple[Any, Any]) -> Batch:
        view = self.description.preprocessing
        return canvases.on_canvas(checked_picture(*example, view), view)

    def scan(self, variables: Variables, mesh: Mesh) -> Iterator[tuple[int, Found, Any]]:
        """The place of each readable example, what was found, and the size that the model saw."""
        for places, collector in self._groups:
            try:
                for index, row in collector.each(variables, mesh):
                    yield places[index], row, row.pop("seen")
            except UserError:
                if len(places) > 1 or not tolerance().share:  # One may always be unreadable.
                    raise


class BoxEvaluator(Scanner):
    """Call it with the variables and the mesh. `found` and `outcomes` are then by image."""

    def __call__(self, variables: Variables, mesh: Mesh) -> dict[str, Any]:
        objects = self.examples.objects
        self.found: dict[int, Found] = {
            place: in_file_pixels(own, seen, objects[place].size)
            for place, own, seen in self.scan(variables, mesh)
        }
        truth = {place: objects[place] for place in sorted(self.found)}
        scored = compare(truth, self.found, "bbox")
        self.outcomes, result = _outcomes(scored, truth), precisions(scored)
        if all("masks" in x for x in self.found.values()) and not self.examples.without_masks():
            masks = precisions(compare(truth, self.found, "segm"))
            result |= {f"mask_{name}": masks[name] for name in ("ap", "ap50")}
        by_class = class_precisions(scored, self.description.names)
        return result | {"class_ap": by_class} | counts(len(truth), len(objects))


def compare(
    truth: Mapping[int, Objects],
    found: Mapping[int, Found],
    kind: str,
    overlaps: Mapping[int, np.ndarray] | None = None,
) -> COCOeval:
    """`kind` is "bbox" or "segm". An annotation's `place` is that among its image's.

    `overlaps` has each image's IoUs [found, objects], to take the place of those of the boxes.
    """
    wanted, given = list[dict[str, Any]](), list[dict[str, Any]]()
    for image, objects in truth.items():
        own, is_masks = found[image], kind == "segm"
        for n, row in enumerate(_annotations(image, objects.boxes, objects.labels)):
            mask = is_masks and outlines.as_run_lengths(outlines.mask_of(objects, n))
            more = dict(area=objects.areas[n], iscrowd=int(objects.ignored[n]), segmentation=mask)
            wanted.append(row | more)
        for n, row in enumerate(_annotations(image, own["boxes"], own["labels"])):
            given.append(
                row | dict(score=float(own["scores"][n]), segmentation=is_masks and own["masks"][n])
            )
    classes = [dict(id=label) for label in sorted({row["category_id"] for row in wanted})]
    images = [dict(id=n, height=x.size[0], width=x.size[1]) for n, x in truth.items()]

    def as_coco(rows: list[dict[str, Any]]) -> COCO:
        coco, numbered = COCO(), [row | {"id": n} for n, row in enumerate(rows, 1)]
        coco.dataset = dict(images=images, categories=classes, annotations=numbered)
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        scored = COCOeval(as_coco(wanted), as_coco(given), kind)
        # COCO's limit would put a ceiling on the score of crowded images.
        scored.params.maxDets = [max(_USUAL_MOST, *(len(x.labels) for x in truth.values()))]
        if overlaps is not None:
            scored.computeIoU = functools.partial(_given_overlaps, scored, overlaps)
        scored.evaluate()
        scored.accumulate()
    return scored


def _given_overlaps(scored: COCOeval, overlaps: Any, image: int, label: int) -> Any:
    best_first = sorted(scored._dts[image, label], key=lambda each: -each["score"])
    rows, columns = ([x["place"] for x in own] for own in (best_first, scored._gts[image, label]))
    return (
        overlaps[image][rows[: scored.params.maxDets[-1]]][:, columns] if rows and columns else []
    )


def as_xywh(box: Any) -> list[float]:
    x0, y0, x1, y1 = map(float, box)
    return [x0, y0, x1 - x0, y1 - y0]


def _annotations(image: int, boxes: np.ndarray, labels: np.ndarray) -> list[dict[str, Any]]:
    rows = enumerate(zip(map(as_xywh, boxes), labels.tolist(), strict=True))
    return [
        dict(image_id=image, place=n, category_id=label, bbox=box, area=box[2] * box[3])
        for n, (box, label) in rows
    ]


def class_precisions(scored: COCOeval, names: Sequence[str]) -> dict[str, float]:
    precision = scored.eval["precision"][..., 0, -1]
    return {names[x]: _mean(precision[..., n]) for n, x in enumerate(scored.params.catIds)}


def precisions(scored: COCOeval) -> dict[str, float]:
    precision = scored.eval["precision"][..., -1]  # By IoU, recall, class and size.
    at = dict(ap=precision[..., 0], ap50=precision[0, ..., 0], ap75=precision[5, ..., 0])
    at |= {f"ap_{size}": precision[..., n] for n, size in enumerate(_SIZES, 1)}
    return {name: _mean(values) for name, values in at.items()}


def _mean(precision: np.ndarray) -> float:
    """NaN where there is no such object."""
    return float(precision[precision >= 0].mean()) if (precision >= 0).any() else np.nan


def _outcomes(scored: COCOeval, truth: Mapping[int, Objects]) -> dict[int, Outcome]:
    objects, guesses = scored.cocoGt.anns, scored.cocoDt.anns
    outcomes, excused = {image: Outcome({}, []) for image in truth}, set()
    for each in (x for x in scored.evalImgs if x and x["aRng"] == scored.params.areaRng[0]):
        for number, match, is_ignored in zip(
            each["gtIds"], each["gtMatches"][0], each["gtIgnore"], strict=True
        ):
            if not is_ignored:
                score = guesses[int(match)]["score"] if match else 0.0
                outcomes[each["image_id"]].finders[objects[number]["place"]] = score
        excused |= {
            x for x, match in zip(each["dtIds"], each["dtMatches"][0], strict=True) if match
        }
    for number in sorted(guesses.keys() - excused):
        outcomes[guesses[number]["image_id"]].wrong.append(guesses[number]["place"])
    return outcomes
