"""BERT: parity, fine-tuning, pretraining and speed.

python benchmarks/bert.py parity            # google-bert/bert-base-uncased against transformers.
python benchmarks/bert.py sst2 FOLDER       # The recipe `bert:classify` from that model.
python benchmarks/bert.py lora FOLDER       # The same for 200 steps, with LoRA and without.
python benchmarks/bert.py wikitext FOLDER   # `bert:pretrain` on valid.txt, scored on test.txt.
python benchmarks/bert.py convbert FOLDER   # The same for a ConvBERT, for a third of the steps.
python benchmarks/bert.py speed             # Inference against transformers.

TORCH_PYTHON names another Python for transformers in `speed`.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from adapters import footprint, lora_against_whole
from contenders.protocol import Case
from figures import Figure, run_named, timed_training
from race import against_transformers

import seq2seq
from seq2seq.data.documents import Documents
from seq2seq.data.masking import MaskedPairs
from seq2seq.data.plain_text import find_splits
from seq2seq.models.bert.extras import BertExtras
from seq2seq.tasks.bert.scoring import cross_entropy
from vit_jax.data.loader import evaluation_batches

BERT = "google-bert/bert-base-uncased"
PAIRS = [
    ("The man went to the [MASK] to buy a gallon of milk.", "It was closed, so he walked home."),
    ("Naïve cafés in 東京 don't close.", "Penguins are flightless."),
    ("Yes.", "No"),
]


def parity(_: Path) -> Iterator[Figure]:
    import torch
    import transformers

    net = seq2seq.load(BERT)
    tokenizer = transformers.BertTokenizer.from_pretrained(BERT)
    inputs = tokenizer(*map(list, zip(*PAIRS, strict=True)), padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.BertForPreTraining.from_pretrained(BERT)(**inputs).to_tuple()
    logits = net(**net.encode(PAIRS))
    for name, ours, theirs in zip(("tokens", "next sentence"), logits, expected, strict=True):
        gap = np.abs(np.asarray(ours) - theirs.numpy()).max()
        yield Figure(f"largest gap, {name}", f"{gap:.1e}", "1e-4", gap < 1e-4)


def sst2(scratch: Path, data: Path, source: str = "") -> Iterator[Figure]:
    """The target is for BERT-base, and so not for a `source`."""
    run, init = scratch / "sst2", source or BERT
    result, duration = timed_training("seq2seq", "bert:classify", run, 30, init=init, dataset=data)
    accuracy, count = result["eval/accuracy"], result["eval/count"]
    target = () if source else ("90%", accuracy >= 0.9)
    yield Figure(f"after {result['step']} steps", f"{accuracy:.1%} of {count}", *target)
    yield duration


def lora(scratch: Path, data: Path) -> Iterator[Figure]:
    runs = []
    for rank in (0, 8):
        run, fields = scratch / f"rank{rank}", {"lora.rank": rank, "total_steps": 200}
        result, duration = timed_training(
            "seq2seq", "bert:classify", run, 30, init=BERT, dataset=data, **fields
        )
        scores = {name: result[f"eval/{name}"] for name in ("accuracy", "count")}
        runs.append([result | scores | footprint(run) | {"time": duration.measured}])
    yield from lora_against_whole("SST-2", *runs)


def wikitext(scratch: Path, data: Path, **fields: Any) -> Iterator[Figure]:
    """The unigram model counts the tokens of the same file, plus one, and meets the same masks."""
    run, train, test = scratch / "wikitext", data / "valid.txt", data / "test.txt"
    yield timed_training("seq2seq", "bert:pretrain", run, 15, dataset=train, **fields)[1]
    net = seq2seq.load(run)
    text = BertExtras.of(net.description)
    vocabulary, length = text.vocabulary, text.max_length
    seen, unseen = (Documents.encode(find_splits(f)["train"], vocabulary) for f in (train, test))
    counts = np.bincount(seen.ids, minlength=len(vocabulary)) + 1
    pairs, found = MaskedPairs(unseen, vocabulary, length), []
    for batch in evaluation_batches(pairs, pairs.fixed, batch=128):
        logits = net(batch["ids"], batch["segments"], batch["positions"])[0]
        shown = np.take_along_axis(batch["ids"], batch["positions"], 1)
        hidden = batch["chosen"] & (shown == vocabulary.mask) & batch["mask"][:, None]
        losses = np.asarray(cross_entropy(logits, batch["targets"]))
        found.append((batch["targets"][hidden], losses[hidden]))
    targets, losses = map(np.concatenate, zip(*found, strict=True))
    # WikiText spells rare words as <unk>, and hyphens as @-@, whose pieces give each other away.
    is_plain = ~np.isin(targets, vocabulary.encode(["<unk> @"])[0])
    for name, which in (("[MASK]", np.ones_like(is_plain)), ("without <unk> and @", is_plain)):
        ours, unigram = losses[which].mean(), -np.log(counts / counts.sum())[targets[which]].mean()
        yield Figure(
            f"loss, {name}", f"{ours:.2f} on {which.sum():,}", f"{unigram:.2f}", ours < unigram
        )
    result = seq2seq.evaluate(net, test, batch=128)
    yield Figure("next sentence", f"{result['next_accuracy']:.1%} of {result['count']:,}")


def convbert(scratch: Path, data: Path) -> Iterator[Figure]:
    """Of `bert_tiny`'s size. With --keep=DIR, `sst2 --source=DIR/wikitext` fine-tunes it."""
    model = dict(name="convbert_mini", depth=2, width=128, mlp_dim=512)
    return wikitext(scratch, data, total_steps=1000, **{f"model.{k}": x for k, x in model.items()})


def speed(_: Path) -> Iterator[Figure]:
    """BERT-base with a classifier's head, on rows of 128 tokens whose last quarter is padding."""
    for batch, dtype in ((8, "float32"), (1, "float32"), (8, "bfloat16")):
        yield from against_transformers(Case("inference", "bert_base", batch, dtype, tokens=128))


if __name__ == "__main__":
    sys.exit(run_named(__doc__, parity, sst2, lora, wikitext, convbert, speed))
