"""Times contenders in turns, each in a process of its own, so that noise hits all alike."""

import contextlib
import dataclasses
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from contenders.protocol import Case
from figures import Figure

_TURN_SECONDS = 1.0


class Contender(NamedTuple):
    name: str
    file: str
    python: str = sys.executable


OURS = Contender("ours", "in_jax")


@dataclasses.dataclass
class Result:
    """Of one contender in one mode. `peak_bytes` is the process's, over all its modes."""

    name: str
    mode: str
    precision: str
    first_seconds: float
    peak_bytes: int
    seconds: list[float] = dataclasses.field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """Half the range of the middle half, as a share of the median."""
        low, _, high = statistics.quantiles(self.seconds, n=4, method="inclusive")
        return (high - low) / 2 / self.median

    @property
    def compile_seconds(self) -> float:
        return max(self.first_seconds - self.median, 0)

    def speed_up_over(self, other: "Result") -> float:
        """The median over the rounds, each of which compares neighbouring turns."""
        return statistics.median(b / a for a, b in zip(self.seconds, other.seconds, strict=True))


def race(case: Case, contenders: Sequence[Contender], rounds: int) -> list[Result]:
    return _take_turns([(case, contender) for contender in contenders], rounds)


def against_transformers(case: Case) -> Iterator[Figure]:
    peer = Contender("transformers", "in_torch", os.environ.get("TORCH_PYTHON", sys.executable))
    ours, *others = race(case, [OURS, peer], 5)
    for other in others:
        ratio = ours.speed_up_over(other)
        measured = f"{ratio:.2f}x: {ours.median:.3f} s, {other.median:.3f} s"
        yield Figure(f"batch {case.batch}, {case.dtype}, {other.mode}", measured, "1x", ratio >= 1)


def race_cases(cases: Sequence[Case], contender: Contender, rounds: int) -> list[Result]:
    return _take_turns([(case, contender) for case in cases], rounds)


def _take_turns(entries: Sequence[tuple[Case, Contender]], rounds: int) -> list[Result]:
    """A turn is about a second of work, or one piece if that takes longer."""
    with contextlib.ExitStack() as stack:
        start = functools.partial(_compiled, stack)
        # On a GPU they compile side by side, since that is work for the host.
        with ThreadPoolExecutor(1 if entries[0][0].platform == "cpu" else len(entries)) as pool:
            ready = [each for own in pool.map(start, entries) for each in own]
        turns = []
        for process, result in ready:
            warm, _ = _ask(process, result.mode, 1)
            turns.append((process, result, max(round(_TURN_SECONDS / warm), 1)))
        for _ in range(rounds):
            for process, result, repeats in turns:
                # A virtual machine takes back an idle process's free pages, which slows one piece.
                _ask(process, result.mode, 1)
                seconds, result.peak_bytes = _ask(process, result.mode, repeats)
                result.seconds.append(seconds)
    return [result for _, result, _ in turns]


def _compiled(
    stack: contextlib.ExitStack, entry: tuple[Case, Contender]
) -> list[tuple[Any, Result]]:
    """Its process, with a result for each of its modes, each of which has run once."""
    case, contender = entry
    precision, modes = _answer(process := stack.enter_context(_started(contender, case)))
    return [(process, Result(contender.name, x, precision, *_ask(process, x, 1))) for x in modes]


@contextlib.contextmanager
def _started(contender: Contender, case: Case) -> Iterator[subprocess.Popen[str]]:
    words = [contender.python, "-m", f"contenders.{contender.file}", contender.name]
    with (
        tempfile.TemporaryDirectory() as empty,
        subprocess.Popen(
            [*words, json.dumps(dataclasses.asdict(case))],
            cwd=Path(__file__).parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            # Nobody has compiled before, and all share the first GPU.
            env={"TORCHINDUCTOR_CACHE_DIR": empty, "CUDA_VISIBLE_DEVICES": "0"}
            | os.environ
            | {
                "JAX_PLATFORMS": "cpu" if case.platform == "cpu" else "cuda",
                "JAX_ENABLE_COMPILATION_CACHE": "false",
                "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            },
        ) as process,
    ):
        yield process


def _ask(process: subprocess.Popen[str], mode: str, repeats: int) -> Any:
    print(json.dumps([mode, repeats]), file=process.stdin, flush=True)
    return _answer(process)


def _answer(process: subprocess.Popen[str]) -> Any:
    assert process.stdout
    if not (line := process.stdout.readline()):
        sys.exit(f"A contender has failed: {process.args!r}")
    return json.loads(line)
