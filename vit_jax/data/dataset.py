"""A labelled image data set, whatever layout it was read from."""

import dataclasses
import hashlib
import os
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vit_jax.errors import UserError, unknown

HOLDOUT_SHARE = 0.2
HOLDOUT_MOST = 10_000
_SPLIT_SEED = 0  # Not the run's seed, so that all runs and `evaluate` agree on the split.

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_name(name: str) -> str | None:
    """Gives "train", "val" or "test" for their usual spellings."""
    return _SPLIT_NAMES.get(name.strip().lower())


def class_name(text: str) -> str:
    """Spellings that look alike become one: macOS's decomposed accents, no-break spaces, NULs."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", "").split())


def is_numeral(name: str) -> bool:
    return name.isascii() and name.isdigit()


@dataclasses.dataclass(frozen=True)
class Examples:
    """`images` holds uint8 pixels [N, H, W, C] or N file paths; `labels` [N] are class indices."""

    images: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.images[index], self.labels[index]

    def __repr__(self) -> str:
        return f"Examples({len(self)} images)"

    def take(self, which: np.ndarray) -> "Examples":
        return Examples(self.images[which], self.labels[which])

    def relabel(self, new_index: np.ndarray) -> "Examples":
        return Examples(self.images, new_index[self.labels].astype(np.int32))

    def hold_out(self) -> tuple["Examples", "Examples"]:
        """(the rest, a seeded slice of every class). A class of one example stays in the rest."""
        share = min(HOLDOUT_SHARE, HOLDOUT_MOST / len(self))
        if self.images.dtype == object:
            # By name, so that adding or removing a file moves at most one other across the split.
            names = (os.fsencode(os.path.basename(file)) for file in self.images)
            order = np.argsort([hashlib.sha256(name).hexdigest() for name in names], kind="stable")
        else:
            # RandomState's stream, unlike Generator's, is the same in every NumPy release.
            order = np.random.RandomState(_SPLIT_SEED).permutation(len(self))
        order = order[np.argsort(self.labels[order], kind="stable")]
        held = np.zeros(len(self), bool)
        for members in np.split(order, np.cumsum(np.bincount(self.labels))):
            if len(members) > 1:
                held[members[: max(round(share * len(members)), 1)]] = True
        return self.take(~held), self.take(held)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """
    Attributes:
      splits: some of "train", "val" and "test"; or "all" alone, for data that came unsplit.
      classes: one list for all splits.
      indexed: the class names are numbers from a table, meant as a checkpoint's class indices.
    """

    name: str
    splits: Mapping[str, Examples]
    classes: tuple[str, ...]
    indexed: bool = False

    @classmethod
    def from_names(
        cls, name: str, splits: Mapping[str, tuple[Any, Sequence[str]]], indexed: bool = False
    ) -> "Dataset":
        """From the images and the class name of each, by split."""
        classes = sorted({label for _, labels in splits.values() for label in labels})
        if all(map(is_numeral, classes)):
            classes.sort(key=int)
        index = {label: number for number, label in enumerate(classes)}
        examples = {}
        for split, (images, labels) in splits.items():
            if not len(labels):
                raise UserError(f"The data set {name} has no examples in its split {split!r}.")
            array = images if isinstance(images, np.ndarray) else np.array(images, object)
            examples[split] = Examples(array, np.array([index[each] for each in labels], np.int32))
        return cls(name, examples, tuple(classes), indexed)

    def split(self, name: str) -> Examples:
        """The "holdout" is a slice of "train". In unsplit data it is "test", the rest "train"."""
        name = split_name(name) or name
        if name in self.splits:
            return self.splits[name]
        unsplit = "all" in self.splits
        if name == "holdout" or (unsplit and name in ("train", "test")):
            rest, held = self._whole_train().hold_out()
            return rest if name == "train" else held
        known = [*self.splits, *(("train", "test") if unsplit else ()), "holdout"]
        raise unknown(f"split of {self.name}", name, known)

    def for_training(self, eval_split: str) -> tuple[Examples, Examples]:
        """The examples to train on, and those to evaluate on."""
        if eval_split == "holdout":
            return self._whole_train().hold_out()
        self._whole_train()
        return self.split("train"), self.split(eval_split)

    def first_split(self, *names: str) -> str:
        """The first of `names` that the data has, or else "holdout"."""
        return next((name for name in names if name in self.splits), "holdout")

    def fingerprint(self) -> str:
        """Tells whether the training examples are the same, wherever their folder has moved."""
        examples = self._whole_train()
        digest = hashlib.sha256(examples.labels.tobytes())
        if examples.images.dtype == object:
            digest.update(os.fsencode("\0".join(map(os.path.basename, examples.images))))
        else:
            digest.update(examples.images.tobytes())
        return digest.hexdigest()[:16]

    def _whole_train(self) -> Examples:
        for name in ("train", "all"):
            if name in self.splits:
                return self.splits[name]
        raise UserError(
            f"The data set {self.name} has no train split, only {', '.join(self.splits)}."
        )
