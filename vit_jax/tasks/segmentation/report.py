"""The report on a segmenter."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.data.dataset import Examples
from vit_jax.tasks.common.class_report import add_confusion
from vit_jax.tasks.common.findings import Findings, name_of
from vit_jax.tasks.common.pictures import as_jpeg
from vit_jax.tasks.segmentation import drawing
from vit_jax.tasks.segmentation.scoring import MaskEvaluator
from vit_jax.weights.description import Description

_MOST_SHOWN, _WIDTH = 12, 560


def add_masks(
    findings: Findings,
    description: Description,
    examples: Examples,
    scored: MaskEvaluator,
    iou: Mapping[str, float],
    segment: Callable[[Any], np.ndarray],
) -> None:
    page, matrix = findings.page, scored.matrix
    for place, miou, accuracy in scored.by_image:
        file = name_of(examples.input_at(place), place)
        findings.rows.append(dict(file=file, miou=miou, pixel_accuracy=accuracy))
    page.heading("The worst images")
    page.text("Each has its labels on the left, and the prediction on the right.")
    labelled = (row for row in scored.by_image if not math.isnan(row[2]))
    for place, miou, accuracy in sorted(labelled, key=lambda row: row[2])[:_MOST_SHOWN]:
        image, labels = examples[place]
        both = Image.fromarray(drawing.comparison(image, labels, segment(image), description))
        scores = f"{accuracy:.1%} of the pixels are right, mIoU {miou:.1%}"
        page.picture(as_jpeg(both, _WIDTH), scores, name_of(image, place))
    pairs = {(a, b): int(matrix[a, b]) for a, b in np.argwhere(matrix).tolist()}
    add_confusion(page, description.names, pairs, "pixels")
    page.heading("Scores by class")
    page.text("The weakest come first.")
    rows = zip(iou.values(), iou, matrix.sum(1).tolist(), strict=True)
    present = sorted(row for row in rows if not math.isnan(row[0]))
    lines = ([name, f"{pixels:,}", f"{score:.1%}"] for score, name, pixels in present)
    page.table(["Class", "Labelled pixels", "IoU"], lines)
