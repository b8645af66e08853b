"""Video models: learning, cost and memory.

python benchmarks/video.py weizmann FOLDER   # The recipe `video` from google/vit-base-patch16-224.
python benchmarks/video.py motion            # Every variant, on the direction of a moving square.
python benchmarks/video.py cost              # Multiply-adds and time, also against transformers.
python benchmarks/video.py tpu               # The compiler's estimate of a step. Needs libtpu.
python benchmarks/video.py memory            # Reading one clip from a short and a long video.

TORCH_PYTHON names another Python for transformers in `cost`.
"""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from clips import write_video
from contenders.protocol import Case
from figures import Figure, run_named, timed_training
from race import OURS, against_transformers, race_cases

import vit_jax
from vit_jax.models.common.shapes import measure
from vit_jax.models.video.model import FAMILIES

VIT = "google/vit-base-patch16-224"
VARIANTS = [f"{name}_{each}" for name, kind in FAMILIES.items() for each in kind.variants]
# In a process of its own, for its own peak.
READ_CLIP = """
import re, sys, time
from vit_jax.data.video.preprocessing import Clips
clips = Clips(frames=32, stride=2, crop_fraction=1)
clips.view(sys.argv[1])
began = time.perf_counter()
clips.view(sys.argv[1])
print(time.perf_counter() - began)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def weizmann(scratch: Path, data: Path) -> Iterator[Figure]:
    for name in ("timesformer", "vivit"):
        fields = {"init": VIT, "dataset": data, "model.name": name, "augment.flip": True}
        result, duration = timed_training("vit_jax", "video", scratch / name, 15, **fields)
        accuracy, count = result["eval/accuracy"], result["eval/count"]
        yield Figure(name, f"{accuracy:.1%} of {count}", "90%", accuracy >= 0.9)
        yield duration


def motion(scratch: Path) -> Iterator[Figure]:
    """Each clip is there forwards and backwards, so no set of frames tells its direction."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 200), ("test", 100)):
        for n in range(count):
            still = np.zeros((16, 16, 3), np.uint8)
            still[:4, :4] = rng.integers(96, 256, 3)
            top, left = rng.integers(13), rng.integers(6)
            frames = [np.roll(still, (top, left + t), (0, 1)) for t in range(8)]
            write_video(scratch / f"data/{split}/right/{n}.mp4", frames)
            write_video(scratch / f"data/{split}/left/{n}.mp4", frames[::-1])
    sizes = dict(patch_size=8, width=64, depth=2, heads=4, mlp_dim=128)
    fields: dict[str, object] = {f"model.{option}": value for option, value in sizes.items()}
    fields |= dict(dataset=scratch / "data", resolution=16, batch=16, total_steps=800)
    fields |= dict(base_lr=3e-4, eval_every=800, checkpoint_every=800, head_lr_scale=1)
    fields |= {
        "augment.flip": False,
        "augment.crop_shares": (),
        "augment.color_jitter": 0,
        "dtype": "float32",
    }
    for name in VARIANTS:
        fields["model.name"] = name
        result, _ = timed_training("vit_jax", "video", scratch / name, 15, **fields)
        accuracy, is_blind = result["eval/accuracy"], name.endswith("space")
        target, met = (
            ("43% to 57%", abs(accuracy - 0.5) <= 0.07) if is_blind else ("90%", accuracy >= 0.9)
        )
        yield Figure(name, f"{accuracy:.1%}", target, met)


def cost(_: Path) -> Iterator[Figure]:
    """One clip of 224 px in float32, with each paper's frames."""
    models = {f"{name}_b16": vit_jax.create_model(f"{name}_b16", 400) for name in VARIANTS}
    frames = {name: type(model).__dict__["usual_shape"][0] for name, model in models.items()}
    cases = {name: Case("inference", name, 1, "float32", frames=frames[name]) for name in models}
    for (name, model), result in zip(
        models.items(), race_cases([*cases.values()], OURS, 3), strict=True
    ):
        size = measure(model)
        yield Figure(
            name, f"{size.params / 1e6:.1f}M, {size.macs / 1e9:.0f}G, {result.median:.2f} s"
        )
    yield from against_transformers(cases["timesformer_divided_b16"])


def tpu(_: Path) -> Iterator[Figure]:
    """A training step of each family's Kinetics recipe."""
    for name in VARIANTS:
        family = name.partition("_")[0]
        fields = {"model.name": f"{name}_b16", "train_size": 240_000}
        config = vit_jax.load_config(f"video:{family}_kinetics400", **fields)
        plan = vit_jax.plan(config, target := "v3-32" if family == "vivit" else "v3-8")
        measured = f"{plan['estimated_step_seconds']:.3f} s on {target}"
        yield Figure(name, measured, "fits", plan["fits"])


def memory(scratch: Path) -> Iterator[Figure]:
    """The middle 32 frames at stride 2, of 640x360 at 25 frames a second."""
    texture = np.random.default_rng(0).integers(256, size=(45, 80, 3), dtype=np.uint8)
    texture = texture.repeat(8, 0).repeat(8, 1)
    peaks = []
    for seconds in (10, 600):
        write_video(
            file := scratch / f"{seconds}.mp4",
            (np.roll(texture, n, 1) for n in range(25 * seconds)),
        )
        took, peak = map(
            float, subprocess.check_output([sys.executable, "-c", READ_CLIP, file]).split()
        )
        peaks.append(peak)
        yield Figure(f"a video of {seconds} s", f"{peak / 1024:.0f} MiB, {took:.2f} s")
    yield Figure(
        "memory, long over short", f"{peaks[1] / peaks[0]:.2f}", "1.1", peaks[1] < 1.1 * peaks[0]
    )


if __name__ == "__main__":
    sys.exit(run_named(__doc__, weizmann, motion, cost, tpu, memory))
