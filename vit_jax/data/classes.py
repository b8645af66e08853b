"""Matches a data set's classes with a checkpoint's."""

from collections.abc import Sequence

import numpy as np

from vit_jax.data.names import is_numeral

MISSING = -1


def match_names(classes: Sequence[str], labels: Sequence[str]) -> np.ndarray:
    """For each of `classes`, the index of the one label of that name, or `MISSING`.

    Failing an exact match, case and underscores do not count; "tench" finds "tench, Tinca tinca".
    """
    has_imagenet_labels = len(labels) == 1000 and "tench" in labels[0].lower()
    if tuple(classes) == tuple(labels) or (is_imagenet(classes) and has_imagenet_labels):
        return np.arange(len(classes))
    exact: dict[str, set[int]] = {}
    loose: dict[str, set[int]] = {}
    for index, label in enumerate(labels):
        exact.setdefault(label, set()).add(index)
        for synonym in (label, *label.split(",")):
            loose.setdefault(_plain(synonym), set()).add(index)
    found = [exact.get(name) or loose.get(_plain(name), set()) for name in classes]
    return np.array([min(each) if len(each) == 1 else MISSING for each in found])


def match_indices(classes: Sequence[str], count: int) -> np.ndarray:
    """For each of `classes`, the number that it spells if that is below `count`, or `MISSING`."""
    numbers = (int(name) if is_numeral(name) else MISSING for name in classes)
    return np.array([number if number < count else MISSING for number in numbers])


def _plain(name: str) -> str:
    return name.replace("_", " ").strip().casefold()


def is_imagenet(classes: Sequence[str]) -> bool:
    """ImageNet's folders are WordNet ids, whose sorted order is every checkpoint's class order."""
    return len(classes) == 1000 and (classes[0], classes[-1]) == ("n01440764", "n15075141")
