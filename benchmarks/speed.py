"""Races our ViT against a stock Flax one, transformers and timm.

    python benchmarks/speed.py cpu       # Inference and training.
    python benchmarks/speed.py gpu       # Training in bfloat16, on the first NVIDIA GPU.
    python benchmarks/speed.py scaling   # Ours alone, over batches and resolutions.
    python benchmarks/speed.py sam       # A step with SAM against a plain one.
    python benchmarks/speed.py swin      # Swin-T against transformers.
    python benchmarks/speed.py pixels    # Swin-T beside ViT-S/16 up to 896 px; --plot=FILE.

--peers names the Python that has torch and transformers, and perhaps timm.
"""

import argparse
import dataclasses
import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from contenders.protocol import CLASSES, Case
from figures import Figure, report
from race import OURS, Contender, Result, race, race_cases

import vit_jax
from vit_jax.models.common.shapes import measure
from vit_jax.runtime.precision import compute_dtype

STOCK = Contender("stock Flax", "in_jax")
_MATMUL_ROWS = dict(cpu=1536, gpu=32768)


def cpu_cases() -> Iterator[tuple[Case, dict[str, float]]]:
    """Each with the least speed-up over the best peer, or over one by name."""
    for dtype in sorted({"float32", compute_dtype("auto")}, reverse=True):
        for batch in (1, 8):
            yield Case("inference", "b", batch, dtype), {"": 1.1}
        torch_peers = {"timm": 1.4, "transformers": 1.4}
        yield Case("training", "s", 8, dtype), torch_peers | {STOCK.name: 1.5}
        yield Case("training", "b", 4, dtype, resolution=384), torch_peers


def swin_cases() -> Iterator[tuple[Case, dict[str, float]]]:
    for dtype in ("float32", "bfloat16"):
        for batch in (1, 8):
            yield Case("inference", "swin", batch, dtype), {"transformers": 1.0}


def gpu_cases() -> Iterator[tuple[Case, dict[str, float]]]:
    for size, batch, side in (("b", 128, 224), ("l", 48, 224), ("b", 32, 384)):
        yield Case("training", size, batch, "bfloat16", "gpu", side), {"timm": 1.15}


def compare(case: Case, targets: dict[str, float], args: argparse.Namespace) -> Iterator[Figure]:
    is_swin = case.size == "swin"
    libraries = ("transformers",) if is_swin else ("transformers", "timm")
    names = [name for name in libraries if _imports(args.peers, name)]
    peers = [Contender(name, "in_torch", args.peers) for name in names]
    if missing := {name or "transformers" for name in targets} - {STOCK.name, *names}:
        sys.exit(f"{args.peers} cannot import torch and {missing.pop()}. Give --peers=PYTHON.")
    rate = matmul_rate(case.dtype, case.platform, args.peers if peers else None)
    rivals = peers if is_swin else [STOCK, *peers]
    ours, *others = race(case, [OURS, *rivals], args.rounds)

    print(f"\n{case}. This machine multiplies matrices at {rate / 1e9:,.0f} GFLOP/s.")
    print(
        f"{'':<24}{'Type':<10}{'Images/s':>9}{'':<8}{'Ours':>6}{'Of rate':>9}{'Compile':>9}"
        f"{'Peak':>11}"
    )
    for each in (ours, *others):
        print(
            f"{f'{each.name}, {each.mode}':<24}{each.precision:<10}{case.batch / each.median:9.2f}"
            f"{f' ±{each.spread:.1%}':<8}{ours.speed_up_over(each):5.2f}x"
            f"{flops(case) / each.median / rate:9.0%}{each.compile_seconds:7.1f} s"
            f"{each.peak_bytes / 2**30:7.2f} GiB"
        )
    for name, least in targets.items():
        ratio = min(ours.speed_up_over(each) for each in others if name in ("", each.name))
        yield Figure(
            f"over {name or 'the best peer'}", f"{ratio:.2f}x", f"{least}x", ratio >= least
        )
    if case.work == "training":
        share = ours.peak_bytes / min(each.peak_bytes for each in others if each.name in names)
        yield Figure("memory, of the leanest torch peer's", f"{share:.2f}", "at most 1", share <= 1)


def flops(case: Case) -> float:
    """Of the whole model, as papers count it. Ours does a little less for the same result."""
    model = vit_jax.create_model(case.model, CLASSES)
    macs = measure(model, (case.resolution, case.resolution, 3)).macs
    return 2 * macs * case.batch * (3 if case.work == "training" else 1)


@functools.cache
def matmul_rate(dtype: str, platform: str, peers: str | None) -> float:
    """The best turn of jax or torch, on ViT-B's MLP. On a CPU, float32 may beat `dtype`."""
    contenders = [Contender("matmul", "in_jax")]
    contenders += [Contender("matmul", "in_torch", peers)] if peers else []
    rows, results = _MATMUL_ROWS[platform], list[Result]()
    for each in {dtype, "float32" if platform == "cpu" else dtype}:
        results += race(Case("inference", "b", rows, each, platform), contenders, rounds=7)
    return 2 * 2 * rows * 768 * 3072 / min(min(each.seconds) for each in results)


def scaling() -> Iterator[Figure]:
    base = Case("training", "ti", 2, compute_dtype("auto"))
    cases = [dataclasses.replace(base, batch=batch) for batch in (2, 8, 32)]
    cases += [dataclasses.replace(base, resolution=side) for side in (384, 512, 768)]
    results = race_cases(cases, OURS, rounds=5)
    for case, ours in zip(cases, results, strict=True):
        measured = (
            f"{1000 * ours.median / case.batch:.0f} ms an image, {ours.peak_bytes / 2**30:.2f} GiB"
        )
        yield Figure(str(case), measured)
    smaller, larger = results[-2:]
    time, memory = smaller.speed_up_over(larger), larger.peak_bytes / smaller.peak_bytes
    yield Figure("768 over 512 px, time", f"{time:.2f}", "at most 4", time <= 4)
    yield Figure("768 over 512 px, memory", f"{memory:.2f}", "at most 2.6", memory <= 2.6)


def sam(rounds: int) -> Iterator[Figure]:
    for dtype in sorted({"float32", compute_dtype("auto")}):
        case = Case("training", "ti", 8, dtype)
        plain, sharp = race_cases([case, dataclasses.replace(case, sam_rho=0.05)], OURS, rounds)
        cost = plain.speed_up_over(sharp)
        measured = f"{cost:.2f}: {sharp.median:.3f} s to {plain.median:.3f}"
        yield Figure(str(case), measured, "at most 2.1", cost <= 2.1)


def pixels(plot: Path | None) -> Iterator[Figure]:
    """Linear growth is an exponent of 1 in a fit of time = a x pixels ^ b."""
    from matplotlib.figure import Figure as Chart

    sides, chart = np.array([224, 448, 672, 896]), Chart((6, 4), layout="constrained")
    axes = chart.subplots()
    for size in ("swin", "s"):
        cases = [Case("inference", size, 1, "float32", resolution=int(side)) for side in sides]
        seconds = np.array([each.median for each in race_cases(cases, OURS, rounds=9)])
        exponent = np.polyfit(np.log(sides**2), np.log(seconds), 1)[0]
        axes.plot(sides**2, seconds, "o-", label=cases[0].model)
        yield Figure(f"{cases[0].model}, ms", ", ".join(f"{1000 * each:.0f}" for each in seconds))
        target = ("0.9 to 1.1", abs(exponent - 1) <= 0.1) if size == "swin" else ()
        yield Figure("  exponent", f"{exponent:.2f}", *target)
    axes.set_xticks(sides**2, [f"{side}²" for side in sides])
    axes.set(xlabel="Pixels", ylabel="Seconds for one image, float32, on a CPU")
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.legend()
    if plot:
        chart.savefig(plot)


def _imports(python: str, module: str) -> bool:
    return not subprocess.run(
        [python, "-c", f"import torch, {module}"], capture_output=True
    ).returncode


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("name", choices=("cpu", "gpu", "scaling", "sam", "swin", "pixels"))
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=15, choices=range(2, 100), metavar="N")
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases whose title has it")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    args = parser.parse_args()
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

    def races(cases: Iterator[tuple[Case, dict[str, float]]]) -> Iterator[Figure]:
        for case, targets in cases:
            if args.only in str(case):
                yield from compare(case, targets, args)

    runs = dict(cpu=races(cpu_cases()), gpu=races(gpu_cases()), swin=races(swin_cases()))
    runs |= dict(scaling=scaling(), sam=sam(args.rounds), pixels=pixels(args.plot))
    return report(runs[args.name])


if __name__ == "__main__":
    sys.exit(main())
