"""Checks what a pod's user relies on, through the commands.

python benchmarks/pods.py meshes FOLDER   # The same losses on every mesh. FOLDER: Multi30k.
python benchmarks/pods.py plans           # The large models fit their slices.
python benchmarks/pods.py recipes         # So does every recipe that names one.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from figures import Figure, command, report

import vit_jax
from seq2seq.data.corpus import Corpus
from vit_jax.api.configs import list_configs
from vit_jax.training.workdir.logs import read_metrics
from vit_jax.weights.hub import Repository

DIGITS = ["--config=pretrain:digits", "--config.model.depth=2", "--config.model.dropout=0.1"]
# For each: the devices of each process, and the mesh.
MESHES: dict[str, tuple[list[int], dict[str, int]]] = {
    "8 data": ([8], {}),
    "8 fsdp": ([8], {"mesh.fsdp": 8}),
    "2x2x2": ([8], {"mesh.fsdp": 2, "mesh.model": 2}),
    "2 processes, 2x2x1": ([2, 2], {"mesh.fsdp": 2}),
}
PLANS = [
    ("ViT-B/16", "v3-8"),
    ("ViT-B/16", "v3-32"),
    ("ViT-L/16", "v3-128"),
    ("ViT-H/14", "v3-512"),
    ("ViT-G/14", "v3-512"),
]


def flags(**fields: object) -> list[str]:
    return [f"--config.{field}={value}" for field, value in fields.items()]


def start(arguments: list[str], workdir: Path, devices: int = 1) -> subprocess.Popen[bytes]:
    words = [sys.executable, "-m", "vit_jax.main", "train", f"--workdir={workdir}", *arguments]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.Popen(words, env=environment, stdout=subprocess.DEVNULL)


def train(arguments: list[str], workdir: Path, devices: list[int] | None = None) -> None:
    if devices and len(devices) > 1:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            arguments = [*arguments, f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"]
        hosts = [[f"--num-hosts={len(devices)}", f"--host-id={n}"] for n in range(len(devices))]
    else:
        hosts = [[]]
    jobs = [start(arguments + h, workdir, n) for h, n in zip(hosts, devices or [1], strict=True)]
    if any([job.wait() for job in jobs]):
        sys.exit(f"Training in {workdir} failed.")


def meshes(scratch: Path, corpus: Path) -> Iterator[Figure]:
    common = flags(total_steps=20, log_every=1, batch=32, optimizer="adamw", base_lr=1e-3)
    small = scratch / "corpus"
    small.mkdir()
    for split, count in (("train", 2000), ("val", 20)):
        pairs = Corpus(corpus, "en", "de").read(split)
        for language, lines in (("en", pairs.sources), ("de", pairs.targets)):
            (small / f"{split}.{language}").write_text("\n".join(lines[:count]), encoding="utf-8")
    depths = {"model.encoder_depth": 1, "model.decoder_depth": 1}
    text = flags(dataset=small, vocab_size=1000, max_length=20, **depths)
    for task, recipe in (
        ("ViT", DIGITS),
        ("translation", translation := ["--config=translate:transformer_small", *text]),
        # Without ReLU's kink, at which a difference in rounding can switch a unit on or off.
        ("translation with GELU", [*translation, "--config.model.activation=gelu_tanh"]),
    ):
        losses = {}
        for name, (devices, mesh) in {"1 device": ([1], {}), **MESHES}.items():
            train([*recipe, *common, *flags(**mesh)], workdir := scratch / task / name, devices)
            records = read_metrics(workdir)
            losses[name] = np.array([r.get("train/loss") or r["eval/loss"] for r in records])
        for name in MESHES:
            gap = np.abs(losses[name] - losses["1 device"]).max()
            yield Figure(f"{task}, {name}", f"{gap:.1e}", "1e-5", gap <= 1e-5)


def planned(title: str, config: str, target: str, **fields: object) -> tuple[Figure, float]:
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    words = (f"--config={config}", f"--target={target}", *flags(**fields), "--json")
    (plan,), seconds = command("vit_jax", "plan", *words)
    print(json.dumps(plan), file=sys.stderr)
    peak, room = plan["peak_bytes"] / 2**30, plan["hbm_bytes"] / 2**30
    return Figure(
        f"{title} on {target}", f"{peak:.2f} GiB", f"{room:.2f} GiB", plan["fits"]
    ), seconds


def plans() -> Iterator[Figure]:
    for model, target in PLANS:
        fits, seconds = planned(model, "pretrain:imagenet", target, **{"model.name": model})
        yield fits
        yield Figure("  time to plan", f"{seconds:.0f} s", "under 180 s", seconds < 180)


def recipes() -> Iterator[Figure]:
    """Stands in for what a user gives: the data's size, the weights, and a teacher."""
    for name in list_configs():
        if target := "".join(re.findall(r"on (v\d\w*-\d+)", list_configs()[name])):
            config, fields = vit_jax.load_config(name), dict[str, object]()
            if config.train_size is None:
                large = "21k" in name
                fields["num_classes"] = config.num_classes or 21_843
                fields["train_size"] = 14_000_000 if large else 1000
            if not config.model.name:
                size = "vit_l16" if name.endswith("_512") else "vit_b16"
                fields["model.name"] = "bert_base" if name.startswith("bert") else size
            if "distilled" in name:
                weights = Repository("google/vit-base-patch16-224", on_hub=True)
                weights.require("config.json")
                fields["teacher.source"] = weights.require("model.safetensors").parent
            yield planned(name, name, target, **fields)[0]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("name", choices=("meshes", "plans", "recipes"))
    parser.add_argument("folder", nargs="?", type=Path)
    args = parser.parse_args()
    if args.name == "meshes" and not args.folder:
        parser.error("meshes needs a folder of parallel text")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(scratch / "compiled")
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        runs = dict(
            meshes=meshes(scratch, args.folder),
            plans=plans(),
            recipes=recipes(),
        )
        return report(runs[args.name])


if __name__ == "__main__":
    sys.exit(main())
