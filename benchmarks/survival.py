"""Kills runs and damages their checkpoints, and compares them with undisturbed ones.

python benchmarks/survival.py classifier
python benchmarks/survival.py gan
python benchmarks/survival.py detector FOLDER      # Photos with boxes.
python benchmarks/survival.py contrastive FOLDER   # Photos with captions.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from figures import Figure, run_named
from pods import DIGITS, flags, start, train

import vit_jax
from vit_jax.core.trees import named_leaves
from vit_jax.weights.checkpoints import list_checkpoints, read_metadata

TIMES = 20


def classifier(scratch: Path) -> Iterator[Figure]:
    return _both(scratch, DIGITS)


def gan(scratch: Path) -> Iterator[Figure]:
    sizes = _model(width=16, depths="(1,)", heads=2, mlp_ratio=1, critic_width=16, critic_depth=1)
    return _both(scratch, ["--config=generate:transgan", *sizes, *flags(dataset="digits", batch=8)])


def detector(scratch: Path, data: Path) -> Iterator[Figure]:
    sizes = _model(name="detr_resnet", width=4, depths="(1,1)", bottleneck=False, queries=30)
    sizes += _model(
        encoder_depth=1, decoder_depth=1, detector_width=16, detector_heads=2, detector_mlp_dim=16
    )
    return _both(scratch, ["--config=detect", *sizes, *flags(dataset=data, resolution=64, batch=2)])


def contrastive(scratch: Path, data: Path) -> Iterator[Figure]:
    sizes = _model(name="vit", patch_size=8, width=16, depth=1, heads=2, mlp_dim=16, joint_width=8)
    sizes += _model(text_width=8, text_depth=1, text_heads=2, text_mlp_dim=8, text_length=16)
    return _both(
        scratch, ["--config=contrastive", *sizes, *flags(dataset=data, resolution=16, batch=8)]
    )


def _model(**options: object) -> list[str]:
    return flags(**{f"model.{name}": value for name, value in options.items()})


def _both(scratch: Path, recipe: list[str]) -> Iterator[Figure]:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(scratch / "compiled")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    recipe = [
        *recipe,
        *flags(total_steps=12, checkpoint_every=2, keep_checkpoints=3, eval_every=7, log_every=1),
    ]
    train(recipe, scratch / "warm-up")  # Fills the compilation cache.
    yield from _kills(scratch / "kills", recipe)
    yield from _damage(scratch / "damage", recipe, scratch / "warm-up")


def logged(workdir: Path) -> list[dict[str, Any]]:
    """The lines of metrics.jsonl, without the values that depend on the clock."""
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    return [
        line | dict.fromkeys(["train/examples_per_second", "train/utilisation"]) for line in lines
    ]


def same_run(workdir: Path, undisturbed: Path) -> bool:
    ours, theirs = (named_leaves(vit_jax.read_variables(w)) for w in (workdir, undisturbed))
    states = [read_metadata(list_checkpoints(w)[0])["arrays"] for w in (workdir, undisturbed)]
    same_weights = all(ours[name].tobytes() == theirs[name].tobytes() for name in theirs)
    return same_weights and states[0] == states[1] and logged(workdir) == logged(undisturbed)


def _kills(scratch: Path, recipe: list[str]) -> Iterator[Figure]:
    """Each run is killed once, at any moment from its launch to its end, and launched again."""
    began = time.perf_counter()
    job = start(recipe, whole := scratch / "whole")
    while not (whole / "config.json").exists() and job.poll() is None:
        time.sleep(0.01)
    writes_from = time.perf_counter() - began
    job.wait()
    ends = time.perf_counter() - began

    rng, equal, in_save = random.Random(0), 0, 0
    for trial in range(TIMES):
        workdir = scratch / str(trial)
        while True:
            job = start(recipe, workdir)
            try:
                job.wait(rng.uniform(writes_from - 0.5, ends))  # Before that, nothing is written.
            except subprocess.TimeoutExpired:
                job.kill()
                job.wait()
                break
            shutil.rmtree(workdir)  # It had finished, so this was no kill.
        in_save += any(workdir.glob("checkpoints/*.partial"))
        train(recipe, workdir)
        equal += same_run(workdir, whole) and not (workdir / "damaged").exists()
    yield Figure("equal after a kill", f"{equal} of {TIMES}", f"{TIMES}", equal == TIMES)
    yield Figure("kills during a save", f"{in_save}")


def _damage(scratch: Path, recipe: list[str], whole: Path) -> Iterator[Figure]:
    """Harms a random file of the newest checkpoint of a run that has two steps to go."""
    rng, equal, set_aside = random.Random(0), 0, 0
    for trial in range(TIMES):
        workdir = Path(shutil.copytree(whole, scratch / str(trial)))
        shutil.rmtree(workdir / "checkpoints/12")
        files = [f for f in sorted((workdir / "checkpoints/10").rglob("*")) if f.is_file()]
        # By the root of the size, so that both the arrays and the small files beside them are hit.
        (file,) = rng.choices(files, [each.stat().st_size ** 0.5 for each in files])
        data = bytearray(file.read_bytes())
        if trial % 3 == 0:
            data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
            file.write_bytes(data)
        elif trial % 3 == 1:
            file.write_bytes(data[: rng.randrange(len(data))])
        else:
            file.unlink()
        train(recipe, workdir)
        equal += same_run(workdir, whole)
        set_aside += (workdir / "damaged/10").exists()
    yield Figure("equal after damage", f"{equal} of {TIMES}", f"{TIMES}", equal == TIMES)
    yield Figure("set aside (the rest is unread)", f"{set_aside}")


if __name__ == "__main__":
    sys.exit(run_named(__doc__, classifier, gan, detector, contrastive))
