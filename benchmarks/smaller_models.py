"""Smaller models. --source names a model that is trained already, and --keep keeps the plots.

python benchmarks/smaller_models.py bert_heads SST2       # BERT-base without 40% of its heads.
python benchmarks/smaller_models.py vit_heads IMAGENET    # The same curves for ViT-B/16.
python benchmarks/smaller_models.py vit_int8 IMAGENET     # ViT-B/16 in 8 bits.
python benchmarks/smaller_models.py translator_int8 MULTI30K
python benchmarks/smaller_models.py student SST2          # With a teacher and without.

IMAGENET has photos of its classes, and labels.tsv with their `file` and `class_index`.
"""

import csv
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from figures import Figure, at_least, command, run_named, with_interval

import seq2seq
import vit_jax
from vit_jax.api.compressing import task_for
from vit_jax.runtime.compiling import jit_forward
from vit_jax.tasks.common import pruning

BERT, VIT = "google-bert/bert-base-uncased", "google/vit-base-patch16-224"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SHARES, SEEDS = (0.8, 0.6, 0.4), range(3)
STUDENT = dict(name="tinybert_4", depth=2, width=96, mlp_dim=384)

Batches = Sequence[tuple[np.ndarray, np.ndarray]]  # Of inputs and labels.


def bert_heads(scratch: Path, data: Path, source: str = "") -> Iterator[Figure]:
    if not source:
        seq2seq.train("bert:classify", source := f"{scratch}/whole", init=BERT, dataset=data)
    net = seq2seq.load(source)
    batches = _sentences(net, data)
    yield from _curves(
        net, data, batches, 256, "BERT-base on SST-2", scratch / "heads_bert.png", 0.01
    )


def vit_heads(scratch: Path, data: Path) -> Iterator[Figure]:
    """32 of the photos choose the heads, and 104 others are scored."""
    net, (files, labels) = vit_jax.load(VIT), _photos(data)
    order = np.random.default_rng(0).permutation(len(files))
    chosen, scored = order[:32], order[32:136].reshape(-1, 8)
    table = scratch / "train.tsv"
    scratch.mkdir(exist_ok=True)
    rows = [f"{files[n]}\t{labels[n]}\ttrain\n" for n in chosen[1:]]
    table.write_text(
        "".join(["file\tlabel\tsplit\n", *rows, f"{files[chosen[0]]}\t{labels[chosen[1]]}\tval\n"])
    )
    batches = [(np.stack([net.preprocess(files[n]) for n in x]), labels[x]) for x in scored]
    yield from _curves(net, table, batches, 32, "ViT-B/16 on ImageNet", scratch / "heads_vit.png")


def _curves(
    net: Any,
    data: Path,
    batches: Batches,
    examples: int,
    title: str,
    plot: Path,
    most_lost: float | None = None,
) -> Iterator[Figure]:
    """The heads are masked, which equals removing them and needs no new compilation."""
    import matplotlib.figure

    @jit_forward
    def guesses(variables: Any, kept: pruning.Heads, inputs: np.ndarray) -> Any:
        with pruning.gated(kept):
            return net.model.apply(variables, inputs).argmax(-1)

    def accuracy(kept: pruning.Heads) -> float:
        right = [np.asarray(guesses(net.variables, kept, x)) == y for x, y in batches]
        return float(np.concatenate(right).mean())

    def shrinking(score: Callable[[pruning.Heads], pruning.Heads]) -> list[pruning.Heads]:
        found = [every]
        for share in SHARES:
            found.append(pruning.in_rounds(found[-1], share, score))
        return found[1:]

    def by_chance(seed: int) -> list[pruning.Heads]:
        rng = np.random.default_rng(seed)
        return shrinking(lambda kept: {name: rng.random(len(x)) for name, x in kept.items()})

    every = pruning.heads_of(net)
    chosen = shrinking(pruning.importance(task_for(net, data), net.variables, examples // 16))
    yield Figure(
        "all heads", with_interval(whole := accuracy(every), sum(len(y) for _, y in batches))
    )
    ours = [*map(accuracy, chosen)]
    chance = np.array([[*map(accuracy, by_chance(seed))] for seed in SEEDS])
    for share, score, others in zip(SHARES, ours, chance.T, strict=True):
        yield at_least(f"{share:.0%} kept, against chance", score, others.mean())
        yield Figure("  at random", ", ".join(f"{each:.3f}" for each in others))
    if most_lost is not None:
        yield at_least("60% kept, against all", ours[1], whole - most_lost)
    yield at_least("speed with 60%", _speed_up(net, pruning.removed(net, chosen[1]), batches), 1)

    figure = matplotlib.figure.Figure(figsize=(5, 3.4), layout="constrained")
    axes, shares = figure.subplots(), 100 * np.array([1, *SHARES])
    lines = 100 * np.insert([ours, *chance], 0, whole, 1)
    axes.plot(shares, lines[0], "o-", label="By importance")
    axes.plot(shares, lines[1:].mean(0), "s--", label="At random, three seeds")
    axes.fill_between(shares, lines[1:].min(0), lines[1:].max(0), color="C1", alpha=0.2)
    axes.set(xlabel="Heads kept (%)", ylabel="Accuracy (%)", title=title, xticks=shares)
    axes.invert_xaxis()
    axes.legend()
    figure.savefig(plot, dpi=100)


def vit_int8(scratch: Path, data: Path) -> Iterator[Figure]:
    vit_jax.export(whole := vit_jax.load(VIT), scratch / "whole")
    command("vit_jax", "compress", scratch / "whole", scratch / "small", "--int8", "--json")
    yield _size(scratch / "small", scratch / "whole")
    small, (files, labels) = vit_jax.load(scratch / "small"), _photos(data)
    before, after = (
        np.array([each["top"][0]["index"] for each in net.predict(files)]) for net in (whole, small)
    )
    yield at_least(f"agreement on {len(files)}", np.mean(before == after), 0.98)
    yield Figure("accuracy", f"{np.mean(before == labels):.3f} to {np.mean(after == labels):.3f}")
    images = np.stack([whole.preprocess(file) for file in files[:8]])
    for count in (1, 8):
        speed = _speed_up(whole, small, [(images[:count], labels)])
        yield Figure(f"speed at batch {count}", f"{speed:.2f}x")


def translator_int8(scratch: Path, data: Path, source: str = "") -> Iterator[Figure]:
    """Rounded as it is, and after 100 more steps in 8 bits."""
    recipe = "translate:transformer_small"
    if not source:
        seq2seq.train(recipe, source := f"{scratch}/first", dataset=data)

    def bleu(source: Any) -> float:
        (result,), _ = command("seq2seq", "evaluate", source, f"--dataset={data}", "--json")
        return result["bleu"]

    seq2seq.export(source, scratch / "whole")
    before, after = seq2seq.compress(source, scratch / "small", int8=True).values()
    share = after["bytes"] / before["bytes"]
    yield Figure("size of the weights", f"{share:.3f}", "at most 0.28", share <= 0.28)
    yield _size(scratch / "small", scratch / "whole")._replace(target="", met=True)
    yield Figure("float32", f"{(whole := bleu(source)):.2f}")
    yield at_least("8 bits", bleu(scratch / "small"), whole - 0.5)
    more = dict(init=source, dataset=data, total_steps=100, base_lr=3e-4)
    seq2seq.train(recipe, scratch / "trained", model=dict(int8=True), **more)
    seq2seq.compress(scratch / "trained", scratch / "both", int8=True)
    yield at_least("trained in 8 bits", bleu(scratch / "both"), whole - 0.5)


def student(scratch: Path, data: Path, source: str = "") -> Iterator[Figure]:
    """Without the teacher, the student has the same vocabulary, seeds and steps."""
    if not source:
        fields = dict(epochs=2, base_lr=1e-4, batch=64, length_buckets=4)
        seq2seq.train(
            "bert:classify", source := f"{scratch}/teacher", init=MINILM, dataset=data, **fields
        )
    teacher = seq2seq.load(source)
    yield Figure("the teacher", f"{seq2seq.evaluate(teacher, data)['accuracy']:.3f}")
    alone = dict(alpha=0.0, layers_share=0.0)
    ways = {"alone at 5e-4": (alone, 5e-4), "alone at 2e-3": (alone, 2e-3), "taught": ({}, 2e-3)}
    scores: dict[str, list[float]] = {name: [] for name in ways}
    for seed, (name, (own, rate)) in itertools.product(SEEDS, ways.items()):
        how = dict(model=STUDENT, teacher=dict(source=source, **own), epochs=3, base_lr=rate)
        run = scratch / f"{name}, seed {seed}"
        last = seq2seq.train("bert:distil", run, dataset=data, seed=seed, **how)
        scores[name].append(last["eval/accuracy"])
    for name, each in scores.items():
        yield Figure(name, ", ".join(f"{x:.3f}" for x in each))
    *others, taught = map(statistics.mean, scores.values())
    yield at_least("points over the better alone", 100 * (taught - max(others)), 1)
    yield at_least("speed", _speed_up(teacher, seq2seq.load(run), _sentences(teacher, data)), 3)


def _rows(file: Path) -> list[dict[str, str]]:
    return [*csv.DictReader(file.read_text().splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE)]


def _photos(data: Path) -> tuple[list[str], np.ndarray]:
    rows = _rows(data / "labels.tsv")
    return [str(data.resolve() / x["file"]) for x in rows], np.array(
        [int(x["class_index"]) for x in rows]
    )


def _sentences(net: Any, data: Path) -> Batches:
    """Those of `dev`, in batches of about the same length."""
    rows = _rows(data / "dev.tsv")
    ids = net.encode([x["sentence"] for x in rows])["ids"]
    labels, lengths = np.array([net.labels.index(x["label"]) for x in rows]), (ids > 0).sum(1)
    return [(ids[x, : lengths[x].max()], labels[x]) for x in np.array_split(lengths.argsort(), 8)]


def _speed_up(before: Any, after: Any, batches: Batches) -> float:
    """The median of five turns each on the middle batch, after one that compiles."""

    def seconds(net: Any) -> float:
        start = time.perf_counter()
        jax.block_until_ready(net(batches[len(batches) // 2][0][:32]))
        return time.perf_counter() - start

    return statistics.median([seconds(before) / seconds(after) for _ in range(6)][1:])


def _size(small: Path, whole: Path) -> Figure:
    ours, theirs = (sum(file.stat().st_size for file in x.iterdir()) for x in (small, whole))
    return Figure(
        "size of the folder",
        f"{ours / theirs:.3f} of {theirs / 1e6:.1f} MB",
        "at most 0.28",
        ours <= 0.28 * theirs,
    )


if __name__ == "__main__":
    sys.exit(run_named(__doc__, bert_heads, vit_heads, vit_int8, translator_int8, student))
