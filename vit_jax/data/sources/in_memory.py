"""Data that a program hands over: arrays, a `datasets` object, or anything with an index."""

import hashlib
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.core.errors import UserError
from vit_jax.data import identities
from vit_jax.data.dataset import Dataset
from vit_jax.data.image.decoding import Encoded, decode
from vit_jax.data.media import IMAGES
from vit_jax.data.names import split_name
from vit_jax.data.sources import lazy
from vit_jax.io.files import read_part
from vit_jax.runtime import hosts

_NAME = "data in memory"
_KINDS = (
    "A data set in Python is (images, labels), anything whose elements are (image, label), a "
    "Hugging Face Dataset, or a dict of those with the keys train, val and test. Where no labels "
    "are needed, the images alone will do."
)
_MOST_HELD = 4
_held: dict[str, Dataset] = {}


def is_held(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(rf"{_NAME} \(\w+\)", name))


def hold(data: Any) -> str:
    """A name for a config. The same examples get the same one, so a run on them can resume."""
    dataset = _read(data)
    prints = sorted((split, each.fingerprint()) for split, each in dataset.splits.items())
    digest = hashlib.sha256(repr([dataset.classes, prints]).encode()).hexdigest()[:12]
    _held.pop(name := f"{_NAME} ({digest})", None)
    _held[name] = dataset
    if len(_held) > _MOST_HELD:
        del _held[next(iter(_held))]
    return name


def read(data: Any, *, labelled: bool = True) -> Dataset:
    """Of the data itself, or of its name from `hold`."""
    dataset = _read(data)
    if labelled and not dataset.classes:
        raise UserError(f"The examples are images alone, and not (image, label). {_KINDS}")
    return dataset


def _read(data: Any) -> Dataset:
    if is_held(data):
        if data not in _held:
            raise UserError(f"This run is on {data}. In Python, pass that again as `dataset`.")
        return _held[data]
    sources = {"all": data}
    if isinstance(data, Mapping):
        sources = {split_name(str(key)) or "": source for key, source in data.items()}
        if "" in sources or len(sources) != len(data) or not sources:
            raise UserError(f"The data set has the keys {[*data]!r:.80}. {_KINDS}")
    read_parts = {split: _part(source) for split, source in sources.items()}
    if len(names := {names for _, names in read_parts.values()}) > 1:
        raise UserError("The splits of the data set name different classes.")
    parts = {split: part for split, (part, _) in read_parts.items()}
    if len({part.labels is None for part in parts.values()}) > 1:
        raise UserError("Only some splits of the data set have labels.")
    return lazy.assemble(f"the {_NAME}", parts, names.pop(), layout="a Python object")


def _part(source: Any) -> tuple[lazy.Part, tuple[str, ...] | None]:
    """And the names of the classes, if it has them."""
    is_pair = isinstance(source, tuple) and len(source) == 2
    for each in source if is_pair else [source]:
        is_indexed = hasattr(each, "__len__") and hasattr(each, "__getitem__")
        if not is_indexed or isinstance(each, str) or not len(each):
            raise UserError(f"Cannot take examples from this {type(each).__name__}. {_KINDS}")
    where, shape, names = f"the {_NAME}", None, getattr(source, "classes", None)
    labelled = True
    if is_pair:
        images, labels = source[0], lazy.as_labels(source[1], len(source[0]), where)
        images = images.tolist() if hasattr(images, "iloc") else images  # Not by pandas' own index.
        if getattr(images, "ndim", 1) > 1:
            shape = lazy.shape_of(images, where)
        count, example = len(images), lambda n: (images[n], labels[n])
    else:
        rows, keys = source, (0, 1)
        if isinstance(getattr(source, "features", None), Mapping):
            rows, keys, names = _undecoded(source)
        count, example = len(rows), lambda n: _pair(rows[n], keys)
        if len(keys) == 1 or _is_image(rows[0]):
            labelled, shape = (
                False,
                lazy.shape_of(rows, where) if getattr(rows, "ndim", 1) > 1 else None,
            )
            example = lambda n: (rows[n][keys[0]] if len(keys) == 1 else rows[n], None)  # noqa: E731

    def image(place: int) -> Any:
        return _as_input(example(place)[0], place)

    decode(image(0))
    found = []

    def content(place: int) -> bytes:
        item, label = example(place)
        found.append(label.tolist() if hasattr(label, "tolist") else label)
        return _content(_as_input(item, place))

    hashed = identities.of_bytes(
        map(content, hosts.progress(range(count), "Reading the data once"))
    )
    part = lazy.Part(
        image, lazy.as_labels(found, count, where) if labelled else None, hashed, None, shape
    )
    is_named = labelled and names is not None and part.labels.dtype.kind in "iu"
    return part, tuple(map(str, names or ())) if is_named else None


def _is_image(item: Any) -> bool:
    if isinstance(item, str):
        return IMAGES.owns(item) or os.path.isfile(item)
    return isinstance(item, os.PathLike | bytes | Image.Image) or getattr(item, "ndim", 0) > 1


def _undecoded(source: Any) -> tuple[Any, Any, Any]:
    """A Hugging Face data set's rows, the keys of its image and its label, and its classes."""
    features, keys = source.features, list[str]()
    for kind, usual in (("Image", ("image", "img")), ("ClassLabel", ("label", "labels"))):
        typed = [name for name, each in features.items() if type(each).__name__ == kind]
        chosen = [name for name in usual if name in features][:1] or typed
        if len(chosen) != 1 and (chosen or len(features) > 1 or not keys):
            raise UserError(
                f"Cannot tell the {usual[0]} among the columns {', '.join(features)}. Rename its "
                f"column to {usual[0]!r}."
            )
        keys += chosen
    rows = source.with_format(None).select_columns(keys)
    if (
        type(picture := features[keys[0]]).__name__ == "Image"
    ):  # The files' own bytes identify them.
        rows = rows.cast_column(keys[0], type(picture)(decode=False))
    return rows, keys, getattr(features[keys[-1]], "names", None)


def _pair(row: Any, keys: Any) -> tuple[Any, Any]:
    if isinstance(row, Mapping):
        keys = ("image", "label") if keys == (0, 1) else keys
        if all(key in row for key in keys):
            return row[keys[0]], row[keys[1]]
    elif isinstance(row, tuple | list) and len(row) == 2:
        return row[0], row[1]
    raise UserError(f"An example is a {type(row).__name__}, and not (image, label). {_KINDS}")


def _as_input(item: Any, place: int) -> Any:
    if isinstance(item, Mapping):
        item = item.get("bytes") or item.get("path")
    if isinstance(item, bytes):
        return Encoded(item, f"example {place + 1}")
    if isinstance(item, str | os.PathLike):
        return str(os.fspath(item))
    return item if isinstance(item, Image.Image) else np.asarray(item)


def _content(item: Any) -> bytes:
    if isinstance(item, str):
        return read_part(item)
    return item.data if isinstance(item, Encoded) else np.asarray(item).tobytes()
