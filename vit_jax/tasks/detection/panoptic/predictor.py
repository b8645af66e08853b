"""A loaded model of panoptic segmentation."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jax.sharding import Mesh
from PIL import Image

from vit_jax.core.trees import Variables
from vit_jax.data.boxes import outlines
from vit_jax.data.boxes.dataset import open_segments
from vit_jax.io.files import PathLike
from vit_jax.tasks.common.predictor import Result
from vit_jax.tasks.common.pretrained import Pretrained
from vit_jax.tasks.detection.panoptic.quality import Segments, quality, tally
from vit_jax.tasks.detection.predictor import BoxPredictor
from vit_jax.tasks.detection.scoring import Found, Scanner
from vit_jax.training.evaluation import counts
from vit_jax.weights.description import Description

STUFF = "stuff"  # Among a description's extras: the names of those classes.

_LEAST_SHARE = 256 / 641**2  # Of the image, for a segment to count, as the paper's for things.


class PanopticPredictor(BoxPredictor):
    """Call it on preprocessed images [N, H, W, C] for `slots`, `labels` and `scores`."""

    reads = ("segments",)
    metrics = ("pq",)
    reader = staticmethod(open_segments)

    def predictions(  # type: ignore[override]
        self, inputs: Any, *, out: PathLike | None = None
    ) -> Iterator[Result]:
        """As a detector's. The `objects` do not overlap, and each says whether it `is_thing`."""
        return self.write(inputs, out, self._segments)

    evaluate = Pretrained.evaluate  # type: ignore[assignment]

    def evaluator(self, examples: Any, batch: int | None) -> Any:
        scanner = Scanner(self.detect, self.description, examples, self.usual_batch(batch))

        def evaluate(variables: Variables, mesh: Mesh) -> Result:
            tallies = []
            for place, found, seen in scanner.scan(variables, mesh):
                truth = examples.objects[place]
                segments, _ = as_segments(found, seen, truth.size, self.description)
                tallies.append(tally(Segments.of(truth), segments))
            scores = quality(tallies, self.labels, self.description.extras.get(STUFF, ()))
            return scores | counts(len(tallies), len(examples))

        return evaluate

    def summary(self, result: Result) -> Iterable[str]:
        names = dict(pq="PQ", pq_things="things", pq_stuff="stuff")
        first = ", ".join(f"{names[x]} {result[x]:.2%}" for x in names if result[x] >= 0)
        rows = (f"  {x:7.2%}  {name}" for name, x in result["class_pq"].items())
        return [f"{first} ({result['count']} images)", *rows]

    def _segments(self, picture: Image.Image) -> list[Result]:
        segments, scores = as_segments(*self.look_at(picture), picture.size[::-1], self.description)
        found, stuff = [], self.description.extras.get(STUFF, ())
        for number, label in enumerate(segments.labels.tolist(), 1):
            box = [*map(float, outlines.box_around(mask := segments.numbers == number))]
            named = dict(index=label, label=self.labels[label], score=scores[number - 1], box=box)
            more = dict(
                is_thing=self.labels[label] not in stuff, mask=outlines.as_run_lengths(mask)
            )
            found.append(named | more)
        return found


def as_segments(
    found: Found, seen: Any, size: tuple[int, int], description: Description
) -> tuple[Segments, list[float]]:
    """In a file's own pixels, the surest first. The slots of one class of stuff are joined."""
    small = Image.fromarray(found["slots"][: seen[0], : seen[1]])
    slots = np.asarray(small.resize(size[::-1], Image.Resampling.NEAREST))
    areas = np.bincount(slots.ravel(), minlength=len(found["scores"]) + 1)[1:]
    members, stuff = dict[Any, list[int]](), description.extras.get(STUFF, ())
    for slot in np.argsort(-found["scores"], kind="stable").tolist():
        name = description.names[found["labels"][slot]]
        members.setdefault(name if name in stuff else slot, []).extend([slot] * bool(areas[slot]))
    kept = [own for own in members.values() if areas[own].sum() > _LEAST_SHARE * slots.size]
    numbers, firsts = np.zeros(len(areas) + 1, np.int32), [own[0] for own in kept]
    for number, own in enumerate(kept, 1):
        numbers[np.add(own, 1)] = number
    segments = Segments(numbers[slots], found["labels"][firsts], np.zeros(len(kept), bool))
    return segments, found["scores"][firsts].tolist()
