"""What a plan needs to know of the devices that it is for."""

from collections.abc import Sequence
from typing import Any, Protocol

from vit_jax.runtime.hardware import Imagined


class Target(Protocol):
    @property
    def cores(self) -> int:
        """The number in its name, by which it is charged."""

    @property
    def bytes_per_second(self) -> float:
        """Of a device's memory."""

    def flops(self, dtype: str) -> float:
        """A device's peak, each second."""

    def imagined(self) -> Sequence[Imagined]:
        """Devices that a step can be traced for, and nothing else."""

    def devices(self) -> Sequence[Any] | None:
        """Devices that it can be compiled for too; None if the compiler is not installed."""

    def compile(self, lowered: Any) -> Any: ...

    def seconds(self, cycles: int) -> float | None:
        """For the compiler's count of cycles, if it gives one."""
