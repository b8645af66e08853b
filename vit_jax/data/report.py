"""The page of `inspect --report`."""

import itertools

from vit_jax.data.summary import Inspection, split_in_words
from vit_jax.io.page import Page


def page(found: Inspection) -> bytes:
    shown, splits = Page(found.summary.name), found.splits
    shown.text(*found.summary.lines())
    shown.text(*(f"{name}: {split_in_words(split)}" for name, split in splits.items()))
    if classes := found.summary.classes:
        rows = ([name, *(x["classes"].get(name, "") for x in splits.values())] for name in classes)
        shown.table(["Class", *splits], rows)
    shown.heading(f"{len(found.unreadable):,} unreadable")
    shown.text(*found.unreadable)
    for (split, label), samples in itertools.groupby(found.samples, lambda sample: sample[:2]):
        shown.heading(f"{split}: {label}" if label else split)
        for sample in samples:
            shown.picture(sample.picture, sample.text)
    return shown.to_bytes()
