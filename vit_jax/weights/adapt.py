"""Fits stored weights to a model. Every array is used, resized, reset or dropped by name."""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vit_jax.core.errors import UserError, a_few
from vit_jax.core.trees import Variables, is_within, named_leaves, select, whole_modules
from vit_jax.layers.resize import resize_grid
from vit_jax.weights.description import HEAD, TEACHER, Arrays, Stored

_MODEL_COLLECTIONS = ("params", "batch_stats")


class Adaptation:
    """A model's `adapt` says here what may differ. Any other difference is an error.

    Parts of the model are given as globs of paths, such as "head" or "encoder/block_*/gate".

    Attributes:
      arrays, wanted: the source's arrays and the model's shapes, by names like "params/head/bias".
      before, after: the options of the source and of the model.
      keep_head: the model has the source's classes. Set it to False if their layer no longer fits.
      notes: what the user is told.
    """

    def __init__(
        self,
        stored: Stored,
        target: Variables,
        before: Mapping[str, Any],
        after: Mapping[str, Any],
        *,
        keep_head: bool,
    ) -> None:
        used = {*target, *_MODEL_COLLECTIONS}  # A run may also have saved, say, its teacher.
        self.arrays = {name: x for name, x in stored.arrays.items() if name.split("/")[0] in used}
        self.wanted, self.before, self.after = named_leaves(target), before, after
        if TEACHER not in target["params"]:
            self.arrays = {k: x for k, x in self.arrays.items() if k.split("/")[1] != TEACHER}
        self.source, self.notes, self.keep_head = stored.source, list(stored.notes), keep_head
        self._scope, self._allowed, self._reset = "", list[str](), list[str]()

    def changed(self, *options: str) -> bool:
        return any(self.before.get(option) != self.after.get(option) for option in options)

    def allow(self, *parts: str) -> None:
        """The source may lack these, or have them where the model does not."""
        self._allowed += [self._scope + part for part in parts]

    def reset(self, *parts: str) -> None:
        """These start afresh, whatever the source has."""
        self._reset += [self._scope + part for part in parts]

    def resize(self, part: str, what: str) -> None:
        """Interpolates the tables [..., D] of that name whose other sizes have changed."""
        method, notes = self.after.get("position_resize", "bicubic"), set()
        for name in self.arrays.keys() & self.wanted.keys():
            old, new = self.arrays[name].shape[:-1], self.wanted[name].shape[:-1]
            if old != new and len(old) == len(new) and is_within(_path(name), [self._scope + part]):
                self.arrays[name] = resize_grid(self.arrays[name], new, method)
                sizes = " to ".join("x".join(map(str, size)) for size in (old, new))
                notes.add(f"Resized the {what} from {sizes} ({method}).")
        self.notes += sorted(notes)

    def name(self, path: str) -> str:
        """That of a parameter, in `arrays` and in `wanted`."""
        return f"params/{self._scope}{path}"

    @contextlib.contextmanager
    def inside(self, scope: str) -> Iterator[None]:
        """Meanwhile, parts are named as the module at `scope`, such as "backbone/", names them."""
        outer, self._scope = self._scope, self._scope + scope
        yield
        self._scope = outer

    def move(self, old: str, new: str) -> None:
        """Takes only the source's arrays in the scope `old`, and puts them into the scope `new`."""
        taken = {name: x for name, x in self.arrays.items() if _path(name).startswith(old)}
        self._tell("Dropped", self.arrays.keys() - taken.keys(), self.arrays)
        self.arrays = {name.replace(f"/{old}", f"/{new}", 1): x for name, x in taken.items()}

    def finish(self, new_params: Sequence[str] = (), *, zero_head: bool = False) -> Arrays:
        """The model's arrays. One that is left out is to be initialised afresh."""
        self.resize("*time_positions/grid", "positions in time")
        self.resize("*positions/grid", "positions")
        new = select([*map(_path, self.wanted)], new_params, "new_params")
        arrays, wanted = {}, self.wanted
        for name, array in sorted(self.arrays.items()):
            if name not in wanted or is_within(_path(name), self._reset):
                continue
            if array.shape == wanted[name].shape:
                arrays[name] = array
            elif _path(name) not in new:
                raise UserError(
                    f"{name} has the shape {array.shape} in {self.source}, but the model needs "
                    f"{wanted[name].shape}. Leave the model's name and size unset, so that the "
                    "checkpoint decides them."
                )
        dropped, fresh = self.arrays.keys() - wanted.keys(), wanted.keys() - arrays.keys()
        self._refuse({name for name in fresh if _path(name) not in new}, dropped)
        self._tell("Dropped", dropped, self.arrays)
        kernel = HEAD + "kernel"
        is_zeroed = zero_head and kernel in fresh
        drawn = {name for name in fresh if not (is_zeroed and name.startswith(HEAD))}
        self._tell("Initialised afresh", drawn, wanted)
        if is_zeroed:
            arrays[kernel] = np.zeros(wanted[kernel].shape, np.float32)
            self.notes.append(f"Reset the head to zeros, for {wanted[kernel].shape[-1]} classes.")
        return arrays

    def _refuse(self, fresh: set[str], dropped: set[str]) -> None:
        free, faults = self._allowed + self._reset, []
        missing = sorted(name for name in fresh if not is_within(_path(name), free))
        spare = sorted(name for name in dropped if not is_within(_path(name), free))
        if spare:
            faults.append(f"holds arrays that the model has no place for: {a_few(spare)}")
        if missing:
            parts = whole_modules([*map(_path, missing)], map(_path, self.wanted))
            globs = ",".join(dict.fromkeys(re.sub(r"_\d+", "_*", part) for part in parts))
            faults.append(
                f"lacks arrays that the model needs: {a_few(missing)}. If they are meant to be "
                f"new, set new_params='{globs}'"
            )
        if faults:
            raise UserError(f"{self.source} {'. It also '.join(faults)}.")

    def _tell(self, fate: str, names: Collection[str], among: Iterable[str]) -> None:
        if parts := whole_modules([*map(_path, names)], map(_path, among)):
            self.notes.append(f"{fate}: {a_few(parts, 12)}.")


def _path(name: str) -> str:
    return name.partition("/")[2]
