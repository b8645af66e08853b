"""Smaller models.

python benchmarks/smaller_models.py distilbert SST2   # Without 40% of its heads.
"""

import csv
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from detection import at_least
from figures import Figure, command, run_named
from huggingface_hub import hf_hub_download

import seq2seq
from vit_jax.tasks.common import pruning

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def distilbert(scratch: Path, data: Path) -> Iterator[Figure]:
    for name in ("config.json", "model.safetensors", "vocab.txt", "tokenizer_config.json"):
        hf_hub_download(DISTILBERT, name, local_dir=(whole := scratch / "whole"))
    net = seq2seq.load(whole)
    (named := scratch / "data").mkdir(parents=True)
    for file in data.glob("*.tsv"):  # With the model's names for the classes.
        rows = [
            *csv.DictReader(file.read_text().splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE)
        ]
        lines = (f"{x['sentence']}\t{net.labels[int(x['label'])]}\n" for x in rows)
        (named / file.name).write_text("sentence\tlabel\n" + "".join(lines))
    flags = "--heads=0.6", f"--dataset={named}", "--json"
    (found,), seconds = command("seq2seq", "compress", whole, scratch / "small", *flags)
    before, after = found["before"], found["after"]
    yield at_least(
        f"accuracy, {after['heads']} of {before['heads']} heads",
        after["accuracy"],
        before["accuracy"] - 0.01,
    )
    yield Figure("  with all", f"{before['accuracy']:.3f}")
    yield at_least("speed", before["seconds"] / after["seconds"], 1)
    yield Figure("time", f"{seconds:.0f} s")
    for seed in range(3):
        rng, heads = np.random.default_rng(seed), pruning.heads_of(net)
        chance = {name: rng.random(len(x)) for name, x in heads.items()}
        *_, kept = pruning.in_rounds(heads, 0.6, lambda _, chance=chance: chance)  # type: ignore[misc]
        yield Figure(
            "  chosen at random", f"{pruning.removed(net, kept).evaluate(named)['accuracy']:.3f}"
        )


if __name__ == "__main__":
    sys.exit(run_named(__doc__, distilbert))
