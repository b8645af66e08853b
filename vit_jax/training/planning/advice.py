"""Plans a run, and if it does not fit, finds overrides with which it does."""

from collections.abc import Mapping, Sequence
from typing import Any

from vit_jax.core.errors import first_line
from vit_jax.core.log import log
from vit_jax.runtime import hardware, meshes
from vit_jax.training.fitting import choose_fsdp, divisors
from vit_jax.training.planning.report import Plan, plan_once
from vit_jax.training.planning.target import Target

_MARGIN = 1.1  # Memory does not fall quite in proportion to the rows.


def plan_run(fields: Mapping[str, Any], target: Target) -> dict[str, Any]:
    """The report. Its `alternative` is that of a run that fits, with its `overrides`."""
    try:
        if devices := target.devices():
            return plan_on(devices, fields, target)
    except RuntimeError as error:  # As when cuDNN finds no driver to compile with.
        log.warning(f"The compiler failed, so this plan is an estimate: {first_line(error)}")
    return plan_on(target.imagined(), fields, target)


def plan_on(devices: Sequence[Any], fields: Mapping[str, Any], target: Target) -> dict[str, Any]:
    with hardware.pretending(devices):
        first = last = plan_once(fields, target)
        overrides: dict[str, Any] = {}
        while not last.report["fits"] and (more := _next_overrides(last)):
            needed = last.report["peak_bytes"] / 2**30
            log.info(f"That needs at least {needed:.1f} GiB a device. Trying to fit it.")
            overrides |= more
            last = plan_once({**fields, **overrides}, target)
    found = overrides and last.report["fits"]
    return first.report | {"alternative": last.report | {"overrides": overrides} if found else None}


def _next_overrides(failed: Plan) -> dict[str, Any]:
    """The cheapest step that is left: FSDP, then accumulation, then remat, then more FSDP."""
    stepper, report = failed.fitted.stepper, failed.report
    config, shards = stepper.config, meshes.batch_shards(stepper.mesh)
    overrides: dict[str, Any] = {}
    state = report["state_bytes"]
    if (fsdp := choose_fsdp(stepper)) > config.mesh.fsdp:
        overrides["mesh.fsdp"] = fsdp
        state = state * config.mesh.fsdp / fsdp
    if report["peak_bytes"] == report["state_bytes"]:
        return overrides  # Not compiled, so nothing is known of the activations yet.

    # The gradient and the copies of the weights take about as much again as the state.
    activations = max(report["peak_bytes"] - 2 * report["state_bytes"], 0)
    excess = _MARGIN * activations / max(report["hbm_bytes"] - 2 * state, 1)
    if overrides and excess <= 1:
        return overrides
    more = [parts for parts in divisors(config.batch // shards) if parts > config.accum_steps]
    if enough := [parts for parts in more if parts >= excess * config.accum_steps]:
        return overrides | {"accum_steps": enough[0]}
    if (config.get("model") or {}).get("remat") is False:
        return overrides | {"model.remat": True}
    if more:
        return overrides | {"accum_steps": more[-1]}
    if (most := choose_fsdp(stepper, share=0)) > config.mesh.fsdp:
        return {"mesh.fsdp": most}
    return overrides
