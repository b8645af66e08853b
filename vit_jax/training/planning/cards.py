"""NVIDIA GPUs by name, and devices that stand for them."""

import dataclasses
import importlib.util
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.experimental import topologies

from vit_jax.core.errors import UserError
from vit_jax.runtime import internals
from vit_jax.runtime.hardware import Imagined

_PER_HOST = 8
_JAX_SHARE = 0.75  # Of a card's memory, unless XLA_PYTHON_CLIENT_MEM_FRACTION says otherwise.


class Card(NamedTuple):
    """From NVIDIA's data sheets. Rates are for dense matrices."""

    capability: str
    gibibytes: float
    gigabytes_per_second: int
    bfloat16_teraflops: float
    float32_teraflops: float
    multiprocessors: int
    shared_kibibytes: int  # Of each multiprocessor.


CARDS = {
    "v100": Card("7.0", 16, 900, 15.7, 15.7, 80, 96),
    "t4": Card("7.5", 15, 320, 8.1, 8.1, 40, 64),
    "a100": Card("8.0", 40, 1555, 312, 19.5, 108, 164),
    "a100-80gb": Card("8.0", 80, 2039, 312, 19.5, 108, 164),
    "a10": Card("8.6", 22.5, 600, 125, 31.2, 72, 100),
    "l4": Card("8.9", 22.5, 300, 121, 30.3, 58, 100),
    "l40s": Card("8.9", 45, 864, 362, 91.6, 142, 100),
    "h100": Card("9.0", 79.6, 3350, 989, 67, 132, 228),
    "h200": Card("9.0", 140, 4800, 989, 67, 132, 228),
}


@dataclasses.dataclass(frozen=True)
class Cards:
    model: str
    cores: int  # Whole cards.

    @classmethod
    def named(cls, name: str) -> "Cards":
        model, _, digits = name.lower().rpartition("-")
        count = int(digits) if digits.isdecimal() else 0
        if not 0 < count <= 2**15 or (count > _PER_HOST and count % _PER_HOST):
            raise UserError(
                f"Unknown target {name!r}. End it in the number of cards, as in {model}-8: up to "
                f"{_PER_HOST}, or a multiple of that."
            )
        return cls(model, count)

    def __str__(self) -> str:
        return f"{self.model}-{self.cores}"

    @property
    def bytes_per_second(self) -> float:
        return CARDS[self.model].gigabytes_per_second * 1e9

    def flops(self, dtype: str) -> float:
        return getattr(CARDS[self.model], f"{dtype}_teraflops") * 1e12

    def imagined(self) -> Sequence[Imagined]:
        card = CARDS[self.model]
        return [
            Imagined("gpu", int(_JAX_SHARE * card.gibibytes * 2**30), card.capability)
        ] * self.cores

    def devices(self) -> Sequence[Any] | None:
        if not any(importlib.util.find_spec(f"jax_cuda{n}_plugin") for n in (12, 13)):
            return None
        grid = f"1x{-(-self.cores // _PER_HOST)}x{min(self.cores, _PER_HOST)}"
        options = dict(platform="cuda", target_config=self.description(), topology=grid)
        return topologies.get_topology_desc(**options).devices

    def compile(self, lowered: Any) -> Any:
        mode = "CUDNN_DEVICELESS_COMPILATION_AUTO"
        return lowered.compile({"xla_gpu_cudnn_deviceless_compilation_mode": mode})

    def seconds(self, cycles: int) -> None:
        return None

    def description(self) -> str:
        """As XLA's `GpuTargetConfigProto`. What does not bear on memory is the same for all."""
        card, cudnn = CARDS[self.model], internals.cudnn_version()
        major, minor = card.capability.split(".")
        fields = dict(
            cuda_compute_capability=f"{{ major: {major} minor: {minor} }}",
            device_memory_size=self.imagined()[0].device_memory_bytes_limit,
            memory_bandwidth=int(self.bytes_per_second),
            core_count=card.multiprocessors,
            shared_memory_per_core=1024 * card.shared_kibibytes,
            shared_memory_per_block_optin=1024 * (card.shared_kibibytes - (int(major) >= 8)),
            shared_memory_per_block=48 * 1024,
            dnn_version=f'"{cudnn // 10_000}.{cudnn // 100 % 100}.{cudnn % 100}"',
            threads_per_warp=32,
            threads_per_block_limit=1024,
            threads_per_core_limit=1024 if self.model == "t4" else 1536,
            registers_per_core_limit=2**16,
            registers_per_block_limit=2**16,
            block_dim_limit_x=2**31 - 1,
            block_dim_limit_y=2**16 - 1,
            block_dim_limit_z=2**16 - 1,
            fpus_per_core=128,
            l2_cache_size=2**25,
            clock_rate_ghz=1.6,
        )
        info = " ".join(f"{name}: {value}" for name, value in fields.items())
        return (
            f'gpu_device_info {{ {info} }} platform_name: "CUDA" '
            f'device_description_str: "NVIDIA {self.model.upper()}"'
        )
