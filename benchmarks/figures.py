"""What the benchmarks share: running a command as users do, and printing figures beside targets."""

import argparse
import inspect
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from vit_jax.core.intervals import wilson_interval
from vit_jax.core.machine import usable_cores


class Figure(NamedTuple):
    name: str
    measured: str
    target: str = ""
    met: bool = True


def at_least(name: str, measured: float, target: float) -> Figure:
    return Figure(name, f"{measured:.3f}", f"{target:.3f}", measured >= target)


def with_interval(accuracy: float, count: int) -> str:
    low, high = wilson_interval(accuracy * count, count)
    return f"{accuracy:.2%} ({low:.1%} to {high:.1%}, of {count})"


def command(package: str, *arguments: object) -> tuple[list[Any], float]:
    """The JSON lines that the package's command printed, and the seconds that it took."""
    return _measured(package, arguments)[:2]


def _measured(package: str, arguments: Iterable[object]) -> tuple[list[Any], float, int]:
    """And the peak of its memory in bytes."""
    start, words = time.perf_counter(), [sys.executable, "-m", f"{package}.main"]
    with subprocess.Popen([*words, *map(str, arguments)], stdout=subprocess.PIPE) as job:
        printed = list(job.stdout or ())
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), job.args)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [*map(json.loads, printed)], time.perf_counter() - start, peak


def timed_training(
    package: str, config: str, workdir: Path, minutes: int, **fields: object
) -> tuple[dict[str, Any], Figure]:
    """The last step's metrics with the process's `peak_bytes`, and its time."""
    if workdir.exists():
        sys.exit(f"{workdir} exists, and a resumed run would give a false time.")
    flags = [f"--config.{field}={value}" for field, value in fields.items()]
    words = "train", f"--config={config}", f"--workdir={workdir}", *flags
    (result,), seconds, peak = _measured(package, words)
    limit = 60 * minutes
    duration = Figure("time", f"{seconds:.0f} s", f"under {limit} s", seconds < limit)
    return result | {"peak_bytes": peak}, duration


def run_named(usage: str, *benchmarks: Callable[..., Iterable[Figure]]) -> int:
    """The one that the command line names. Each takes a scratch folder, and some a `data` one."""
    by_name = {each.__name__: each for each in benchmarks}
    parser = argparse.ArgumentParser(
        description=usage, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("name", choices=by_name)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the runs here")
    parser.add_argument("--source", help="a trained model, where the benchmark would train one")
    args = parser.parse_args()
    takes = inspect.signature(by_name[args.name]).parameters
    data = [args.folder] * ("data" in takes)
    more = {"source": args.source} if args.source and "source" in takes else {}
    if None in data:
        parser.error(f"{args.name} needs the data's folder")
    with tempfile.TemporaryDirectory() as scratch:
        return report(by_name[args.name](args.keep or Path(scratch), *data, **more))


def report(figures: Iterable[Figure]) -> int:
    """Measures on the CPU. The exit status is 1 if a target is missed."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    all_met = True
    for figure in figures:
        verdict = ("met" if figure.met else "MISSED") if figure.target else ""
        print(f"{figure.name:<33} {figure.measured:<26} {figure.target:<16}{verdict}", flush=True)
        all_met &= figure.met
    print(f"jax {jax.__version__} on {usable_cores()} CPU cores")
    return 0 if all_met else 1
