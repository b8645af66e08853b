"""Joins the processes of a job on several hosts, and lets them agree."""

import contextlib
import itertools
import json
import logging
import operator
import os
import re
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from vit_jax.core.errors import UserError, a_few
from vit_jax.core.log import log
from vit_jax.core.progress import Progress
from vit_jax.runtime import internals
from vit_jax.runtime.hardware import TPU_CHIPS

T = TypeVar("T")

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_PATIENCE_MS = 24 * 3600 * 1000  # For a slow host. A dead one is found by its missing heartbeat.
_EXIT_PATIENCE_S = 30  # A host that fails alone waits this long for the others, then ends them.
_rounds = itertools.count()


def connect(
    coordinator: str | None = None, num_hosts: int | None = None, host_id: int | None = None
) -> None:
    """Joins the job that the arguments name, or else that of Slurm or the TPU slice, if any."""
    if (coordinator, num_hosts, host_id) != (None, None, None):
        options = _explicit(coordinator, num_hosts, host_id)
    elif jax.distributed.is_initialized() or internals.has_started():
        options = None  # Too late, so it is left to the program that calls us.
    else:
        options = detect(os.environ, TPU_CHIPS)
    if options is not None and not jax.distributed.is_initialized():
        jax.distributed.initialize(**options, shutdown_timeout_seconds=_EXIT_PATIENCE_S)
        if jax.process_count() == 1 and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # jax took it, to tell other hosts.
    if jax.distributed.is_initialized() and not is_leader():
        log.setLevel(logging.ERROR)


def detect(environment: Mapping[str, str], tpu_chips: int) -> dict[str, Any] | None:
    """The options of `jax.distributed.initialize`; None for a plain local run. Asks no server."""
    # SLURM_NTASKS alone is also set in the batch script itself, which is a single process.
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        options: dict[str, Any] = dict(cluster_detection_method="slurm")
        if environment.get("CUDA_VISIBLE_DEVICES") and "JAX_LOCAL_DEVICE_IDS" not in environment:
            options["local_device_ids"] = _own_gpus(environment)
        return options
    if not tpu_chips or "tpu" not in (environment.get("JAX_PLATFORMS") or "tpu"):
        return None
    if workers := environment.get("TPU_WORKER_HOSTNAMES"):  # GKE, Colab and Kaggle.
        return {} if "," in workers else None
    return None if "TPU_SKIP_MDS_QUERY" in environment else {}


def _own_gpus(environment: Mapping[str, str]) -> list[int]:
    """A Slurm task's share of the GPUs that it sees. jax would take the one of its own number."""
    visible = len(environment["CUDA_VISIBLE_DEVICES"].split(","))
    tasks = -(-int(environment["SLURM_STEP_NUM_TASKS"]) // int(environment["SLURM_STEP_NUM_NODES"]))
    per_task = environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]  # As in "a100:4".
    on_node = int(environment.get("SLURM_GPUS_ON_NODE", visible))
    if per_task == str(visible) or visible < on_node or visible == 1:  # Slurm hides the others'.
        return list(range(visible))
    if visible % tasks:
        raise UserError(
            f"The {visible} GPUs of a node do not divide among its {tasks} tasks. Start the job "
            "with --ntasks-per-node=1."
        )
    first = int(environment["SLURM_LOCALID"]) * visible // tasks
    return list(range(first, first + visible // tasks))


def _explicit(coordinator: str | None, count: int | None, index: int | None) -> dict[str, Any]:
    if coordinator is None or count is None or index is None:
        raise UserError("--coordinator, --num-hosts and --host-id go together. Give all three.")
    address = re.fullmatch(r"(.+):(\d+)", coordinator)
    if not address or not 0 < int(address[2]) < 2**16:
        raise UserError(f"--coordinator takes HOST:PORT of host 0, not {coordinator!r}.")
    if not 0 <= index < count:
        raise UserError(f"--host-id must lie from 0 to {count - 1}, not {index}.")
    return dict(
        coordinator_address=coordinator,
        num_processes=count,
        process_id=index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if address[1] in _LOOPBACK else None,
    )


def is_leader() -> bool:
    """Host 0 alone writes logs and tends the workdir."""
    return jax.process_index() == 0


def everywhere(action: Callable[[], T], error: type[UserError] = UserError) -> T:
    """Runs `action` on every host. If it raises a `UserError` on any, it does on all.

    The error has the class `error` only if those of all failing hosts have it.
    """
    if jax.process_count() == 1:
        return action()
    failure: tuple[str, bool] | None = None
    try:
        result = action()
    except UserError as raised:
        failure = (str(raised), isinstance(raised, error))
    failures = [(host, *each) for host, each in enumerate(gather(failure)) if each]
    if not failures:
        return result
    host, message, as_expected = min(failures, key=lambda each: each[2])
    raise (error if as_expected else UserError)(f"On host {host}: {message}" if host else message)


def on_leader(action: Callable[[], T]) -> T:
    """Runs `action` on host 0, and gives all hosts its result, as JSON data, or its `UserError`."""
    return gather(everywhere(lambda: action() if is_leader() else None))[0]


def gather(value: Any) -> list[Any]:
    """Every host's `value`, as JSON data. All must call it, from their main thread."""
    if jax.process_count() == 1:
        return [value]
    client = internals.coordination_client()
    if client is None:
        raise UserError("On several hosts, call jax.distributed.initialize() before any other jax.")
    prefix = f"vit_jax/{next(_rounds)}"
    client.key_value_set(f"{prefix}/{jax.process_index()}", json.dumps(value))
    keys = (f"{prefix}/{host}" for host in range(jax.process_count()))
    return [json.loads(client.blocking_key_value_get(key, _PATIENCE_MS)) for key in keys]


def from_leader(arrays: T) -> T:
    """Host 0's tree of NumPy arrays, for a result that processors might round differently."""
    if jax.process_count() == 1:
        return arrays
    return jax.device_get(multihost_utils.broadcast_one_to_all(arrays))


def whole(array: jax.Array) -> np.ndarray:
    """On every host, however it is sharded. All must call it."""
    if array.is_fully_addressable:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def check_same(facts: Mapping[str, Any]) -> None:
    """Hosts that differ would hang in a collective, or mix their data unseen."""
    first, *others = gather(facts)
    for host, other in enumerate(others, 1):
        if differing := [name for name in first | other if first.get(name) != other.get(name)]:
            raise UserError(
                f"Hosts 0 and {host} differ in {a_few(differing)}. All need the same command, code "
                "and data."
            )


def progress(items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    """Host 0 shows how far it is. Without `total`, the items must have a length."""
    count = operator.length_hint(items) if total is None else total
    with contextlib.closing(Progress(title, count, minor=True)) as shown:
        for done, item in enumerate(items, 1):
            yield item
            shown.reach(done)


def show(text: str) -> None:
    """Prints a command's result once, and not once for each host."""
    if is_leader():
        print(text)
