"""A labelled data set, whatever layout it was read from."""

import abc
import dataclasses
import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from vit_jax.core.errors import UserError, unknown
from vit_jax.data import identities
from vit_jax.data.manifest import Divisible, Listed, Manifest
from vit_jax.data.memory import Memory
from vit_jax.data.names import sort_classes, split_name
from vit_jax.data.strings import Strings
from vit_jax.data.summary import Summary

NO_LABEL = -1  # Fills up the rows of multi-label data.
HOLDOUT_SHARE = 0.2
HOLDOUT_MOST = 10_000
NO_MEMORY = Memory()
_SPLIT_SEED = 0  # Not the run's seed, so that all runs and `evaluate` agree on the split.

Names = str | tuple[str, ...]  # Of an image's class, or of its classes.


class Entries(NamedTuple):
    """What a reader has found for one split: files or an array, their labels, and their groups."""

    inputs: Any
    labels: Sequence[Names]
    groups: Sequence[str] | None = None


def can_choose_by(split: str) -> bool:
    """Whether `split` may pick the best checkpoint. Train and test may not: they would flatter."""
    parts = (split_name(part.partition("[")[0]) for part in split.split("+"))
    return "test" not in parts and (split_name(split) or split) not in ("train", "all")


class Examples(Divisible):
    """A sequence of (a file or an array, a class index).

    Multi-label data has an array of indices in the place of one.
    """

    @abc.abstractmethod
    def __getitem__(self, index: int) -> tuple[Any, Any]: ...

    @abc.abstractmethod
    def relabel(self, new_index: np.ndarray) -> "Examples": ...

    @abc.abstractmethod
    def sample(self, count: int) -> "Examples":
        """`count` examples, the same in every run. A larger sample holds a smaller."""

    @abc.abstractmethod
    def classes_present(self) -> np.ndarray: ...

    @abc.abstractmethod
    def fixed_shape(self) -> tuple[int, ...] | None:
        """(H, W, C), where all images are known to have one."""

    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Tells whether the examples are the same, wherever their folder has moved."""

    def input_at(self, index: int) -> Any:
        """The file or array alone, without the work of reading its label."""
        return self[index][0]

    def unlabelled(self) -> "Examples":
        """For a reader of the inputs alone, to whom a missing label is no fault."""
        return self

    def __repr__(self) -> str:
        return f"Examples({len(self)})"


@dataclasses.dataclass(frozen=True, repr=False)
class ListedExamples(Examples, Listed):
    """
    Attributes:
      images: uint8 pixels [N, H, W, C], or N file paths.
      labels: class indices [N]; for multi-label data [N, K], filled up with `NO_LABEL`.
      groups: as in `Manifest`.
      identities: as in `Manifest`, if they have been read.
    """

    images: np.ndarray | Strings
    labels: np.ndarray
    groups: np.ndarray | None = None
    identities: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        label = self.labels[index]
        return self.images[index], label[label != NO_LABEL] if label.ndim else label

    @functools.cached_property
    def manifest(self) -> Manifest:
        found = self.identities
        if found is None and isinstance(self.images, Strings):
            found = identities.of_files(self.images)
        elif found is None:
            found = identities.of_bytes(array.tobytes() for array in np.asarray(self.images))
        return Manifest(found, self.groups, self._strata())

    def take(self, which: np.ndarray) -> Self:
        groups = None if self.groups is None else self.groups[which]
        parts = dict(images=self.images[which], labels=self.labels[which], groups=groups)
        return dataclasses.replace(self, **parts, identities=self.manifest.identities[which])

    def relabel(self, new_index: np.ndarray) -> "ListedExamples":
        if np.array_equal(new_index, np.arange(len(new_index))):
            return self  # Mapped labels stay out of memory.
        labels = np.append(new_index, NO_LABEL).astype(np.int32)[self.labels]
        return dataclasses.replace(self, labels=labels)

    def sample(self, count: int) -> "ListedExamples":
        # From the end of the order, since the holdout is its start.
        return self.take(np.sort(self._shuffled()[-count:]))

    @classmethod
    def of_inputs(cls, inputs: Any, groups: np.ndarray | None = None) -> Self:
        """Without labels."""
        return cls(inputs, np.zeros(len(inputs), np.int32), groups)

    def classes_present(self) -> np.ndarray:
        return np.setdiff1d(self.labels, NO_LABEL)

    def fixed_shape(self) -> tuple[int, ...] | None:
        return None if isinstance(self.images, Strings) else self.images.shape[1:]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.labels.tobytes())
        if isinstance(self.images, Strings):
            for file in self.images:
                digest.update(os.fsencode(os.path.basename(file)) + b"\0")
        else:
            digest.update(self.images.tobytes())
        return digest.hexdigest()[:16]

    def hold_out(self, memory: Memory | None = NO_MEMORY) -> tuple[Self, Self]:
        """A seeded slice of every class. A class of one example stays in the rest."""
        share, manifest = min(HOLDOUT_SHARE, HOLDOUT_MOST / len(self)), self.manifest
        held = manifest.held_out(
            self._shuffled(),
            np.arange(len(self)) if memory is None else manifest.units(),
            lambda count: max(round(share * count), 1) if count > 1 else 0,
            memory or NO_MEMORY,
        )
        return self.take(~held), self.take(held)

    def _shuffled(self) -> np.ndarray:
        if isinstance(self.images, Strings):
            # By name, so that adding or removing a file moves at most one other across the split.
            names = (os.fsencode(os.path.basename(file)) for file in self.images)
            hashes = (hashlib.sha256(name).digest()[:8] for name in names)
            return np.argsort(np.fromiter(hashes, "S8", len(self)), kind="stable")
        # RandomState's stream, unlike Generator's, is the same in every NumPy release.
        return np.random.RandomState(_SPLIT_SEED).permutation(len(self))

    def _strata(self) -> np.ndarray:
        """Each example's class, or its rarest one, so that every class keeps one to train on."""
        if self.labels.ndim == 1 or not len(self):
            return self.labels.ravel()
        shifted = self.labels - NO_LABEL
        counts = np.bincount(shifted.ravel())
        counts[0] = counts.max() + 1
        return shifted[np.arange(len(self)), counts[shifted].argmin(1)]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """
    Attributes:
      splits: some of "train", "val" and "test"; or "all" alone, for data that came unsplit.
      classes: one list for all splits. Data without labels has none.
      ordered: the data itself numbers its classes, in this order. Others are merely sorted.
      multi_label: an image has any number of classes.
      layout, columns: how it was read, and the column or level of folders in each role.
      memory: of the model that its holdout is for. None gives the holdout of 0.1.0.
      notes: what else its reader has to tell, such as what it left out.
    """

    name: str
    splits: Mapping[str, Examples]
    classes: tuple[str, ...]
    ordered: bool = False
    multi_label: bool = False
    layout: str = "arrays"
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    memory: Memory | None = NO_MEMORY
    notes: Sequence[str] = ()

    @classmethod
    def from_names(cls, name: str, splits: Mapping[str, Entries], **more: Any) -> "Dataset":
        named = {
            split: [(each,) if isinstance(each, str) else each for each in entries.labels]
            for split, entries in splits.items()
        }
        every = [names for rows in named.values() for names in rows]
        classes = sort_classes(label for names in every for label in names)
        index = {label: number for number, label in enumerate(classes)}
        multi_label, most = any(len(names) != 1 for names in every), max(map(len, every), default=1)
        examples = {}
        for split, (images, _, groups) in splits.items():
            rows = [[index[n] for n in x] + [NO_LABEL] * (most - len(x)) for x in named[split]]
            table = np.array(rows, np.int32).reshape(len(images), most)
            array = images if isinstance(images, np.ndarray) else Strings.of(images)
            labels = table if multi_label else table[:, 0]
            examples[split] = ListedExamples(array, labels, identities.of_groups(groups))
        return cls(name, examples, tuple(classes), multi_label=multi_label, **more)

    def __post_init__(self) -> None:
        if empty := [split for split, examples in self.splits.items() if not len(examples)]:
            raise UserError(f"The data set {self.name} has no examples in its split {empty[0]!r}.")

    def knowing(self, memory: Memory | None) -> Self:
        return dataclasses.replace(self, memory=memory)

    def trained_on(self, split: str | None) -> "Dataset":
        """With `split` in the place of "train"."""
        if split is None:
            return self
        return dataclasses.replace(self, splits={**self.splits, "train": self.split(split)})

    def split(self, name: str) -> Examples:
        """The "holdout" is a slice of "train". In unsplit data it is "test", the rest "train"."""
        name = split_name(name) or name
        if name in self.splits:
            return self.splits[name]
        unsplit = "all" in self.splits
        if name == "holdout" or (unsplit and name in ("train", "test")):
            rest, held = self.whole_train().hold_out(self.memory)
            return rest if name == "train" else held
        known = [*self.splits, *(("train", "test") if unsplit else ()), "holdout"]
        hint = f"Known: {', '.join(known)}. Only a TFDS data set takes slices."
        raise unknown(f"split of {self.name}", name, known, hint if "[" in name else "")

    def for_training(self, eval_split: str) -> tuple[Examples, Examples]:
        """The examples to train on, and those to evaluate on."""
        if eval_split == "holdout":
            return self.whole_train().hold_out(self.memory)
        self.whole_train()  # Raises the clearer error if there is no train split.
        return self.split("train"), self.split(eval_split)

    def is_slice_of_train(self, split: str) -> bool:
        is_test = "all" in self.splits and split_name(split) == "test"
        return split not in self.splits and (split == "holdout" or is_test)

    def summary(self) -> Summary:
        sizes = {split: len(examples) for split, examples in self.splits.items()}
        return Summary(self.name, self.layout, self.columns, self.classes, sizes, self.notes)

    def first_split(self, *names: str) -> str:
        """The first of `names` that the data has, or else "holdout"."""
        return next((name for name in names if name in self.splits), "holdout")

    def fingerprint(self) -> str:
        return self.whole_train().fingerprint()

    def whole_train(self) -> Examples:
        for name in ("train", "all"):
            if name in self.splits:
                return self.splits[name]
        others = ", ".join(self.splits)
        raise UserError(f"The data set {self.name} has no train split, only {others}.")
