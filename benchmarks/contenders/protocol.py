"""A contender's side of a race. Only the standard library, since peers have their own Python."""

import dataclasses
import json
import os
import resource
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

CLASSES = 1000


@dataclasses.dataclass(frozen=True)
class Case:
    """`work` is "inference", or "training" for a whole AdamW step. `size` is a ViT's, or "swin".

    With `frames`, `size` is the name of a video model, and with `tokens` that of a BERT. With
    `peer`, it is that of any backbone, and `peer` is timm's name for it, or transformers' class.
    The sizes "mae" and "siglip" are those models with ViT-B/16, and "detr" is DETR-R50.
    """

    work: str
    size: str
    batch: int
    dtype: str
    platform: str = "cpu"
    resolution: int = 224
    sam_rho: float = 0.0
    frames: int = 0
    tokens: int = 0
    peer: str = ""

    @property
    def leading(self) -> tuple[int, ...]:
        """The input's axes before those of an image."""
        return (self.batch, self.frames) if self.frames else (self.batch,)

    @property
    def ids(self) -> list[list[int]]:
        """A BERT's input. The last quarter is padding."""
        real = 3 * self.tokens // 4
        return [[*range(1000, 1000 + real), *[0] * (self.tokens - real)]] * self.batch

    @property
    def boxes(self) -> list[list[float]]:
        """A detector's seven objects, as many as COCO has in an image, as centres and sizes."""
        return [[n / 8, (n % 3 + 1) / 4, 0.2, 0.3] for n in range(1, 8)]

    @property
    def dimensions(self) -> tuple[int, int, int]:
        """Width, depth and heads. The patch is 16, and the MLP four times the width."""
        return dict(ti=(192, 12, 3), s=(384, 12, 6), b=(768, 12, 12), l=(1024, 24, 16))[self.size]

    @property
    def model(self) -> str:
        if self.frames or self.tokens or self.peer or self.size in ("mae", "siglip", "detr"):
            return self.size
        return "Swin-T" if self.size == "swin" else f"ViT-{self.size.capitalize()}/16"

    def __str__(self) -> str:
        return f"{self.model} {self.work}, batch {self.batch}, {self.resolution} px, {self.dtype}"


class Entry(NamedTuple):
    """
    Attributes:
      modes: by name, what does the work a given number of times and waits for the device.
      device_peak: the most bytes that were in use on an accelerator; None on a CPU.
    """

    precision: str
    modes: Mapping[str, Callable[[int], object]]
    device_peak: Callable[[], int | None]


def serve(builders: Mapping[str, Callable[[Case], Entry]]) -> None:
    """Answers each line of stdin, `[mode, repeats]`, with the seconds for one and the peak."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Libraries print too.

    def answer(value: Any) -> None:
        print(json.dumps(value), file=answers, flush=True)

    entry = builders[sys.argv[1]](Case(**json.loads(sys.argv[2])))
    answer([entry.precision, list(entry.modes)])
    for line in sys.stdin:
        mode, repeats = json.loads(line)
        began = time.perf_counter()
        entry.modes[mode](repeats)
        seconds = (time.perf_counter() - began) / repeats
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        answer(
            [seconds, entry.device_peak() or resident * (1 if sys.platform == "darwin" else 1024)]
        )
