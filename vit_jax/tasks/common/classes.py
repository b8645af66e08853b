"""Decides which classes a run's head has, and whether the checkpoint's head is kept."""

import dataclasses

import numpy as np

from vit_jax.core.errors import UserError, a_few
from vit_jax.data.classes import MISSING, is_imagenet, match_indices, match_names
from vit_jax.data.dataset import Dataset, Examples
from vit_jax.data.names import is_numeral
from vit_jax.weights.description import Description


@dataclasses.dataclass(frozen=True)
class Classes:
    """`index` gives, for each class of the data, its place among the head's `size` classes."""

    size: int
    labels: tuple[str, ...] | None
    index: np.ndarray
    kept: bool


def choose_classes(
    data: Dataset, train: Examples, init: Description | None, *, keep: bool = False
) -> Classes:
    """The head of `init` if it has the data's class names, or if told to `keep` it."""
    if keep:
        if not (init and init.num_classes):
            raise UserError("keep_head needs an `init` that has a head for this kind of input.")
        index = place_classes(data, init)
        is_whole = np.array_equal(index, np.arange(init.num_classes))
        labels = init.labels or (data.classes if is_whole else None)
        return Classes(init.num_classes, labels, index, kept=True)
    # With one output, data of that one class would hold no example of "no".
    if init and not init.regression and (init.num_classes > 1 or data.multi_label):
        index = _by_name(data, init)
        if sorted(index) == list(range(init.num_classes)):
            return Classes(init.num_classes, init.labels or data.classes, index, kept=True)
    count = len(data.classes)
    if untrained := sorted(set(range(count)) - set(train.classes_present().tolist())):
        names = a_few(data.classes[index] for index in untrained)
        raise UserError(f"These classes of {data.name} have no training example: {names}.")
    if count < 2:
        raise UserError(
            f"{data.name} has only the class {data.classes[0]!r}; two are needed. If the classes "
            "lie within that folder, name it as the data set."
        )
    return Classes(count, data.classes, np.arange(count), kept=False)


def classes_on_resume(data: Dataset, saved: Description) -> Classes:
    if data.multi_label != saved.multi_label:
        raise UserError(
            f"{data.name} has changed between one and several labels an image since the checkpoint."
        )
    index = place_classes(data, saved)
    return Classes(saved.num_classes, saved.labels, index, kept=True)


def place_classes(data: Dataset, model: Description, used: np.ndarray | None = None) -> np.ndarray:
    """The model's index for each class of `data`. Those in `used` (default: all) must have one."""
    check_has_classes(model)
    needed = np.arange(len(data.classes)) if used is None else used
    index = _by_name(data, model)
    if MISSING in index[needed] and not _is_numbered(model):
        if all(is_numeral(data.classes[each]) for each in needed):
            index = match_indices(data.classes, model.num_classes)
        elif model.labels is None and data.ordered and len(data.classes) == model.num_classes:
            index = np.arange(model.num_classes)
        elif model.labels is None:
            raise UserError(
                f"The checkpoint does not name its {model.num_classes} classes, so nothing tells "
                f"which of them {data.classes[needed[0]]!r} of {data.name} is. Give their names "
                "in the checkpoint's order to `evaluate` or `export`, as --labels=a,b,c or "
                "--labels=FILE with a name on each line (in Python: load(source, labels=...)). "
                "Or label the data with the checkpoint's indices."
            )
    if missing := [data.classes[each] for each in needed if index[each] == MISSING]:
        known = f" or its names: {a_few(model.labels)}" if model.labels else ", from 0"
        raise UserError(
            f"These classes of {data.name} are not among the checkpoint's {model.num_classes}, "
            f"or fit more than one: {a_few(missing)}. Label the data with its indices{known}."
        )
    return index


def check_has_classes(model: Description) -> None:
    if model.regression:
        raise UserError("This model predicts values and not classes, so labels cannot score it.")


def _by_name(data: Dataset, model: Description) -> np.ndarray:
    if model.labels is None and model.num_classes == 1000 and is_imagenet(data.classes):
        return np.arange(1000)
    return match_names(data.classes, model.labels or ())


def _is_numbered(model: Description) -> bool:
    """Where classes are named by numbers, as digits are, a number is a name and no index."""
    return model.labels is not None and all(map(is_numeral, model.labels))
