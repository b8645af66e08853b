"""The report on a detector: what it missed, and where it raised a false alarm."""

import collections
from collections.abc import Mapping
from typing import Any

from vit_jax.data.boxes.dataset import BoxedExamples
from vit_jax.tasks.common.findings import Findings
from vit_jax.tasks.common.pictures import as_jpeg
from vit_jax.tasks.detection.drawing import Mark, marked, short
from vit_jax.tasks.detection.scoring import BoxEvaluator
from vit_jax.weights.description import Description

_MOST_SHOWN, _WIDTH = 12, 560
_COLOURS = {"missed": (255, 190, 0), "false alarm": (230, 30, 60), "found": (30, 170, 80)}
_CORNERS = ("x0", "y0", "x1", "y1")


def add_boxes(
    findings: Findings,
    description: Description,
    examples: BoxedExamples,
    scored: BoxEvaluator,
    class_ap: Mapping[str, float],
    threshold: float,
) -> None:
    page, names, by_image = findings.page, description.names, {}
    for place, (finders, wrong) in scored.outcomes.items():
        (file, objects), found = examples[place], scored.found[place]
        rows: list[Any] = [
            ("found" if x and x >= threshold else "missed", objects.labels[n], x, objects.boxes[n])
            for n, x in finders.items()
        ]
        alarms = (n for n in wrong if found["scores"][n] >= threshold)
        rows += (
            ("false alarm", *(found[x][n] for x in ("labels", "scores", "boxes"))) for n in alarms
        )
        by_image[place] = sorted(rows, key=lambda row: row[0] == "found")
        for outcome, label, score, box in rows:
            row = dict(file=file, outcome=outcome, label=names[label], score=float(score))
            findings.rows.append(row | dict(zip(_CORNERS, box.tolist(), strict=True)))

    page.heading("Misses and false alarms")
    page.text(
        f"An object counts as found if a box of its class, with a score of {threshold:g} or more, "
        "overlaps it by an IoU of 0.5. Those are green, misses are yellow, and false alarms are "
        "red. The images with the most mistakes come first."
    )
    tallies = {k: collections.Counter(row[0] for row in rows) for k, rows in by_image.items()}
    mistakes = {place: x["missed"] + x["false alarm"] for place, x in tallies.items()}
    for place in sorted(filter(mistakes.get, mistakes), key=lambda x: -mistakes[x])[:_MOST_SHOWN]:
        marks = (
            Mark(box, f"{short(names[label])} {score:.2f}" * (kind != "found"), _COLOURS[kind])
            for kind, label, score, box in by_image[place]
        )
        picture = marked(description.preprocessing.decode(examples[place][0]), marks, enlarge=True)
        caption = ", ".join(f"{kind}: {tallies[place][kind]}" for kind in _COLOURS)
        page.picture(as_jpeg(picture, _WIDTH), caption, examples[place][0])

    page.heading("Scores by class")
    page.text("The weakest come first.")
    tally = collections.Counter((row["label"], row["outcome"]) for row in findings.rows)
    classes = sorted({*class_ap, *(name for name, _ in tally)})
    classes.sort(key=lambda name: class_ap[name] if class_ap.get(name, -1) >= 0 else 2)
    shown = {name: f"{x:.1%}" for name, x in class_ap.items() if x >= 0}
    lines = ([x, shown.get(x, ""), *(tally[x, kind] for kind in _COLOURS)] for x in classes)
    page.table(["Class", "AP", "Missed", "False alarms", "Found"], lines)
