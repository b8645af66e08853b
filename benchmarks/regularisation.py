"""Measures what SAM, a teacher and a soup give, through the commands. FOLDER: Fashion-MNIST.

python benchmarks/regularisation.py sam FOLDER
python benchmarks/regularisation.py distillation FOLDER
python benchmarks/regularisation.py soup FOLDER

Every run trains on the same 2,000 images. Whatever is chosen is chosen on the holdout of the train
split, and only then is the test split scored.
"""

import argparse
import dataclasses
import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from figures import Figure, command, report, timed_training

SEEDS = (0, 1, 2)
RHOS = (0.05, 0.2, 0.5, 1.0)
STEPS = 800
MINUTES = 3
REAL = "timm/resnet18.a1_in1k"

SIZES: dict[str, dict[str, Any]] = dict(
    vit=dict(name="vit"),
    mixer=dict(name="mixer", patch_size=7, width=64, depth=3, token_mlp_dim=32, mlp_dim=256),
)
# As in Chen et al. (2022), AdamW with weight decay is all that holds the model back.
PLAIN = {"optimizer": "adamw", "base_lr": 3e-3, "label_smoothing": 0, "augment.flip": False}
AUGMENTED = {"augment.flip": True, "augment.shift": 2, "augment.mixup": 0.8, "augment.cutmix": 1.0}
FINE_TUNING = {
    **dict(init=REAL, resolution=48, optimizer="adamw", batch=32, total_steps=250, reset_head=True),
    **{"preprocess.crop_fraction": 0, "augment.min_crop_area": 1, "dtype": "float32"},
    **dict(probe=False, use_best=False, freeze_batch_norm=False, label_smoothing=0),
    **dict(layer_decay=1, head_lr_scale=10, warmup_share=0.05),
    **{"augment.flip": True, "augment.crop_jitter": 0},
}


@dataclasses.dataclass
class Runs:
    """`results` has each run's last metrics, and `seconds` its time."""

    data: Path
    scratch: Path
    results: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    seconds: list[float] = dataclasses.field(default_factory=list)

    def train(self, name: str, config: str, **fields: Any) -> float:
        """Gives the holdout's accuracy. A name is trained once."""
        if name not in self.results:
            fields |= dict(dataset=self.data, train_examples=2000, eval_split="holdout")
            fields |= dict(eval_every=10**6, checkpoint_every=10**6)
            self.results[name], time = timed_training(
                "vit_jax", config, self.scratch / name, MINUTES, **fields
            )
            self.seconds.append(float(time.measured.split()[0]))
        return self.results[name]["eval/accuracy"]

    def small(self, name: str, model: dict[str, Any], **fields: Any) -> float:
        options = {f"model.{option}": value for option, value in model.items()}
        fields = PLAIN | options | {"total_steps": STEPS} | fields
        return self.train(name, "pretrain:fashion_mnist", **fields)

    def test(self, name: str) -> float:
        words = (f"--dataset={self.data}", "--split=test", "--batch=250", "--json")
        return command("vit_jax", "evaluate", self.scratch / name, *words)[0][0]["accuracy"]

    def longest(self) -> Figure:
        seconds, limit = max(self.seconds), 60 * MINUTES
        return Figure("the longest run", f"{seconds:.0f} s", f"under {limit} s", seconds < limit)


def summary(title: str, accuracies: Sequence[float]) -> Figure:
    mean, deviation = statistics.mean(accuracies), statistics.stdev(accuracies)
    each = ", ".join(f"{100 * accuracy:.2f}" for accuracy in accuracies)
    return Figure(title, f"{mean:.2%} +- {100 * deviation:.2f} ({each})")


def sam(runs: Runs) -> Iterator[Figure]:
    def train(family: str, rho: float, seed: int = 0, steps: int = STEPS) -> str:
        name, fields = f"{family}-{rho}-{steps}-{seed}", {"sam.rho": rho}
        runs.small(name, SIZES[family], seed=seed, total_steps=steps, **fields)
        return name

    for family in SIZES:
        held_out = {rho: runs.results[train(family, rho)]["eval/accuracy"] for rho in (0, *RHOS)}
        fitted = runs.results[train(family, 0)]["train/accuracy"]
        yield Figure(f"{family}, on its own images", f"{fitted:.2%}")
        for rho, accuracy in held_out.items():
            yield Figure(f"{family}, holdout, rho {rho}", f"{accuracy:.2%}")
        best = max(RHOS, key=held_out.__getitem__)
        for title, rho, steps in (
            ("plain", 0, STEPS),
            ("twice the steps", 0, 2 * STEPS),
            (f"SAM, rho {best}", best, STEPS),
        ):
            names = [train(family, rho, seed, steps) for seed in SEEDS]
            yield summary(f"{family}, {title}", [runs.test(name) for name in names])
    yield runs.longest()


def distillation(runs: Runs) -> Iterator[Figure]:
    runs.train("teacher", "finetune", **FINE_TUNING, base_lr=1e-3)
    yield Figure("teacher", f"{runs.test('teacher'):.2%}")
    student = dict(name="vit", distillation_token=True, pool="distilled")
    teacher = {"teacher.source": runs.scratch / "teacher"}
    kinds: dict[str, dict[str, Any]] = dict(
        alone={},
        hard=teacher,
        soft=teacher | {"teacher.kind": "soft"},
    )
    for kind, fields in kinds.items():
        for seed in SEEDS:
            runs.small(f"{kind}-{seed}", student, seed=seed, batch=64, **AUGMENTED, **fields)
        yield summary(f"student, {kind}", [runs.test(f"{kind}-{seed}") for seed in SEEDS])
    yield runs.longest()


def soup(runs: Runs) -> Iterator[Figure]:
    """Each seed gives a model, four fine-tunings of it, and their two soups."""
    variations: list[dict[str, Any]] = [
        {"base_lr": 3e-4},
        {"base_lr": 1e-3, "augment.shift": 1},
        {"base_lr": 1e-3, "augment.erase": 0.5, "label_smoothing": 0.1},
        {"base_lr": 2e-3, "augment.mixup": 0.2},
    ]
    found: dict[str, list[float]] = {}
    for seed in SEEDS:
        runs.small(base := f"base-{seed}", {}, seed=seed, total_steps=200)
        names = [f"tuned-{seed}-{number}" for number in range(len(variations))]
        held_out = {}
        for number, (name, fields) in enumerate(zip(names, variations, strict=True)):
            fields = fields | {"init": runs.scratch / base, "augment.flip": True}
            held_out[name] = runs.small(
                name, {}, seed=10 * seed + number, total_steps=400, **fields
            )
        tested = {name: runs.test(name) for name in names}
        scores = {
            "ingredients, their mean": statistics.mean(tested.values()),
            "the best on the holdout": tested[max(names, key=held_out.__getitem__)],
        }
        greedy = ("--greedy", f"--dataset={runs.data}", "--split=holdout")
        for kind, words in (("uniform", ()), ("greedy", greedy)):
            sources, out = (runs.scratch / name for name in names), runs.scratch / f"{kind}-{seed}"
            (made,), _ = command("vit_jax", "soup", *sources, f"--out={out}", *words, "--json")
            scores[f"{kind} soup"] = runs.test(out.name)
        kept = sum(each["kept"] for each in made["ingredients"])
        each = ", ".join(f"{accuracy:.2%}" for accuracy in tested.values())
        yield Figure(f"seed {seed}", f"{each}; greedy keeps {kept}")
        for title, score in scores.items():
            found.setdefault(title, []).append(score)
    for title, accuracies in found.items():
        yield summary(title, accuracies)
    yield runs.longest()


def main() -> int:
    benchmarks = {each.__name__: each for each in (sam, distillation, soup)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("name", choices=benchmarks)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        return report(benchmarks[args.name](Runs(args.folder, Path(scratch))))


if __name__ == "__main__":
    sys.exit(main())
