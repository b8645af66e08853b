"""Trains on Multi30k, English to German, and prints cased sacreBLEU and time beside their targets.

    python benchmarks/translation.py transformer FOLDER [--workdir DIR]
    python benchmarks/translation.py rnn FOLDER [--workdir DIR]
    python benchmarks/translation.py rnn_without_attention FOLDER [--workdir DIR]
    python benchmarks/translation.py by_length FOLDER --runs DIR... --plot FILE

FOLDER holds train, val and test_2016_flickr as SPLIT.LANG files. Times are of the whole process:
the vocabulary, compilation, validation and checkpoints. The targets are for two CPU cores.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from figures import Figure, command, report, timed_training

import seq2seq
from seq2seq.data.corpus import Corpus
from seq2seq.tasks.translation.scoring import score

TEST = "test_2016_flickr"
RUNS: dict[str, tuple[str, dict[str, str], int | None]] = {
    "transformer": ("translate:transformer_small", {}, 37),
    "rnn": ("translate:rnn", {}, 30),
    "rnn_without_attention": ("translate:rnn", {"model.score": "none"}, None),
}
WORDS = {"to 9": (0, 9), "10-12": (10, 12), "13-15": (13, 15), "16-19": (16, 19), "20+": (20, 999)}


def bleu(run: str, data: Path, workdir: Path) -> Iterator[Figure]:
    config, fields, least = RUNS[run]
    last, duration = timed_training("seq2seq", config, workdir, 30, dataset=data, **fields)
    yield duration
    yield Figure("val BLEU, greedy", f"{last['eval/bleu']:.2f}")
    flags = (f"--dataset={data}", f"--split={TEST}", "--json")
    (result,), _ = command("seq2seq", "evaluate", workdir, *flags)
    target = f"at least {least}" if least else ""
    yield Figure("test BLEU", f"{result['bleu']:.2f}", target, result["bleu"] >= (least or 0))
    yield Figure("test chrF", f"{result['chrf']:.2f}")
    yield Figure("settings", f"{result['signature']} {result['decoding']}")


def by_length(data: Path, runs: list[Path], plot: Path) -> Iterator[Figure]:
    import matplotlib.figure

    pairs = Corpus(data, "en", "de").read(TEST)
    words = np.array([len(line.split()) for line in pairs.sources])
    groups = [np.flatnonzero((low <= words) & (words <= high)) for low, high in WORDS.values()]
    labels = [f"{name}\n(n = {len(group)})" for name, group in zip(WORDS, groups, strict=True)]
    figure = matplotlib.figure.Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for run in runs:
        found = seq2seq.load(run).translate(pairs.sources)
        scores = [
            score([found[i] for i in group], pairs.take(group).targets)["bleu"] for group in groups
        ]
        axes.plot(labels, scores, marker="o", label=run.name)
        yield Figure(run.name, " ".join(f"{each:.1f}" for each in scores))
    axes.set(xlabel="Words in the source", ylabel="BLEU", ylim=0, title=f"Multi30k, {TEST}")
    axes.legend()
    figure.savefig(plot, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=[*RUNS, "by_length"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--workdir", type=Path, help="keep the run here")
    parser.add_argument("--runs", type=Path, nargs="+")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    if args.benchmark == "by_length":
        if not (args.runs and args.plot):
            parser.error("by_length needs --runs and --plot")
        return report(by_length(args.data, args.runs, args.plot))
    with tempfile.TemporaryDirectory() as scratch:
        return report(bleu(args.benchmark, args.data, args.workdir or Path(scratch, "run")))


if __name__ == "__main__":
    sys.exit(main())
