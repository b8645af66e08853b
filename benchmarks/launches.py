"""Times the commands as users launch them.

python benchmarks/launches.py loop FOLDER      # `train` on JPEGs, against the bare step.
python benchmarks/launches.py again            # A second launch compiles nothing.
python benchmarks/launches.py predict PHOTO    # Start to exit, against transformers.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
from figures import Figure, command, report

import vit_jax
from vit_jax.runtime import meshes
from vit_jax.runtime.allocator import reuse_freed_memory
from vit_jax.training.fitting import fit
from vit_jax.training.task import create_task
from vit_jax.training.workdir.logs import read_metrics

ROUNDS = 5
MODEL = "google/vit-base-patch16-224"
IN_TRANSFORMERS = """
import sys, torch, transformers
from PIL import Image
processor = transformers.ViTImageProcessor.from_pretrained(sys.argv[1])
model = transformers.ViTForImageClassification.from_pretrained(sys.argv[1])
with torch.inference_mode():
    logits = model(**processor(Image.open(sys.argv[2]).convert("RGB"), return_tensors="pt")).logits
print(model.config.id2label[int(logits.argmax())])
"""


def loop(scratch: Path, folder: Path) -> Iterator[Figure]:
    """A run of ViT-Ti/16 and its bare step take turns: the run is paused by SIGSTOP meanwhile."""
    import psutil

    every, rounds = 4, 3 * ROUNDS
    fields = dict(dataset=str(folder), num_classes=None, train_size=None, batch=8, log_every=every)
    fields |= dict(total_steps=10_000, **{"model.name": "vit_ti16"})
    reuse_freed_memory()
    config = vit_jax.load_config("pretrain:imagenet", **fields).unlock()
    stepper = fit(task := create_task(config)).stepper
    batch, state = meshes.shard_batch(task.batches()[0], stepper.mesh), stepper.create_state({})

    def bare_rate() -> float:
        nonlocal state
        began = time.perf_counter()
        with jax.set_mesh(stepper.mesh):
            for _ in range(every):
                state, _ = stepper.step(state, batch)
        jax.block_until_ready(state)
        return every * config.batch / (time.perf_counter() - began)

    def next_rate() -> float:
        lines = len(read_metrics(workdir))
        while len(records := read_metrics(workdir)) == lines:
            if job.poll() is not None:
                sys.exit("Training has failed.")
            time.sleep(0.2)
        return records[-1]["train/examples_per_second"]

    bare_rate()
    workdir, ratios, rates = scratch / "run", [], []
    words = [sys.executable, "-m", "vit_jax.main", "--config=pretrain:imagenet"]
    words += [f"--workdir={workdir}", *(f"--config.{k}={v}" for k, v in fields.items())]
    with psutil.Popen(words) as job:
        try:
            for _ in range(rounds):
                next_rate()  # This interval held the pause.
                rates.append(next_rate())
                job.suspend()
                ratios.append(rates[-1] / bare_rate())
                job.resume()
        finally:
            job.kill()
    share, (low, _, high) = statistics.median(ratios), statistics.quantiles(ratios)
    yield Figure("the loop", f"{statistics.median(rates):.1f} images/s")
    yield Figure("of the bare step", f"{share:.1%} ({low:.0%} to {high:.0%})", "95%", share >= 0.95)


def again(scratch: Path) -> Iterator[Figure]:
    words = [sys.executable, "-m", "vit_jax.main", "--config=pretrain:digits"]
    environment = os.environ | {"JAX_EXPLAIN_CACHE_MISSES": "1"}
    counts = []
    for name in ("first", "second"):
        began = time.perf_counter()
        said = subprocess.run(
            [*words, "--config.total_steps=20", f"--workdir={scratch / name}"],
            env=environment,
            capture_output=True,
            text=True,
            check=True,
        ).stderr
        counts.append(said.count("PERSISTENT COMPILATION CACHE MISS"))
        measured = f"{counts[-1]} compiled, {time.perf_counter() - began:.1f} s"
        met = counts[0] > 0 and counts[-1] == 0
        yield Figure(f"{name} launch", measured, *(("0 compiled", met) if name == "second" else ()))


def predict(photo: Path, peers: str) -> Iterator[Figure]:
    """Both read the weights from the hub's cache."""

    def theirs() -> tuple[str, float]:
        began = time.perf_counter()
        label = subprocess.check_output([peers, "-c", IN_TRANSFORMERS, MODEL, photo], text=True)
        return label.strip(), time.perf_counter() - began

    def ours() -> tuple[str, float]:
        (result,), seconds = command("vit_jax", "predict", MODEL, photo, "--json")
        return result["top"][0]["label"], seconds

    expected, _ = theirs()  # Downloads.
    label, first = ours()
    if label != expected:
        sys.exit(f"We see {label}, and transformers {expected}.")
    times = [(ours()[1], theirs()[1]) for _ in range(ROUNDS)]
    mine, other = (statistics.median(each) for each in zip(*times, strict=True))
    yield Figure("transformers", f"{other:.1f} s")
    yield Figure("ours, compiling", f"{first:.1f} s", f"{other:.1f} s", first <= other)
    yield Figure("ours, from then on", f"{mine:.1f} s", f"{other:.1f} s", mine <= other)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("name", choices=("loop", "again", "predict"))
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON")
    args = parser.parse_args()
    if args.name != "again" and not args.path:
        parser.error(f"{args.name} needs a path")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VIT_JAX_CACHE"] = f"{folder}/cache"
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        runs = dict(
            loop=loop(Path(folder), args.path),
            again=again(Path(folder)),
            predict=predict(args.path, args.peers),
        )
        return report(runs[args.name])


if __name__ == "__main__":
    sys.exit(main())
