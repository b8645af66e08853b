"""Finds a data set that TensorFlow Datasets has prepared, and reads its splits and their slices.

It never downloads, and needs no TensorFlow.
"""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vit_jax.core.errors import UserError, a_few, first_line
from vit_jax.data.memory import Span, merged
from vit_jax.data.names import split_name
from vit_jax.data.sources import in_memory
from vit_jax.data.sources.shards import ArrayRecordShards, Shards, TfRecordShards
from vit_jax.io.files import PathLike, absolute, any_path, files_in, folders_in, read_json

PREFIX = "tfds:"
_INFO = "dataset_info.json"
_NAME = re.compile(r"tfds:(\w+)(?:/(\w[\w.+-]*))?(?::([\d*]+\.[\d*]+\.[\d*]+))?")
_CLASS_MODULE = re.compile(r'"(?:pythonClassName|python_class_name|type)": "([^"]*)\.[^".]*"')
_FORMATS = {"tfrecord": TfRecordShards, "array_record": ArrayRecordShards}


def is_tfds(name: PathLike) -> bool:
    """Whether it is `tfds:NAME`, or the very folder of one version."""
    return os.fspath(name).startswith(PREFIX) or (any_path(name) / _INFO).is_file()


def for_any_directory(name: str) -> str:
    """A data set's name such that a resume finds it from another working directory."""
    is_no_path = name == "digits" or name.startswith(PREFIX) or in_memory.is_held(name)
    return name if is_no_path else absolute(name)


class Piece(NamedTuple):
    """The records from `start` to `stop` of one file. `fetched` gives them from memory."""

    shards: Shards
    shard: int
    start: int
    stop: int
    fetched: Callable[[int], bytes] | None = None


class Records:
    """A split or a slice. Each element is the features of a `tf.Example`, by name."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        from tensorflow_datasets.proto import tf_example_pb2

        self.pieces = [piece for piece in pieces if piece.start < piece.stop]
        self._starts = [0, *itertools.accumulate(each.stop - each.start for each in self.pieces)]
        self._example = tf_example_pb2.Example

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        piece, record = self._locate(index)
        read = piece.fetched or functools.partial(piece.shards.read, piece.shard)
        return self._parse(read(record))

    def __iter__(self) -> Iterator[Any]:
        for shards, *place, _ in self.pieces:
            yield from map(self._parse, shards.stream(*place))

    def name_of(self, index: int) -> str:
        piece, record = self._locate(index)
        return f"record {record} of {piece.shards.files[piece.shard]}"

    def between(self, start: int, stop: int) -> "Records":
        pieces = []
        for piece, first in zip(self.pieces, self._starts, strict=False):
            begin, end = piece.start + max(start - first, 0), piece.start + stop - first
            pieces.append(piece._replace(start=begin, stop=min(end, piece.stop)))
        return Records(pieces)

    def fetch(self, start: int, stop: int) -> "Records":
        """As `between`, but read into memory, with one request for each file."""
        low, high = (bisect.bisect_right(self._starts, each) for each in (start, stop - 1))
        first = self._starts[low - 1]
        pieces = Records(self.pieces[low - 1 : high]).between(start - first, stop - first).pieces
        return Records(
            [x._replace(fetched=x.shards.fetch(x.shard, x.start, x.stop)) for x in pieces]
        )

    def spans(self) -> dict[str, list[Span]]:
        """The places of these records in their splits, by the name of each."""
        found: dict[str, list[Span]] = {}
        for shards, shard, start, stop, _ in self.pieces:
            first = shards.starts[shard]
            found.setdefault(shards.name, []).append((first + start, first + stop))
        return {name: merged(spans) for name, spans in found.items()}

    def without(self, spans: Mapping[str, Sequence[Span]]) -> "Records":
        pieces = []
        for piece in self.pieces:
            first, start = piece.shards.starts[piece.shard], piece.start
            for begin, end in spans.get(piece.shards.name, ()):
                pieces.append(piece._replace(start=start, stop=min(begin - first, piece.stop)))
                start = max(start, end - first)
            pieces.append(piece._replace(start=start))
        return Records(pieces)

    def places(self) -> list[tuple[Path, int, int]]:
        return [(p.shards.files[p.shard], p.start, p.stop) for p in self.pieces]

    def fingerprint(self) -> str:
        places = [(file.name, *span) for file, *span in self.places()]
        return hashlib.sha256(json.dumps(places).encode()).hexdigest()[:16]

    def _locate(self, index: int) -> tuple[Piece, int]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        number = bisect.bisect_right(self._starts, index) - 1
        return self.pieces[number], self.pieces[number].start + int(index) - self._starts[number]

    def _parse(self, record: bytes) -> Any:
        # TFDS's own parser takes many times longer, and decodes palette and CMYK images wrongly.
        return self._example.FromString(record).features.feature


@dataclasses.dataclass(frozen=True)
class Prepared:
    """`info` is TFDS's `DatasetInfo`; `splits` has TFDS's name for each of ours, such as "val"."""

    name: str
    info: Any
    splits: dict[str, str]
    _shards: dict[str, Shards]
    _present: frozenset[str]

    @classmethod
    def open(cls, name: PathLike, data_dir: PathLike | None = None) -> "Prepared":
        text = os.fspath(name)
        folder = _find(text, data_dir) if text.startswith(PREFIX) else any_path(name)
        _check_no_imports(folder / "features.json")
        import tensorflow_datasets

        try:
            info = tensorflow_datasets.builder_from_directory(str(folder)).info
        except Exception as error:  # Of JSON, protobuf, or any feature's own class.
            raise UserError(f"Cannot read the data set in {folder}: {first_line(error)}") from error
        kind = info.file_format.value if info.file_format else "tfrecord"
        if kind not in _FORMATS:
            raise UserError(f"{folder} is in the format {kind}; only {a_few(_FORMATS)} are read.")
        shards = {
            split: _FORMATS[kind](
                f"{info.full_name}/{split}/{each.num_examples}",
                [folder / file for file in each.filenames],
                each.shard_lengths,
            )
            for split, each in info.splits.items()
        }
        splits = {split_name(split) or split: split for split in shards}
        return cls(text, info, splits, shards, frozenset(file.name for file in files_in(folder)))

    def features_of(self, kind: str, *, in_sequence: bool = False) -> list[str]:
        """The names of the features of a class of `tfds.features`, such as "Image"."""
        from tensorflow_datasets import features

        found = self.info.features.items() if hasattr(self.info.features, "items") else ()
        if in_sequence:
            found = [(n, each.feature) for n, each in found if isinstance(each, features.Sequence)]
        return [name for name, each in found if isinstance(each, getattr(features, kind))]

    def records(self, split: str) -> Records:
        """`split` is a name, or slices such as "train[:90%]" and "train[:500]+val"."""

        def own_name(match: re.Match[str]) -> str:
            ours = None if match[2] in self._shards else split_name(match[2])
            return match[1] + self.splits.get(ours or "", match[2])

        in_own_names = re.sub(r"(^|\+) *([\w-]+)", own_name, split)
        try:
            instructions = self.info.splits[in_own_names].file_instructions
        except (KeyError, ValueError, AssertionError) as error:
            raise UserError(
                f"{self.name} has no split {split!r}. Give one of {a_few(self._shards, 10)}, or a "
                f"slice such as train[:90%]. ({first_line(error)})"
            ) from error
        places = {
            file.name: (shards, shard)
            for shards in self._shards.values()
            for shard, file in enumerate(shards.files)
        }
        pieces = []
        for each in instructions:
            shards, shard = places[os.path.basename(each.filename)]
            if shards.files[shard].name not in self._present:
                raise UserError(f"{shards.files[shard]} is missing. Copy the data set again.")
            take = shards.counts[shard] - each.skip if each.take < 0 else each.take
            pieces.append(Piece(shards, shard, each.skip, each.skip + take))
        return Records(pieces)


def _check_no_imports(features: Path) -> None:
    """TFDS would import whatever module this file names."""
    text = json.dumps(read_json(features)) if features.exists() else ""
    for module in _CLASS_MODULE.findall(text):
        is_built_in = module.startswith("tensorflow_datasets.core.features.")
        if not is_built_in and module not in sys.modules:
            raise UserError(f"{features} needs the code {module!r}. If you trust it, --import it.")


def _find(name: str, data_dir: PathLike | None) -> Path:
    """The folder of the newest version that fits."""
    match = _NAME.fullmatch(name)
    if not match:
        raise UserError(f"{name!r} must look like tfds:NAME, tfds:NAME/CONFIG or tfds:NAME:1.0.0.")
    root = any_path(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    folder = root / match[1] / match[2] if match[2] else root / match[1]
    found = _versions(folder)
    if not found and not match[2] and folder.is_dir():
        default = folder / ".config" / "metadata.json"
        configs = [each.name for each in folders_in(folder) if _versions(each)]
        if len(configs) > 1 and default.exists():
            usual = read_json(default).get("default_config_name")
            configs = [usual] if usual in configs else configs
        if len(configs) > 1:
            choices = a_few(f"{PREFIX}{match[1]}/{config}" for config in configs)
            raise UserError(f"{name} is prepared in several configs. Name one: {choices}.")
        found = _versions(folder / configs[0]) if configs else []
    if fitting := [each for each in found if each.match(match[3] or "*")]:
        return fitting[-1]
    there = f" (only version {a_few(each.name for each in found)})" if found else ""
    command = [name.removeprefix(PREFIX), f"--data_dir={root}", "--file_format=array_record"]
    by_hand = ""
    if match[1].startswith("imagenet2012"):
        command.append("--manual_dir=FOLDER")
        by_hand = (
            "\nImageNet cannot be downloaded for you. FOLDER must hold ILSVRC2012_img_train.tar "
            "and ILSVRC2012_img_val.tar, from image-net.org."
        )
    raise UserError(
        f"{name} is not prepared in {root}{there}. If it lies elsewhere, set tfds_data_dir. To "
        "prepare it, which downloads it and needs TensorFlow:\n"
        "  pip install tensorflow apache-beam mlcroissant\n"
        f"  tfds build {shlex.join(command)}{by_hand}"
    )


def _versions(folder: Path) -> list[Path]:
    below = folders_in(folder) if folder.is_dir() else []
    numbered = (each for each in below if re.fullmatch(r"\d+\.\d+\.\d+", each.name))
    prepared = (each for each in numbered if (each / _INFO).exists())
    return sorted(prepared, key=lambda each: [int(part) for part in each.name.split(".")])
