"""Which parameters a run trains, and how the rest of the model is kept exactly as it is."""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import flax.linen as nn

from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables, modules_above, named_leaves, replace_leaves, select
from vit_jax.layers.roles import Roles

BACKBONE = "backbone"  # In `frozen`: everything but the head.


def trainable_names(names: Collection[str], frozen: Sequence[str], roles: Roles) -> list[str]:
    """The names left once every glob in `frozen` has taken a parameter or a whole module."""
    left, globs = set(names), [str(glob).rstrip("/") for glob in frozen]
    if BACKBONE in globs and BACKBONE not in modules_above(names):
        left, globs = {*filter(roles.in_head, names)}, [x for x in globs if x != BACKBONE]
    left -= select(names, globs, "frozen", f"{BACKBONE!r} stands for all but the head.")
    if not left:
        raise UserError(f"frozen={tuple(frozen)} leaves no parameter to train.")
    return sorted(left)


class Frozen:
    """The modules that train none of their parameters, and so keep their statistics too.

    Args:
      names: of all parameters.
      trainable: of those that are trained.
      all_statistics: hold BatchNorm's statistics in the modules that are trained as well.
    """

    def __init__(self, names: Iterable[str], trainable: Iterable[str], all_statistics: bool):
        self._owners, self._trained = modules_above(names), modules_above(trainable)
        self._all_statistics = all_statistics

    def holds(self, module: str) -> bool:
        """A module without parameters goes with the nearest one around it that has some."""
        while module and module not in self._owners:
            module = module.rpartition("/")[0]
        return bool(module) and module not in self._trained

    def using_stored_statistics(self) -> contextlib.AbstractContextManager[None]:
        """Around a training pass: a frozen BatchNorm normalises as it will in evaluation."""

        def call(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            norm = context.module
            is_norm = isinstance(norm, nn.BatchNorm) and context.method_name == "__call__"
            if is_norm and (self._all_statistics or self.holds("/".join(norm.path))):
                # Flax takes the mode from the module or from the call, and refuses to get both.
                object.__setattr__(norm, "use_running_average", None)
                args, kwargs = args[:1], kwargs | {"use_running_average": True}
            return method(*args, **kwargs)

        is_needed = self._all_statistics or self._owners != self._trained
        return nn.intercept_methods(call) if is_needed else contextlib.nullcontext()

    def undo_updates(self, before: Variables, updated: Variables) -> Variables:
        """`updated` collections, with each frozen module's part as it was `before`."""
        kept = {
            name: leaf
            for name, leaf in named_leaves({k: before[k] for k in updated if k in before}).items()
            if self.holds(name.partition("/")[2].rpartition("/")[0])
        }
        return replace_leaves(updated, kept)
