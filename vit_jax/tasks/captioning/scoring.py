"""CIDEr-D and BLEU-4 as COCO's caption server counts them, and ActivityNet's matching of events."""

import collections
import math
import re
import statistics
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vit_jax.data.captions.events import Events

_ORDERS, _SIGMA = range(1, 5), 6.0
_OVERLAPS = (0.3, 0.5, 0.7, 0.9)
_NONSENSE = "abc123"  # What an event is scored against if there was none.
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")


def words(text: str) -> list[str]:
    """In lower case and without punctuation, except for a hyphen within a word."""
    text = re.sub(r"(?<=\w)-(?=\w)", "\0", unicodedata.normalize("NFC", text).lower())
    bare = "".join(" " if unicodedata.category(x).startswith("P") else x for x in text)
    return _WORD.findall(bare.replace("\0", "-"))


def cider(captions: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
    """Of each caption, from 0 to 10. An n-gram counts less the more of these photos have it."""
    truth = [[*map(words, own)] for own in references]
    photos = collections.Counter(
        gram
        for own in truth
        for n in _ORDERS
        for gram in {x for each in own for x in _grams(each, n)}
    )

    def vector(text: list[str], n: int) -> dict[Any, float]:
        counts = collections.Counter(_grams(text, n)).items()
        return {x: count * math.log(len(truth) / max(photos[x], 1)) for x, count in counts}

    def likeness(caption: list[str], reference: list[str], n: int) -> float:
        ours, theirs = vector(caption, n), vector(reference, n)
        shared = sum(
            min(x, theirs[gram]) * theirs[gram] for gram, x in ours.items() if gram in theirs
        )
        norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
        apart = max(len(caption), 1) - max(len(reference), 1)
        return shared / (norms or 1) * math.exp(-(apart**2) / (2 * _SIGMA**2))

    pairs = zip(map(words, captions), truth, strict=True)
    each = [[likeness(x, y, n) for y in own for n in _ORDERS] for x, own in pairs]
    return 10 * np.array([*map(statistics.fmean, each)])


def bleu(captions: Sequence[str], references: Sequence[Sequence[str]]) -> float:
    """From 0 to 100."""
    from sacrebleu.metrics import BLEU

    plain = [[" ".join(words(each)) for each in own] for own in references]
    streams: Any = [
        [own[n] if own[n:] else None for own in plain] for n in range(max(map(len, plain)))
    ]
    scorer = BLEU(tokenize="none", smooth_method="none", force=True)
    return scorer.corpus_score([" ".join(words(each)) for each in captions], streams).score


def of_captions(captions: Sequence[str], references: Sequence[Sequence[str]]) -> dict[str, float]:
    if not captions:
        return dict(cider=0.0, bleu=0.0)
    return dict(cider=float(cider(captions, references).mean()), bleu=bleu(captions, references))


def of_events(
    found: Sequence[Sequence[Mapping[str, Any]]], truth: Sequence[Sequence[Events]]
) -> dict[str, float]:
    """For each video, the events that were found and each account of it.

    A found event is compared with each true one that it overlaps enough. All but `recall50` are
    means over four such IoUs.
    """
    each = []
    for least in _OVERLAPS:
        captions, references, recalls, precisions = [], list[list[str]](), [], []
        for events, accounts in zip(found, truth, strict=True):
            spans = np.array([[x["start"], x["end"]] for x in events]).reshape(-1, 2)
            hits = [overlaps(spans, account.spans) >= least for account in accounts]
            recalls.append(max(x.any(0).mean() if x.shape[1] else 1.0 for x in hits))
            precisions.append(max(x.any(1).mean() if len(x) else 0.0 for x in hits))
            sentences = [x for account in accounts for x in account.sentences]
            for event, row in zip(events, np.hstack(hits), strict=True):
                own = [[sentences[n]] for n in np.flatnonzero(row)] or [[_NONSENSE]]
                captions += [event["caption"]] * len(own)
                references += own
        shares = dict(recall=float(np.mean(recalls)), precision=float(np.mean(precisions)))
        each.append(of_captions(captions, references) | shares)
    means = {name: statistics.fmean(x[name] for x in each) for name in each[0]}
    return means | {"recall50": each[_OVERLAPS.index(0.5)]["recall"]}


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoUs [n, m] of spans [n, 2] and [m, 2]."""
    rows = first[:, None]
    low, high = np.minimum(rows, second), np.maximum(rows, second)
    shared, whole = low[..., 1] - high[..., 0], high[..., 1] - low[..., 0]
    return shared.clip(0) / whole.clip(1e-8)


def _grams(text: list[str], n: int) -> Iterator[tuple[str, ...]]:
    return zip(*(text[start:] for start in range(n)), strict=False)
