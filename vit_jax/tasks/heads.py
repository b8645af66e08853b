"""Decides which classes a run's head has, and whether the checkpoint's head is kept."""

import dataclasses

import numpy as np

from vit_jax.data.classes import MISSING, match_indices, match_names
from vit_jax.data.dataset import Dataset, Examples, is_numeral
from vit_jax.errors import UserError, some
from vit_jax.log import log
from vit_jax.weights.stored import Description


@dataclasses.dataclass(frozen=True)
class Head:
    """`index` gives, for each class of the data, its place among the head's `size` classes."""

    size: int
    labels: tuple[str, ...] | None
    index: np.ndarray
    kept: bool


def choose(data: Dataset, train: Examples, init: Description | None, *, reset: bool) -> Head:
    if init and init.num_classes and not reset and (head := _keep(data, init)):
        return head
    count = len(data.classes)
    if untrained := sorted(set(range(count)) - set(train.classes_present().tolist())):
        names = some(data.classes[index] for index in untrained)
        raise UserError(f"These classes of {data.name} have no training example: {names}.")
    if count < 2:
        raise UserError(
            f"{data.name} has only the class {data.classes[0]!r}; two are needed. If the classes "
            "lie within that folder, name it as the data set."
        )
    return Head(count, data.classes, np.arange(count), kept=False)


def for_resume(data: Dataset, saved: Description) -> Head:
    if data.multi_label != saved.multi_label:
        raise UserError(
            f"{data.name} has changed between one and several labels an image since the checkpoint."
        )
    index = place_classes(data, saved)
    if data.fingerprint() != saved.data_fingerprint:
        log.warning(
            f"The files of {data.name} have changed since the checkpoint. The run goes on, in "
            "another order."
        )
    return Head(saved.num_classes, saved.labels, index, kept=True)


def place_classes(data: Dataset, model: Description, used: np.ndarray | None = None) -> np.ndarray:
    """The model's index for each class of `data`. Those in `used` (default: all) must have one."""
    index = _match(data, model, used, numerals_are_indices=True)
    needed = range(len(index)) if used is None else used
    if missing := [data.classes[each] for each in needed if index[each] == MISSING]:
        known = f": {some(model.labels)}" if model.labels else ", which are unnamed"
        raise UserError(
            f"These classes of {data.name} are not among the checkpoint's {model.num_classes}, "
            f"or fit more than one: {some(missing)}. Label the data with its indices or its "
            f"names{known}."
        )
    return index


def _keep(data: Dataset, init: Description) -> Head | None:
    index = _match(data, init, None, numerals_are_indices=data.indexed)
    covered = len(set(index.tolist()) - {MISSING})
    if covered == len(index) == init.num_classes:
        return Head(init.num_classes, init.labels or data.classes, index, kept=True)
    if not data.indexed or _is_numbered(init):
        return None
    own_classes = "If they are classes of your own, add --config.reset_head=true."
    if MISSING in index:
        raise UserError(
            f"The labels of {data.name} are read as indices into the checkpoint's "
            f"{init.num_classes} classes, and {data.classes[-1]} is beyond them. {own_classes}"
        )
    log.warning(
        f"The labels of {data.name} are read as indices of {covered} of the checkpoint's "
        f"{init.num_classes} classes. {own_classes}"
    )
    return Head(init.num_classes, init.labels, index, kept=True)


def _match(
    data: Dataset, model: Description, used: np.ndarray | None, *, numerals_are_indices: bool
) -> np.ndarray:
    """By name, or else by number. Unnamed classes are the data's if there are as many."""
    needed = slice(None) if used is None else used
    by_name = match_names(data.classes, model.labels or ())
    if MISSING not in by_name[needed]:
        return by_name
    by_index = match_indices(data.classes, model.num_classes)
    all_fit = MISSING not in by_index[needed]
    if numerals_are_indices and not _is_numbered(model) and (data.indexed or all_fit):
        return by_index
    if model.labels is None and len(data.classes) == model.num_classes:
        return np.arange(model.num_classes)
    return by_name


def _is_numbered(model: Description) -> bool:
    """Where classes are named by numbers, as digits are, a number is a name and no index."""
    return model.labels is not None and all(map(is_numeral, model.labels))
