"""A package's public names, imported on first use so that `--help` does not wait for jax."""

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def exports(
    package: str, homes: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`.

    `homes` lists the names of each module. One that has none is public itself.
    """
    modules = {name: module for module, names in homes.items() for name in names or [module[1:]]}

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = importlib.import_module(modules[name], package)
        return getattr(home, name) if homes[modules[name]] else home

    return find, lambda: sorted({*vars(sys.modules[package]), *modules})
