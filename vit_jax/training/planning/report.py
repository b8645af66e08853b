"""Compiles or estimates one config's step for a target, and turns the figures into a plan."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax

from vit_jax.core.log import log
from vit_jax.runtime import hardware, meshes
from vit_jax.training.fitting import Fitted, fit
from vit_jax.training.planning import hlo
from vit_jax.training.planning.estimating import estimate
from vit_jax.training.planning.target import Target
from vit_jax.training.task import create_task
from vit_jax.training.workdir.launches import as_config

_SIZE = r"([\d.]+)([KMGT])"


@dataclasses.dataclass(frozen=True)
class Plan:
    """`report` is what `plan --json` prints."""

    fitted: Fitted
    report: dict[str, Any]


def plan_once(fields: Mapping[str, Any], target: Target) -> Plan:
    """Call it while `hardware.pretending` to have the target's devices."""
    config = as_config(fields)
    fitted = fit(create_task(config, planning=True))
    stepper = fitted.stepper
    model, params = config.get("model") or {}, stepper.abstract_state.model_variables()["params"]
    compiles = not isinstance(hardware.devices()[0], hardware.Imagined)
    report: dict[str, Any] = dict(
        target=str(target),
        method="compiler" if compiles else "estimate",
        devices=stepper.mesh.size,
        mesh=dict(stepper.mesh.shape),
        parameters=sum(x.size for x in jax.tree.leaves(params)),
        **{name: config[name] for name in ("batch", "accum_steps", "dtype", "total_steps")},
        **{name: bool(model.get(name)) for name in ("scan", "remat")},
        hbm_bytes=hardware.device_memory(),
        state_bytes=stepper.state_bytes,
        peak_bytes=stepper.state_bytes,
        fits=False,
        time_includes_collectives=False,
    )
    estimates = ("cycles", "step_seconds", "utilisation", "hours", "core_days")
    report |= dict.fromkeys(["collectives", "loops", *(f"estimated_{x}" for x in estimates)])
    if stepper.state_bytes > report["hbm_bytes"]:
        return Plan(fitted, report)  # The compiler would take minutes to say so.

    report |= _compiled(fitted, target, report["remat"]) if compiles else {}
    if compiles and report["collectives"] is None:
        return Plan(fitted, report)  # It ran out of memory.
    if not (seconds := target.seconds(report["estimated_cycles"] or 0)):
        cost = estimate(fitted, target)
        seconds = cost.seconds
        if not compiles:
            report.update(peak_bytes=cost.peak_bytes, collectives=cost.collectives, loops=[])
    possible_flops = seconds * target.flops("bfloat16") * stepper.mesh.size
    report.update(
        fits=report["peak_bytes"] <= report["hbm_bytes"],
        estimated_step_seconds=seconds,
        estimated_utilisation=2 * stepper.useful_macs(fitted.batch) / possible_flops,
        estimated_hours=seconds * config.total_steps / 3600,
        estimated_core_days=seconds * config.total_steps * target.cores / 86_400,
    )
    return Plan(fitted, report)


def _compiled(fitted: Fitted, target: Target, remat: bool) -> dict[str, Any]:
    stepper = fitted.stepper
    log.info(
        f"Compiling for {target}: {meshes.describe(stepper.mesh)}, accum_steps "
        f"{stepper.config.accum_steps}{', remat' * remat}. This can take a few minutes."
    )
    try:
        with jax.set_mesh(stepper.mesh):
            compiled = target.compile(stepper.step.lower(stepper.abstract_state, fitted.batch))
    except jax.errors.JaxRuntimeError as error:
        if (needed := _needed_bytes(str(error), stepper.state_bytes)) is None:
            raise
        return dict(peak_bytes=needed)
    cost = hlo.measure(compiled.as_text())
    if cost.unknown_loops:
        log.warning(f"{cost.unknown_loops} loop(s) of unknown length are counted as one trip.")
    return dict(
        peak_bytes=compiled.memory_analysis().peak_memory_in_bytes,
        collectives={
            kind: dict(count=count, bytes=cost.bytes[kind]) for kind, count in cost.counts.items()
        },
        loops=cost.loops,
        estimated_cycles=cost.cycles or None,
    )


def _needed_bytes(message: str, state_bytes: int) -> int | None:
    """What the compiler says that it lacked the memory for; None if it failed for another cause."""
    if "RESOURCE_EXHAUSTED" not in message or "hbm" not in message.lower():
        return None
    # Its wording differs with its version, and with the pass that gave up.
    if whole := re.search(f"Used {_SIZE} of", message):
        return _as_bytes(whole)
    if temporaries := re.search(rf"temporaries \({_SIZE}\)", message):
        return _as_bytes(temporaries) + state_bytes
    if one_array := re.search(r"size=(\d+)", message):
        return int(one_array[1]) + state_bytes
    return None


def _as_bytes(size: re.Match[str]) -> int:
    return int(float(size[1]) * 1024 ** ("KMGT".index(size[2]) + 1))
