"""What every reader says of its examples, and the one way in which they are held out."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Self

import numpy as np

from vit_jax.data.memory import Memory


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Of one split. Each array has an entry for each example.

    Attributes:
      identities: uint64, by the contents of the model's input. Copies have the same.
      groups: uint64, from `columns.group`; 0 for an example of no group.
      targets: the class, by which a holdout is balanced.
    """

    identities: np.ndarray
    groups: np.ndarray | None = None
    targets: np.ndarray | None = None

    @property
    def copies(self) -> int:
        return len(self.identities) - len(np.unique(self.identities))

    def units(self, ties: np.ndarray | None = None) -> np.ndarray:
        """A number for each example, shared by all that a copy, a group or equal `ties` link."""
        if self.groups is None and ties is None:
            return np.unique(self.identities, return_inverse=True)[1]
        from scipy import sparse

        count, edges = len(self.identities), []
        for keys in (self.identities, self.groups, ties):
            if keys is not None:
                members = np.flatnonzero(keys != 0) if keys is self.groups else np.arange(count)
                _, first, place = np.unique(keys[members], return_index=True, return_inverse=True)
                edges.append([members, members[first[place]]])
        ends = np.concatenate(edges, 1)
        graph = sparse.coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (count, count))
        return sparse.csgraph.connected_components(graph, directed=False)[1]

    def seen(self, memory: Memory) -> np.ndarray:
        """A mask of what was trained on, and of the rest of its groups."""
        seen = memory.has_trained(self.identities)
        if self.groups is None or not seen.any():
            return seen
        return np.isin(units := self.units(), units[seen])

    def held_out(
        self, order: np.ndarray, units: np.ndarray, quota: Callable[[int], int], memory: Memory
    ) -> np.ndarray:
        """A mask of the holdout: in each class, the first `quota(count)` of its units in `order`.

        What `memory` has held out stays so, and what it has trained on is never taken. The examples
        that are new to it give only their own share.
        """
        if not len(units):
            return np.zeros(0, bool)
        targets = np.zeros(len(units), int) if self.targets is None else self.targets
        sizes = np.bincount(units)
        was_held = np.bincount(units, memory.has_held(self.identities)) > 0
        was_trained = np.bincount(units, memory.has_trained(self.identities)) > 0
        barred = was_trained | (2 * sizes > max(len(units), 2))  # Or over half of all examples.
        ranked = order[np.sort(np.unique(units[order], return_index=True)[1])]  # One of each unit.
        ranked = ranked[np.lexsort((~was_held[units[ranked]], targets[ranked]))]
        chosen = np.zeros(len(sizes), bool)
        for members in np.split(units[ranked], np.cumsum(np.bincount(targets[ranked]))):
            free = members[~barred[members]]
            old = int(was_held[free].sum())
            chosen[free[: min(quota(len(members)), old + quota(len(free) - old))]] = True
        for target in np.setdiff1d(targets, targets[~chosen[units]]):  # A group took all of it.
            chosen[units[np.argmax(targets == target)]] = False
        return chosen[units]


class Divisible(abc.ABC):
    """Examples that can be kept apart from what a model was trained on."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def hold_out(self, memory: Memory | None = ...) -> tuple[Self, Self]:
        """(the rest, a slice that is the same in every run). With None, the slice of 0.1.0."""

    @abc.abstractmethod
    def remembered(self) -> Memory:
        """What a model remembers once it is trained on these."""

    @abc.abstractmethod
    def unseen(self, memory: Memory) -> Self: ...

    def apart_from(self, train: Self, memory: Memory) -> Self:
        """Without the examples whose group has an example in `train` that was trained on."""
        return self


class Listed(Divisible):
    """Examples that have a manifest."""

    @property
    @abc.abstractmethod
    def manifest(self) -> Manifest: ...

    @abc.abstractmethod
    def take(self, which: np.ndarray) -> Self: ...

    def remembered(self) -> Memory:
        return Memory.of(self.manifest.identities)

    def unseen(self, memory: Memory) -> Self:
        if not (len(memory.trained) or len(memory.held)):  # Then no file need be read.
            return self
        seen = self.manifest.seen(memory)
        return self.take(~seen) if seen.any() else self

    def apart_from(self, train: Self, memory: Memory) -> Self:
        own, other = self.manifest.groups, train.manifest.groups
        if own is None or other is None:
            return self
        return self.take((own == 0) | ~np.isin(own, other[train.manifest.seen(memory)]))
