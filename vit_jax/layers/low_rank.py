"""LoRA's adapters (Hu et al., 2021), and how they are added to the kernels.

Beside an adapted `kernel` lie `lora_down/kernel` [inputs, rank] and `lora_up/kernel` [rank,
outputs]. The variable `lora/scale` multiplies their product. A model sees only the sum, so any
model can be adapted.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from vit_jax.core.trees import Variables

COLLECTION, DOWN, UP = "lora", "lora_down", "lora_up"


class Parts(NamedTuple):
    """Of one kernel, in jax or in NumPy."""

    frozen: Any
    down: Any
    up: Any
    scale: Any

    def summed(self) -> Any:
        return self.frozen + (self.down @ (self.scale * self.up)).reshape(self.frozen.shape)


_SUMS = contextvars.ContextVar[tuple[tuple[Any, Parts], ...]]("sums", default=())


def is_adapter(name: str) -> bool:
    return f"/{name}".endswith((f"/{DOWN}/kernel", f"/{UP}/kernel"))


def merged(variables: Variables, add: Callable[[Parts], Any] = Parts.summed) -> Variables:
    """As the model takes them. Variables without adapters stay as they are."""
    if COLLECTION not in variables:
        return variables

    def merge(module: Any) -> Any:
        if not isinstance(module, Mapping):
            return module
        own = {name: merge(child) for name, child in module.items() if name not in (DOWN, UP)}
        if DOWN in module:
            kernels = (each["kernel"] for each in (module, module[DOWN], module[UP]))
            own["kernel"] = add(Parts._make([*kernels, variables[COLLECTION]["scale"]]))
        return own

    others = {name: value for name, value in variables.items() if name != COLLECTION}
    return others | {"params": merge(variables["params"])}


@contextlib.contextmanager
def merging(variables: Variables) -> Iterator[Variables]:
    """`merged`, for a training pass, in which layers can ask for `parts_of` their kernels."""
    sums: list[tuple[Any, Parts]] = []

    def add(parts: Parts) -> Any:
        sums.append((parts.summed(), parts))
        return sums[-1][0]

    whole = merged(variables, add)
    token = _SUMS.set(tuple(sums))
    try:
        yield whole
    finally:
        _SUMS.reset(token)


def parts_of(kernel: Any) -> Parts | None:
    """A layer that applies them one by one needs neither the sum nor its large gradient.

    It must be the very array, so a kernel that a task has changed is used as it is.
    """
    return next((parts for total, parts in _SUMS.get() if total is kernel), None)
