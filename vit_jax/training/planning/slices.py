"""Cloud TPU slices by name, and devices that stand for them."""

import dataclasses
import importlib.util
import math
import os
import re
from collections.abc import Sequence
from typing import Any

from jax.experimental import topologies

from vit_jax.core.errors import UserError
from vit_jax.runtime.hardware import GENERATIONS, OFFLINE_LIBTPU, Generation, Imagined
from vit_jax.training.planning.cards import CARDS

_USABLE = 0.96  # Of the memory. The runtime keeps the rest.


@dataclasses.dataclass(frozen=True)
class Slice:
    generation: str
    cores: int

    @classmethod
    def named(cls, name: str) -> "Slice":
        match = re.fullmatch(r"(v\w+)-(\d+)", name.lower().replace("v5litepod", "v5e"))
        if not match or match[1] not in GENERATIONS:
            raise UserError(
                f"Unknown target {name!r}. Name a slice such as v3-8 or v5e-256, of the "
                f"generations {', '.join(GENERATIONS)}; or GPUs such as h100-8, of the cards "
                f"{', '.join(CARDS)}."
            )
        facts = GENERATIONS[match[1]]
        sizes = [chips * facts.cores_per_chip for chips in facts.chips]
        if int(match[2]) not in sizes:
            known = ", ".join(f"{match[1]}-{size}" for size in sizes)
            raise UserError(f"Unknown target {name!r}. The sizes of {match[1]} are {known}.")
        return cls(match[1], int(match[2]))

    def __str__(self) -> str:
        return f"{self.generation}-{self.cores}"

    @property
    def facts(self) -> Generation:
        return GENERATIONS[self.generation]

    @property
    def topology(self) -> str:
        """The grid of chips that is nearest to a square or a cube."""
        chips, dimensions = self.cores // self.facts.cores_per_chip, self.facts.dimensions
        doublings = int(math.log2(chips))
        sides = [2 ** ((doublings + axis) // dimensions) for axis in range(dimensions)]
        return "x".join(map(str, [2, 2, 1] if sides == [1, 2, 2] else sides))

    @property
    def bytes_per_second(self) -> float:
        return self.facts.gigabytes_per_second * 1e9

    def flops(self, dtype: str) -> float:
        passes = 6 if dtype == "float32" else 1  # Of the matrix unit, which takes bfloat16.
        return self.facts.hertz * self.facts.flops_per_cycle / passes

    def imagined(self) -> Sequence[Imagined]:
        count = self.cores // (2 if self.generation in ("v4", "v5p") else 1)
        return [Imagined("tpu", int(_USABLE * self.facts.gibibytes * 2**30))] * count

    def compile(self, lowered: Any) -> Any:
        return lowered.compile()

    def seconds(self, cycles: int) -> float:
        return cycles / self.facts.hertz

    def devices(self) -> Sequence[Any] | None:
        if importlib.util.find_spec("libtpu") is None:
            return None
        options: dict[str, Any] = {}
        if self.generation == "v4":
            options["chip_config_name"] = "megacore"  # As it is rented: both cores are one device.
        if self.cores == 1:
            options["chips_per_host_bounds"] = (1, 1, 1)
        added = OFFLINE_LIBTPU.keys() - os.environ.keys()
        os.environ.update({name: OFFLINE_LIBTPU[name] for name in added})
        try:
            name = f"{self.generation}:{self.topology}"
            return topologies.get_topology_desc(name, "tpu", **options).devices
        finally:
            for variable in added:  # They would mislead a real job that this process starts.
                del os.environ[variable]
