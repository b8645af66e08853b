"""The examples that an analysis looks at, from whatever form they were given in."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from PIL import Image

from vit_jax.core.errors import UserError
from vit_jax.core.fields import Count, checked
from vit_jax.data.dataset import Examples
from vit_jax.data.loader import Batch, Source, evaluation_batches, prefetch
from vit_jax.data.media import IMAGES, Media
from vit_jax.data.names import split_name
from vit_jax.data.sources import tfds
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.io.files import PathLike, any_path
from vit_jax.runtime import hosts
from vit_jax.tasks.common import evaluating, losses
from vit_jax.tasks.common.classes import check_has_classes, place_classes
from vit_jax.tasks.common.pretrained import Pretrained

Given = PathLike | Sequence[Any] | np.ndarray | Image.Image
Read = Callable[[int], tuple[Any, Any]]  # A row -> its item, and its label or None.


@dataclasses.dataclass(frozen=True)
class Sample:
    """The `rows` that were drawn, shuffled so that no batch is all of one class."""

    read: Read
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.read(int(self.rows[index]))

    def batches(self, *nets: Pretrained, batch: int | None, title: str = "") -> Iterator[Batch]:
        """Each has the `views` of every net, `label`, and `mask`, which is False for filling."""
        checked("batch", batch := usual_batch(batch), Count)

        def transform(example: tuple[Any, Any]) -> Batch:
            item, label = example
            views = {str(n): net.preprocess.view(item) for n, net in enumerate(nets)}
            row = 0 if label is None else losses.as_row(label, nets[0].description)
            return dict(views=views, label=row)

        batches = evaluation_batches(self, transform, batch=min(batch, len(self)))
        with prefetch(batches) as stream:
            for each in hosts.progress(stream, title, len(batches)) if title else stream:
                yield each | {"views": list(each["views"].values())}


def usual_batch(batch: int | None) -> int:
    return (8 if jax.default_backend() == "cpu" else 32) if batch is None else batch


def unlabelled(
    net: Pretrained, images: Given, count: int | None, split: str | None, least: int = 1
) -> Sample:
    media = net.preprocess.media
    if not isinstance(images, str | os.PathLike):
        items: Any = [images] if _is_one(images, net) else images
    elif (items := None if split else _files(images, media)) is None:
        data = open_dataset(images, media=media)
        examples = data.split(split or evaluating.default_split(data))
        return _draw(lambda n: (examples[n][0], None), len(examples), count, least, media)
    return _draw(lambda n: (items[n], None), len(items), count, least, media)


def labelled(
    net: Pretrained, examples: Given, count: int | None, split: str | None, *, trained_on: bool
) -> Sample:
    """`split` defaults to the train split if `trained_on`, else to the one `evaluate` takes."""
    description, media = net.description, net.preprocess.media
    if "classes" not in net.reads or not description.num_classes:
        kind = "is none" if description.num_classes else "has no head"
        raise UserError(f"This analysis needs a classifier, and this {description.model} {kind}.")
    check_has_classes(description)
    net.warn_if_untrained()
    if not isinstance(examples, str | os.PathLike):
        pairs = _checked_pairs(examples, description.num_classes)
        return _draw(lambda n: pairs[n], len(pairs), count, 1, media)
    data = evaluating.open_for(description, examples)
    if data.multi_label and not description.multi_label:
        raise UserError(f"{data.name} has several labels an example, unlike this model.")
    if split is None and trained_on and data.splits.keys() & {"train", "all"}:
        split = "train"
    name = split or evaluating.default_split(data)
    is_wanted = trained_on or split_name(split or "") == "train"
    found: Examples = data.split(name) if is_wanted else evaluating.examples_for(data, name)[0]
    found = found.relabel(place_classes(data, description, found.classes_present()))
    return _draw(lambda n: found[n], len(found), count, 1, media)


def require_images(net: Pretrained, analysis: str) -> None:
    if net.preprocess.media != IMAGES:
        raise UserError(
            f"{analysis} is for models of images, and this {net.description.model} takes "
            f"{net.preprocess.media.plural}."
        )


def _is_one(images: Any, net: Pretrained) -> bool:
    shape = net.preprocess.shape
    is_array = isinstance(images, np.ndarray) and isinstance(shape, tuple)
    if is_array and images.ndim == 3 and net.preprocess.media == IMAGES:
        return images.shape[-1] in (1, 3, 4)  # Otherwise, grey images [N, H, W].
    return isinstance(images, Image.Image) or (is_array and images.ndim <= len(shape))


def _files(name: PathLike, media: Media) -> list[str] | None:
    """None for what only a data set's reader can open."""
    if name == "digits" or tfds.is_tfds(name):
        return None
    path = any_path(name)
    if path.is_dir():
        return media.find(path) or None
    return [str(path)] if media.owns(path.name) else None


def _checked_pairs(examples: Any, classes: int) -> Source:
    for example in [examples] if isinstance(examples, Image.Image) else examples:
        if not (isinstance(example, tuple | list) and len(example) == 2):
            raise UserError("This analysis needs labels: a data set, or (image, class) pairs.")
        label = np.asarray(example[1])
        if label.dtype.kind not in "iu" or not ((label >= 0) & (label < classes)).all():
            raise UserError(f"A class is an index from 0 to {classes - 1}, not {example[1]!r}.")
    return examples


def _draw(read: Read, total: int, count: int | None, least: int, media: Media) -> Sample:
    if count is not None:
        checked("count", count, Count)
    rows = np.random.RandomState(0).permutation(total)[:count]
    if len(rows) < least:
        raise UserError(f"This analysis needs {least} or more {media.plural}, and has {len(rows)}.")
    return Sample(read, rows)
