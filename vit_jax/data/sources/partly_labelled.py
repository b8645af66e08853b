"""Opens data for a run that needs no labels, but can score itself by those that there are."""

import dataclasses
from typing import Any, NamedTuple

from vit_jax.core.errors import UserError
from vit_jax.core.log import log
from vit_jax.data.columns import Columns
from vit_jax.data.dataset import Dataset, Examples
from vit_jax.data.memory import Memory
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.data.sources.places import locate


class PartlyLabelled(NamedTuple):
    """
    Attributes:
      data: with its classes, if it has any.
      every: all training images in its folder, if some of them have no label.
    """

    data: Dataset
    every: Examples | None = None

    def with_unlabelled(self, train: Examples) -> Examples:
        """`train`, which is a part of `data`, and the images without a label."""
        if self.every is None:
            return train.unlabelled()
        apart, kept = Memory(), train.remembered()
        for examples in self.data.splits.values():
            apart |= examples.unseen(kept).remembered()
        return self.every.unseen(apart)


def open_partly_labelled(name: Any, tfds_data_dir: Any, columns: Columns) -> PartlyLabelled:
    bare = columns.aiming_at(None)
    try:
        data = open_dataset(name, tfds_data_dir, columns=columns)
        if len(data.classes) < 2:
            raise UserError("It has only one class.")
    except UserError as error:
        if "label" in columns.given:
            raise
        unlabelled = open_dataset(name, tfds_data_dir, columns=bare)
        log.info(f"The images are read without labels. {str(error).partition('. ')[0]}.")
        return PartlyLabelled(unlabelled)
    if data.layout not in ("folders", "table") or not locate(name, "").is_dir():
        return PartlyLabelled(data)
    given = {"split": columns.given["split"]} if columns.is_unsplit else {}
    every = open_dataset(name, columns=dataclasses.replace(bare, given=given))
    has_others = sum(map(len, every.splits.values())) > sum(map(len, data.splits.values()))
    if has_others and "group" in data.columns:
        log.info("The images without a label are left out, since their groups are not known.")
        return PartlyLabelled(data)
    return PartlyLabelled(data, every.whole_train() if has_others else None)
