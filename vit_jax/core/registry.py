"""Things that register themselves by name when their module is imported."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from vit_jax.core.errors import unknown

T = TypeVar("T")

RECIPES = "vit_jax.configs"  # They import what other packages register.


class Registry(Mapping[str, T]):
    """On a lookup it imports the packages `homes`, one after another, until it has the name."""

    def __init__(self, kind: str, *homes: str) -> None:
        self._kind, self._homes = kind, homes
        self.added: dict[str, T] = {}  # So far.

    def __contains__(self, name: Any) -> bool:
        return any(import_all(home) and name in self.added for home in self._homes)

    def __getitem__(self, name: str) -> T:
        if name not in self:
            raise KeyError(name)
        return self.added[name]

    def __iter__(self) -> Iterator[str]:
        told: list[str] = []
        for home in self._homes:
            import_all(home)
            yield from (new := [name for name in self.added if name not in told])
            told += new

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def find(self, name: str, hint: str = "") -> T:
        if name not in self:
            raise unknown(self._kind, name, self, hint)
        return self.added[name]


@functools.cache
def import_all(package: str) -> list[Any]:
    """Every module in `package`, at any depth."""
    modules = pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}.")
    return [importlib.import_module(module.name) for module in modules]
