"""The Perceiver: learning on each kind of input, fusion, and its cost.

python benchmarks/perceiver.py spectrograms FOLDER   # Spoken digits, in class folders.
python benchmarks/perceiver.py raw_audio FOLDER
python benchmarks/perceiver.py points FOLDER         # ModelNet10, as train.npz and test.npz.
python benchmarks/perceiver.py pixels FOLDER         # Fashion-MNIST.
python benchmarks/perceiver.py fusion                # Classes that need sound and picture.
python benchmarks/perceiver.py scaling               # Time and memory by the number of inputs.
"""

import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from clips import write_video
from figures import Figure, run_named, timed_training

import vit_jax
from vit_jax.runtime.allocator import reuse_freed_memory


def trained(recipe: str, run: Path, target: float, **fields: object) -> Iterator[Figure]:
    result, duration = timed_training("vit_jax", f"perceiver:{recipe}", run, 15, **fields)
    accuracy, count = result["eval/accuracy"], result["eval/count"]
    wanted = f"{target:.0%}" if target else ""
    yield Figure("accuracy", f"{accuracy:.1%} of {count}", wanted, accuracy >= target)
    yield duration


def spectrograms(scratch: Path, data: Path) -> Iterator[Figure]:
    return trained("audio", scratch / "spectrograms", 0.95, dataset=data)


def raw_audio(scratch: Path, data: Path) -> Iterator[Figure]:
    return trained("audio", scratch / "raw", 0, dataset=data, **{"audio.mels": 0})


def points(scratch: Path, data: Path) -> Iterator[Figure]:
    return trained("points", scratch / "points", 0.8, dataset=data)


def pixels(scratch: Path, data: Path) -> Iterator[Figure]:
    return trained("images", scratch / "pixels", 0.85, dataset=data)


def fusion(scratch: Path) -> Iterator[Figure]:
    """Does the square's colour go with the tone's pitch? Neither tells anything by itself."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 240), ("test", 200)):
        for n in range(count):
            colour, pitch = divmod(n % 4, 2)
            still = rng.integers(60, size=(16, 16, 3)).astype(np.uint8)
            top, left = rng.integers(2, 9, 2)
            still[top : top + 6, left : left + 6, 2 * colour] = rng.integers(160, 256)
            hertz = rng.uniform(*[(300, 700), (1500, 3000)][pitch])
            sound = 0.3 * np.sin(2 * np.pi * hertz * np.arange(5120) / 16_000)
            name = "same" if colour == pitch else "other"
            file = scratch / f"data/{split}/{name}/{n}.mp4"
            write_video(file, [still] * 8, sound + rng.normal(0, 0.05, 5120))
    shared: dict[str, Any] = dict(dataset=scratch / "data", total_steps=400, eval_every=400)
    picture = {"resolution": 16, "frames": 2, "model.video_patch": "2,4,4"}
    sound_fields = {"audio.seconds": 0.3}
    perceiver = vit_jax.load_config("perceiver:audio").model.to_dict()
    as_video = {f"model.{key}": x for key, x in perceiver.items() if not isinstance(x, tuple)}
    as_video |= dict(optimizer="muon", base_lr=5e-3, head_lr_scale=1, batch=16, dtype="float32")
    runs: dict[str, tuple[str, dict[str, Any]]] = {
        "sound alone": ("perceiver:audio", sound_fields | {"batch": 16}),
        "picture alone": ("video", picture | as_video),
        "both": ("perceiver:audio_video", picture | sound_fields),
    }
    scores: list[float] = []
    for name, (config, fields) in runs.items():
        result, duration = timed_training("vit_jax", config, scratch / name, 15, **shared | fields)
        target = "above either" if name == "both" else ""
        accuracy = result["eval/accuracy"]
        met = not target or accuracy > max(scores)
        yield Figure(name, f"{accuracy:.1%} in {duration.measured}", target, met)
        scores.append(accuracy)


def scaling(_: Path) -> Iterator[Figure]:
    """The ImageNet model on one image in float32. Memory is the compiled program's scratch."""
    reuse_freed_memory()
    model = vit_jax.create_model("perceiver", dtype="float32")
    variables = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 2, 2, 3), np.float32))
    costs = []
    for rows in (56, 112, 224, 1120, 2240):
        image = jax.random.normal(jax.random.key(0), (1, rows, 224, 3))
        forward = jax.jit(model.apply).lower(variables, image).compile()
        times = []
        for _turn in range(4):
            began = time.perf_counter()
            jax.block_until_ready(forward(variables, image))
            times.append(time.perf_counter() - began)
        memory: Any = forward.memory_analysis()
        seconds, size = statistics.median(times[1:]), memory.temp_size_in_bytes
        costs.append((seconds, size))
        yield Figure(f"{rows * 224:,} inputs", f"{seconds:.1f} s, {size / 2**20:,.0f} MiB")
    for name, ratio in zip(("time", "memory"), np.divide(costs[-1], costs[2]), strict=True):
        yield Figure(f"{name} for ten times the inputs", f"{ratio:.1f}x", "10x", round(ratio) <= 10)


if __name__ == "__main__":
    sys.exit(run_named(__doc__, spectrograms, raw_audio, points, pixels, fusion, scaling))
