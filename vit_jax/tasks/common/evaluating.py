"""Opens a data set for a model, and finds the examples in it that the model has not seen."""

import contextlib
import dataclasses
from collections.abc import Mapping

from vit_jax.core.errors import UserError
from vit_jax.core.log import log
from vit_jax.data import leaks
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset, Examples
from vit_jax.data.memory import Memory
from vit_jax.data.sources.layouts import ROLES, open_dataset
from vit_jax.io.files import PathLike
from vit_jax.tasks.common.classes import place_classes
from vit_jax.weights.description import Description


def open_for(
    description: Description,
    dataset: PathLike,
    tfds_data_dir: PathLike | None = None,
    columns: Mapping[str, str] | None = None,
) -> Dataset:
    """The data as the model's run read it, with a holdout that the model was not trained on."""
    chosen = Columns.of_model(description.columns, columns, ROLES)
    media, former = description.preprocessing.media, None
    # Only the reading that the model was trained with gives its fingerprint.
    if description.data_fingerprint and not description.memory:
        with contextlib.suppress(UserError):
            former = open_dataset(dataset, tfds_data_dir, media, Columns(as_released=True))
            chosen = dataclasses.replace(chosen, usual=former.columns)
    data = open_dataset(dataset, tfds_data_dir, media, chosen)
    return data.knowing(description.memory or recalled(description, data, former))


def recalled(description: Description, data: Dataset, former: Dataset | None) -> Memory:
    """What can be told of a model that does not list what it was trained on."""
    if (
        former
        and former.splits.keys() & {"train", "all"}
        and former.fingerprint() == description.data_fingerprint
    ):
        return leaks.recovered(former.whole_train(), was_held_out=description.kept_a_holdout)
    has_train = data.splits.keys() & {"train", "all"}
    if (
        description.data_fingerprint
        and data.classes == description.labels
        and has_train == data.splits.keys()
    ):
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


def to_score(
    description: Description, data: Dataset, split: str | None, include_seen: bool, plural: str = ""
) -> tuple[Examples, int | None]:
    """As `examples_for`, but labelled with the model's own indices."""
    split = split or default_split(data)
    examples, seen = examples_for(data, split, include_seen=include_seen)
    if data.classes or description.num_classes:
        examples = examples.relabel(place_classes(data, description, examples.classes_present()))
    plural = plural or description.preprocessing.media.plural
    log.info(f"Evaluating {len(examples):,} {plural} of {data.name}, split {split!r}.")
    return examples, seen


def unlabelled_to_score(
    data: Dataset, model: Description, split: str | None, include_seen: bool
) -> tuple[Examples, int | None]:
    """As `to_score`, for a model that has no use for the data's classes."""
    data, split = (
        data.knowing(model.memory or Memory(is_partial=True)),
        split or default_split(data),
    )
    examples, seen = examples_for(data, split, include_seen=include_seen)
    log.info(
        f"Evaluating {len(examples):,} {model.preprocessing.media.plural} of {data.name}, "
        f"split {split!r}."
    )
    return examples, seen


def default_split(data: Dataset) -> str:
    return data.first_split("test", "val", "all", "train")
