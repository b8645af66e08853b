"""Finds the files of a corpus of plain text, and streams its documents' sentences."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vit_jax.core.errors import UserError, a_few, unknown
from vit_jax.core.log import log
from vit_jax.data import cache
from vit_jax.data.media import Media, unread_format
from vit_jax.data.names import split_name
from vit_jax.data.sources.places import locate
from vit_jax.io.files import PathLike, any_path, files_in, size_of
from vit_jax.io.text_files import stream_lines, suffix_of

_TEXTS = Media("text files", (".txt", ".txt.gz", ".tokens", ".raw"))
_LAYOUTS = f"Plain text is a file, or a folder of {a_few(_TEXTS.suffixes)} files."
_HEADING = re.compile(r"((?:= )+)[^=].*(?: =)+")  # WikiText's. One sign opens an article.
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?![a-z])|(?<=\s[.!?])\s+|(?<=[\u3002\uff01\uff1f])")
_SAMPLE_BYTES, _LONGEST_HEADING = 2**27, 1000


@dataclasses.dataclass(frozen=True)
class PlainText:
    name: str
    files: list[Path]

    def sentences(self) -> Iterator[str | None]:
        """None ends a document: a blank line, a file's end, or in WikiText the next article."""
        for file in self.files:
            is_wiki = None
            for line in map(str.strip, stream_lines(file)):
                heading = _HEADING.fullmatch(line) if len(line) < _LONGEST_HEADING else None
                if is_wiki is None and line:
                    is_wiki = bool(heading)
                if (heading and heading[1] == "= ") if is_wiki else not line:
                    yield None
                elif not (is_wiki and heading):
                    yield from filter(None, _SENTENCE_END.split(line))
            yield None

    def sample(self) -> Iterator[str]:
        """Enough sentences to learn a vocabulary from, spread over all files."""
        size = sum(map(size_of, self.files))
        return itertools.islice(filter(None, self.sentences()), 0, None, size // _SAMPLE_BYTES + 1)

    def stamps(self) -> list[Any]:
        by_folder = itertools.groupby(self.files, lambda file: file.parent)
        return [cache.stamps(list(files)) for _, files in by_folder]


def find_splits(name: PathLike) -> dict[str, PlainText]:
    """A name such as `val/a.txt`, `test-1.txt` or `wiki.train.tokens` tells a file's split."""
    if not (root := locate(name, _LAYOUTS)).is_dir():
        if error := unread_format(root, [suffix_of(root)]):
            raise error
        return {"train": PlainText(str(root), [root])}
    found: dict[str | None, list[Path]] = {}
    for file in _TEXTS.find(root):
        parts = file.removeprefix(str(root)).strip("/").partition("/")[0].split(".")
        splits = (split_name(part.rstrip("0123456789_-")) for part in parts)
        found.setdefault(next(filter(None, splits), None), []).append(any_path(file))
    if not found:
        error = unread_format(root, map(suffix_of, files_in(root)))
        raise error or UserError(f"{root} holds no text. {_LAYOUTS}")
    if "train" in found and None in found:
        log.warning(f"In no split of {root}, and so left out: {a_few(found.pop(None))}.")
    return {
        split or "train": PlainText(f"the split {split or 'train'!r} of {root}", files)
        for split, files in found.items()
    }


def choose_split(splits: Mapping[str, PlainText], name: str) -> PlainText:
    if (split := split_name(name) or name) not in splits:
        known = f"The text has: {a_few(splits)}. See train_split and eval_split."
        raise unknown("split", name, splits, known)
    return splits[split]
