"""Compiles one config's step for a slice, and turns the compiler's figures into a plan."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax

from vit_jax import hardware, meshes
from vit_jax.log import log
from vit_jax.planning import hlo
from vit_jax.planning.slices import Slice
from vit_jax.training.config import check_given
from vit_jax.training.fitting import Fitted, fit
from vit_jax.training.task import find_task
from vit_jax.training.workdir import as_config

_SIZE = r"([\d.]+)([KMGT])"


@dataclasses.dataclass(frozen=True)
class Estimate:
    """`report` is what `plan --json` prints."""

    fitted: Fitted
    report: dict[str, Any]


def estimate(fields: Mapping[str, Any], target: Slice) -> Estimate:
    """Call it while `hardware.pretending` to have the slice's devices."""
    config = as_config(fields)
    check_given(config)
    fitted = fit(find_task(config.task).for_plan(config))
    stepper = fitted.stepper
    model = config.get("model") or {}
    report: dict[str, Any] = dict(
        target=str(target),
        devices=stepper.mesh.size,
        mesh=dict(stepper.mesh.shape),
        parameters=sum(x.size for x in jax.tree.leaves(stepper.abstract_state.variables["params"])),
        **{name: config[name] for name in ("batch", "accum_steps", "dtype", "total_steps")},
        **{name: bool(model.get(name)) for name in ("scan", "remat")},
        hbm_bytes=hardware.device_memory(),
        state_bytes=stepper.state_bytes,
        peak_bytes=stepper.state_bytes,
        fits=False,
        collectives=None,
        loops=None,
        estimated_cycles=None,
        estimated_step_seconds=None,
        estimated_utilisation=None,
        estimated_hours=None,
        estimated_core_days=None,
        time_includes_collectives=False,
    )
    if stepper.state_bytes > report["hbm_bytes"]:
        return Estimate(fitted, report)  # The compiler would take minutes to say so.

    log.info(
        f"Compiling for {target}: {meshes.describe(stepper.mesh)}, accum_steps {config.accum_steps}"
        f"{', remat' * report['remat']}. This can take a few minutes."
    )
    try:
        with jax.set_mesh(stepper.mesh):
            compiled: Any = stepper.step.lower(stepper.abstract_state, fitted.batch).compile()
    except jax.errors.JaxRuntimeError as error:
        if (needed := _needed_bytes(str(error), stepper.state_bytes)) is None:
            raise
        return Estimate(fitted, report | {"peak_bytes": needed})

    peak = compiled.memory_analysis().peak_memory_in_bytes
    cost = hlo.measure(compiled.as_text())
    if cost.unknown_loops:
        log.warning(f"{cost.unknown_loops} loop(s) of unknown length are counted as one trip.")
    seconds = cost.cycles / target.facts.hertz
    possible_flops = cost.cycles * target.facts.flops_per_cycle * stepper.mesh.size
    report.update(
        peak_bytes=peak,
        fits=peak <= report["hbm_bytes"],
        collectives={
            kind: dict(count=count, bytes=cost.bytes[kind]) for kind, count in cost.counts.items()
        },
        loops=cost.loops,
        estimated_cycles=cost.cycles,
        estimated_step_seconds=seconds,
        estimated_utilisation=2 * stepper.useful_macs(fitted.batch) / max(possible_flops, 1),
        estimated_hours=seconds * config.total_steps / 3600,
        estimated_core_days=seconds * config.total_steps * target.cores / 86_400,
    )
    return Estimate(fitted, report)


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
