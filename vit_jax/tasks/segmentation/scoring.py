"""mIoU, from one confusion matrix over all labelled pixels of all images."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables
from vit_jax.data.dataset import NO_LABEL, Examples
from vit_jax.data.unreadable import Faults
from vit_jax.runtime import hosts, meshes
from vit_jax.tasks.segmentation import drawing
from vit_jax.tasks.segmentation.inference import Labeller
from vit_jax.training import stopping
from vit_jax.training.evaluation import counts
from vit_jax.weights.description import Description


def confusion(labels: np.ndarray, predictions: np.ndarray, classes: int) -> np.ndarray:
    """[true, predicted], in pixels."""
    labelled = labels != NO_LABEL
    pairs = labels[labelled].astype(np.int64) * classes + predictions[labelled]
    return np.bincount(pairs, minlength=classes**2).reshape(classes, classes)


def summarise(matrix: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """A class that is neither labelled nor predicted has an `iou` of NaN, and does not count."""
    right = np.diag(matrix)
    names = [name if names.count(name) == 1 else f"{name} ({n})" for n, name in enumerate(names)]
    with np.errstate(invalid="ignore"):
        iou = right / (matrix.sum(0) + matrix.sum(1) - right)
        return {
            "miou": float(np.nansum(iou) / np.isfinite(iou).sum()),
            "pixel_accuracy": float(right.sum() / matrix.sum()),
            "iou": dict(zip(names, iou.tolist(), strict=False)),
        }


class MaskEvaluator:
    """Call it with the variables and the mesh. `samples` is how many pictures host 0 adds.

    Images differ in size, so each device takes whole ones, with a copy of the weights.

    Attributes:
      matrix: of the last call, as `confusion` gives it.
      by_image: of the last call, each image's (place, mIoU, pixel accuracy), in order.
    """

    def __init__(
        self, labeller: Labeller, description: Description, examples: Examples, samples: int = 0
    ) -> None:
        self._labeller, self._description, self._examples = labeller, description, examples
        self.identity = len(examples), examples.fingerprint()
        self._samples = samples

    def __call__(self, variables: Variables, mesh: Mesh) -> dict[str, Any]:
        hosts.check_same({"the evaluation data": self.identity})
        whole = jax.device_put(variables, meshes.replicated(mesh))
        classes = self._description.num_classes
        copies = [
            jax.tree.map(lambda x, n=n: x.addressable_data(n), whole)
            for n in range(len(mesh.local_devices))
        ]
        first = sum(hosts.gather(len(copies))[: jax.process_index()])
        turns = range(first, first + len(self._examples), mesh.size)
        matrix, pictures = np.zeros((classes, classes), np.int64), dict[str, np.ndarray]()
        faults, by_image = Faults(len(self._examples), "It is left out"), []
        score = functools.partial(self._score, faults)
        with ThreadPoolExecutor(len(copies)) as threads:
            for start in hosts.progress(turns, "Evaluating"):
                indices = range(start, len(self._examples))[: len(copies)]
                results: Any = functools.partial(list, threads.map(score, copies, indices))
                for index, pixels, picture in filter(None, hosts.everywhere(results)):
                    matrix += pixels
                    pictures |= picture
                    own = summarise(pixels, ())
                    by_image.append((index, own["miou"], own["pixel_accuracy"]))
                stopping.check()
        self.matrix = np.sum(hosts.gather(matrix.tolist()), 0)
        self.by_image = sorted(row for part in hosts.gather(by_image) for row in part)
        counted = counts(len(self.by_image), len(self._examples))
        return summarise(self.matrix, self._description.names) | counted | pictures

    def _score(
        self, faults: Faults, variables: Variables, index: int
    ) -> tuple[int, np.ndarray, dict[str, np.ndarray]] | None:
        try:
            image, labels = self._examples[index]
            predicted = self._labeller(variables, image)
        except UserError as error:
            faults.note(index, error)
            return None
        pictures = {}
        if index < self._samples and hosts.is_leader():
            pictures[f"sample_{index}"] = drawing.comparison(
                image, labels, predicted, self._description
            )
        return index, confusion(labels, predicted, self._description.num_classes), pictures
