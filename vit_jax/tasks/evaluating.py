"""`evaluate`, for a classifier or a segmenter."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from vit_jax.core.errors import UserError
from vit_jax.core.log import log
from vit_jax.data import leaks
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset, Examples
from vit_jax.data.masks.dataset import open_masks
from vit_jax.data.memory import Memory
from vit_jax.data.sources.layouts import ROLES, open_dataset
from vit_jax.io.files import PathLike
from vit_jax.runtime import meshes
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
    seen: int | None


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
    include_seen: bool = False,
    columns: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """The `accuracy` (0 to 1), the softmax `loss` and the `count` of examples, on all devices.

    `seen` is how many examples the model was trained on, or None if that is not known. They are
    neither scored nor counted.

    A video counts once, with the mean logits of the `views` that `net` was loaded with.
    Multi-label data gives `map` and `precision_at_1` for the accuracy, and the sigmoid loss. A
    segmenter gives `miou`, `pixel_accuracy`, `count`, and the `iou` of each class.

    Args:
      net: from `load`.
      dataset: a folder, a table, "tfds:NAME" or "digits".
      split: by default "test", or else "val". Data without either is taken whole.
      batch: does not change the result.
      shots: in place of the head, fit a linear one to so many training images of each class. The
        result is `accuracy`, `count` and `shots`.
      tfds_data_dir: where TFDS keeps its data sets.
      window, scales, flip: for a segmenter, as in `segment`.
      ignore_label: the value of the pixels that a segmenter's masks leave unlabelled.
      include_seen: also score the examples that the model was trained on.
      columns: as the config's, such as {"label": "species"}. By default as in training.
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
    data = open_for(known, dataset, tfds_data_dir, ignore_label, columns)
    variables = meshes.place(net.variables, meshes.replicated(mesh := meshes.create_mesh()))
    if shots is None:
        chosen = scorer(net, data, split or default_split(data), batch, include_seen, **views)
        return chosen.run(variables, mesh) | {"seen": chosen.seen}
    split = split or data.first_split("test", "val")
    episode = fewshot.Episode(data, split, [shots], include_seen=include_seen)
    log.info(f"Fitting a linear head to {len(episode):,} examples, for the split {split!r}.")
    score = fewshot.FewShot(episode, net.model, net.preprocess, _batch(batch, known))
    result = dict(accuracy=score(variables, mesh)[shots], count=len(episode.test), shots=shots)
    return result | {"seen": episode.seen if known.memory else episode.seen or None}


def open_for(
    known: Description,
    dataset: PathLike,
    tfds_data_dir: PathLike | None = None,
    ignore_label: int | None = _AS_TRAINED,
    columns: Mapping[str, str] | None = None,
) -> Dataset:
    """The data as the model's run read it, with a holdout that the model was not trained on."""
    chosen = Columns.of_model(known.columns, columns, ROLES)
    if known.segmenting:
        chosen.refuse_for(dataset)
        ignored = known.segmenting.ignore_label if ignore_label == _AS_TRAINED else ignore_label
        masks = open_masks(dataset, ignored, known.num_classes)
        former: Dataset | None = masks if known.data_fingerprint else None
        return masks.knowing(known.memory or _recalled(known, masks, former))
    media, former = known.preprocessing.media, None
    if known.data_fingerprint and not known.memory:  # Only its own reading has its fingerprint.
        with contextlib.suppress(UserError):
            former = open_dataset(dataset, tfds_data_dir, media, Columns(as_released=True))
            chosen = dataclasses.replace(chosen, usual=former.columns)
    data = open_dataset(dataset, tfds_data_dir, media, chosen)
    return data.knowing(known.memory or _recalled(known, data, former))


def _recalled(known: Description, data: Dataset, former: Dataset | None) -> Memory:
    """What can be told of a model that does not list what it was trained on."""
    if (
        former
        and former.splits.keys() & {"train", "all"}
        and former.fingerprint() == known.data_fingerprint
    ):
        return leaks.recovered(former.whole_train(), was_held_out=known.kept_a_holdout)
    has_train = data.splits.keys() & {"train", "all"}
    if known.data_fingerprint and data.classes == known.labels and has_train == data.splits.keys():
        log.warning(
            "This model does not record what it was trained on. If that is in "
            f"{data.name}, the score is too high."
        )
    return Memory(is_partial=True)


def examples_for(
    data: Dataset, split: str, *, include_seen: bool = False
) -> tuple[Examples, int | None]:
    """Those of `open_for`'s data to score, and how many the model was trained on."""
    examples, where = data.split(split), f"the split {split!r} of {data.name}"
    if not len(examples) and data.is_slice_of_train(split):
        examples = leaks.holdout_of(data.whole_train(), data.memory)
    train = data.splits.get("train") if "group" in data.columns else None
    return leaks.check_evaluation(
        examples, data.memory, where, include_seen=include_seen, train=train
    )


def scorer(
    net: Pretrained,
    data: Dataset,
    split: str,
    batch: int | None = None,
    include_seen: bool = False,
    **views: Any,
) -> Scorer:
    """For the variables of `net`, or of any model like it."""
    known = net._description
    if not known.num_classes:
        raise UserError("This model has no head, so it cannot classify. Fine-tune it first.")
    examples, seen = examples_for(data, split, include_seen=include_seen)
    examples = examples.relabel(place_classes(data, known, examples.classes_present()))
    net._warn_if_untrained()
    plural = known.preprocessing.media.plural
    log.info(f"Evaluating {len(examples):,} {plural} of {data.name}, split {split!r}.")
    if known.segmenting:
        labeller = Labeller(net.model, known, **views)
        return Scorer(MaskEvaluator(labeller, known, examples), "miou", seen)
    known = dataclasses.replace(known, multi_label=data.multi_label or known.multi_label)
    loss, metric = ("sigmoid", "map") if known.multi_label else ("softmax", "accuracy")
    run = scoring.evaluator(net.model, known, examples, _batch(batch, known), loss)
    return Scorer(run, metric, seen)


def _batch(given: int | None, known: Description) -> int:
    images = 8 if jax.default_backend() == "cpu" else 64
    usual = jax.device_count() * max(images // getattr(known.preprocessing, "frames", 1), 1)
    return usual if given is None else given


def default_split(data: Dataset) -> str:
    return data.first_split("test", "val", "all", "train")
