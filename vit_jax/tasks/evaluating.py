"""`evaluate`, for a classifier or a segmenter."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from vit_jax import meshes
from vit_jax.data.dataset import Dataset
from vit_jax.data.layouts import open_dataset
from vit_jax.data.masks.dataset import open_masks
from vit_jax.errors import UserError
from vit_jax.files import PathLike
from vit_jax.log import log
from vit_jax.tasks import fewshot, scoring
from vit_jax.tasks.heads import place_classes
from vit_jax.tasks.segmentation.inference import Labeller
from vit_jax.tasks.segmentation.scoring import MaskEvaluator
from vit_jax.weights import Pretrained
from vit_jax.weights.stored import Description

_AS_TRAINED: Any = "as trained"


class Scorer(NamedTuple):
    """`run` takes variables and a mesh. Of its results, `metric` is the one to choose by."""

    run: Callable[..., dict[str, Any]]
    metric: str


def evaluate(
    net: Pretrained,
    dataset: PathLike,
    *,
    split: str | None = None,
    batch: int | None = None,
    shots: int | None = None,
    tfds_data_dir: PathLike | None = None,
    window: str | None = None,
    scales: Sequence[float] | None = None,
    flip: bool = False,
    ignore_label: int | None = _AS_TRAINED,
) -> dict[str, Any]:
    """The `accuracy` (0 to 1), the softmax `loss` and the `count` of examples, on all devices.

    A video counts once, with the mean logits of the `views` that `net` was loaded with.
    Multi-label data gives `map` and `precision_at_1` for the accuracy, and the sigmoid loss. A
    segmenter gives `miou`, `pixel_accuracy`, `count`, and the `iou` of each class.

    Args:
      net: from `load`.
      dataset: a folder, a table, "tfds:NAME" or "digits".
      split: by default "test", or else "val". Data without either is evaluated whole, unless `net`
        was trained on it: then only the slice that training held out.
      batch: does not change the result.
      shots: in place of the head, fit a linear one to so many training images of each class. The
        result is `accuracy`, `count` and `shots`.
      tfds_data_dir: where TFDS keeps its data sets.
      window, scales, flip: for a segmenter, as in `segment`.
      ignore_label: the value of the pixels that a segmenter's masks leave unlabelled.
    """
    known, views = net._description, dict(window=window, scales=scales, flip=flip)
    if known.segmenting and shots is not None:
        raise UserError(
            f"Few-shot evaluation is for classifiers, and {known.model} is a segmenter."
        )
    if not known.segmenting and (
        window or scales is not None or flip or ignore_label != _AS_TRAINED
    ):
        raise UserError("window, scales, flip and ignore_label are for a segmenter only.")
    data, mesh = open_for(known, dataset, tfds_data_dir, ignore_label), meshes.create_mesh()
    variables = meshes.place(net.variables, meshes.replicated(mesh))
    if shots is None:
        split = split or default_split(data, known)
        return scorer(net, data, split, batch, **views).run(variables, mesh)
    split = split or data.first_split("test", "val")
    episode = fewshot.Episode(data, split, [shots])
    log.info(f"Fitting a linear head to {len(episode):,} examples, for the split {split!r}.")
    score = fewshot.FewShot(episode, net.model, net.preprocess, _batch(batch, known))
    return {"accuracy": score(variables, mesh)[shots], "count": len(episode.test), "shots": shots}


def open_for(
    known: Description,
    dataset: PathLike,
    tfds_data_dir: PathLike | None,
    ignore_label: int | None = _AS_TRAINED,
) -> Dataset:
    if not known.segmenting:
        return open_dataset(dataset, tfds_data_dir, known.preprocessing.media)
    if ignore_label == _AS_TRAINED:
        ignore_label = known.segmenting.ignore_label
    return open_masks(dataset, ignore_label, known.num_classes)


def scorer(
    net: Pretrained, data: Dataset, split: str, batch: int | None = None, **views: Any
) -> Scorer:
    """For the variables of `net`, or of any model like it."""
    known = net._description
    if not known.num_classes:
        raise UserError("This model has no head, so it cannot classify. Fine-tune it first.")
    examples = data.split(split)
    if not len(examples):
        raise UserError(f"The split {split!r} of {data.name} is empty.")
    examples = examples.relabel(place_classes(data, known, examples.classes_present()))
    net._warn_if_untrained()
    plural = known.preprocessing.media.plural
    log.info(f"Evaluating the {len(examples):,} {plural} of {data.name}, split {split!r}.")
    if known.segmenting:
        return Scorer(MaskEvaluator(Labeller(net.model, known, **views), known, examples), "miou")
    known = dataclasses.replace(known, multi_label=data.multi_label or known.multi_label)
    loss, metric = ("sigmoid", "map") if known.multi_label else ("softmax", "accuracy")
    return Scorer(scoring.evaluator(net.model, known, examples, _batch(batch, known), loss), metric)


def _batch(given: int | None, known: Description) -> int:
    images = 8 if jax.default_backend() == "cpu" else 64
    usual = jax.device_count() * max(images // getattr(known.preprocessing, "frames", 1), 1)
    return usual if given is None else given


def default_split(data: Dataset, model: Description) -> str:
    split = data.first_split("test", "val", "all", "train")
    if split in ("test", "val"):
        return split
    if data.fingerprint() == model.data_fingerprint:
        return "holdout"
    if model.data_fingerprint and data.classes == model.labels:
        log.warning(
            f"{data.name} has the model's classes but not exactly its training files, so all of it "
            "is evaluated. If the model was trained on most of it, add --split=holdout."
        )
    return split
