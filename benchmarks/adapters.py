"""What the benchmarks of LoRA share."""

import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from figures import Figure, with_interval

from vit_jax.weights import checkpoints


def footprint(workdir: Path) -> dict[str, float]:
    """The share of the parameters that a run trains, and the bytes of a checkpoint."""
    newest = checkpoints.list_checkpoints(workdir)[0]
    sizes = {
        item: sum(math.prod(x["shape"]) for name, x in arrays.items() if name.startswith("params/"))
        for item, arrays in checkpoints.read_metadata(newest)["arrays"].items()
    }
    stored = sum(file.stat().st_size for file in newest.rglob("*") if file.is_file())
    return dict(trained=sizes["variables"] / sum(sizes.values()), checkpoint_bytes=stored)


def lora_against_whole(title: str, *runs: list[dict[str, Any]]) -> Iterator[Figure]:
    """Of two lists of runs: those that train every weight, and those with LoRA."""
    measures = ("accuracy", "trained", "peak_bytes", "checkpoint_bytes")
    whole, lora = ({k: statistics.mean(run[k] for run in own) for k in measures} for own in runs)
    for name, mean, own in zip(("every weight", "LoRA"), (whole, lora), runs, strict=True):
        yield Figure(f"{title}, {name}", with_interval(mean["accuracy"], own[0]["count"]))
        yield Figure("  each", "; ".join(f"{x['accuracy']:.2%} in {x['time']}" for x in own))
        yield Figure("  peak", f"{mean['peak_bytes'] / 2**30:.2f} GiB")
        yield Figure("  checkpoint", f"{mean['checkpoint_bytes'] / 1e6:,.1f} MB")
    gap = round(100 * (lora["accuracy"] - whole["accuracy"]), 6)
    memory = lora["peak_bytes"] / whole["peak_bytes"]
    yield Figure("  LoRA's gain", f"{gap:+.2f}", "at least -1", gap >= -1)
    yield Figure("  trained", f"{lora['trained']:.2%}", "under 2%", lora["trained"] < 0.02)
    yield Figure("  memory", f"{memory:.2f}", "under 1", memory < 1)
