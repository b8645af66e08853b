"""Tell whether a run fits TPUs or GPUs and what it will cost, without them and without data."""

import argparse
import json
from collections.abc import Iterator, Mapping
from typing import Any

import vit_jax
from vit_jax.commands import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    parser.add_argument("--target", required=True, help="such as v3-8, v5e-256, h100-8 or t4-1")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    import jax

    jax.config.update("jax_platforms", "cpu")  # Leaves this machine's own accelerator alone.
    report = vit_jax.plan(args.config, args.target, **args.overrides)
    print(json.dumps(report) if args.json else "\n".join(_lines(report)))


def _lines(report: Mapping[str, Any]) -> Iterator[str]:
    mesh = " x ".join(f"{size} {axis}" for axis, size in report["mesh"].items())
    loops = "".join(f", {option}" for option in ("scan", "remat") if report[option])
    yield f"Target       {report['target']}: {report['devices']} devices as {mesh}"
    yield (
        f"Run          {report['parameters']:,} parameters; {report['total_steps']:,} steps of "
        f"batch {report['batch']}; accum_steps {report['accum_steps']}, {report['dtype']}{loops}"
    )
    verdict = "Fits: a peak of" if report["fits"] else "Does not fit: at least"
    if report["method"] == "estimate":
        yield "Method       An estimate, made without the compiler; allow a quarter more memory"
        verdict = "Should fit: a peak of about" if report["fits"] else "Does not fit: about"
    yield (
        f"Memory       {verdict} {_gib(report['peak_bytes'])} of {_gib(report['hbm_bytes'])} a "
        f"device; weights and optimizer take {_gib(report['state_bytes'])}"
    )
    if report["fits"]:
        yield from _cost_lines(report)
    elif alternative := report["alternative"]:
        flags = (f"--config.{k}={json.dumps(v)}" for k, v in alternative["overrides"].items())
        yield f"\nIt fits with {' '.join(flags)}\n"
        yield from _lines(alternative)
    else:
        yield "\nNo FSDP, remat or accumulation makes it fit. Try mesh.model, or more devices."


def _cost_lines(report: Mapping[str, Any]) -> Iterator[str]:
    from vit_jax.training.planning.cards import CARDS

    collectives = [
        f"{each['count']:,} {kind} ({each['bytes'] / 2**20:,.0f} MiB)"
        for kind, each in report["collectives"].items()
    ]
    yield f"Collectives  {', '.join(collectives) or 'None'}, for each step and device"
    cycles = report["estimated_cycles"]
    yield (
        f"Step         An estimated {report['estimated_step_seconds']:.3g} s"
        + (f" ({cycles / 1e6:,.1f}M cycles)" if cycles else "")
        + f", at {report['estimated_utilisation']:.0%} of the peak rate"
    )
    unit = "GPU" if report["target"].rpartition("-")[0] in CARDS else "core"
    yield (
        f"Whole run    An estimated {report['estimated_hours']:,.1f} hours, or "
        f"{report['estimated_core_days']:,.1f} {unit}-days"
    )
    source = (
        "the compiler's estimates" if cycles else "from the step's arithmetic and memory traffic"
    )
    yield f"Times are {source}. They leave out"
    yield "collectives, input, evaluation and checkpoints, so a real run takes longer."


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"
