"""What the names of folders, files and classes say."""

import functools
import re
import unicodedata
from collections.abc import Iterable

from vit_jax.core.errors import UserError

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_LOOSE_SPLITS = _SPLITS | dict(eval="val", evaluation="val", holdout="test", heldout="test")
_MEDIA = {"image", "images", "img", "imgs", "jpegimages", "leftimg"}
_FILLERS = _MEDIA | {
    *("set", "sets", "data", "dataset", "split", "files", "folder", "part", "batch", "samples"),
    *("photos", "pics", "pictures", "videos", "audio", "labels", "label", "list", "annotations"),
    *("seg", "new", "final", "public", "private", "jpeg", "jpg", "png", "bit", "x", "v"),
}
_MASKS = {
    *("mask", "masks", "annotation", "annotations", "label", "labels", "gt", "gts", "truth"),
    *("groundtruth", "segmentation", "segmentations", "trimaps"),
}
_NO_LABEL = ("nan", "n/a", "null", "<na>")


def split_name(name: str) -> str | None:
    """Gives "train", "val" or "test" for their usual spellings."""
    return _SPLITS.get(name.strip().lower())


@functools.lru_cache(4096)
def split_within(name: str) -> tuple[str | None, str]:
    """The split that a name mentions, and its other words: "asl_train" -> "train", "asl"."""
    words = _words(re.sub(r"(?i)(?<=[a-z])((data)?set|data)$", r" \1", name))
    kinds = {_LOOSE_SPLITS[word] for word in words if word in _LOOSE_SPLITS}
    rest = " ".join(word for word in words if word not in _LOOSE_SPLITS and word not in _FILLERS)
    return (kinds.pop() if len(kinds) == 1 else None), rest


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """The split of each name that is one: "training_set", but "toy_train" only with "toy_test"."""
    found = {name: split for name in names if (split := split_within(name))[0]}
    kinds: dict[str, set[str | None]] = {}
    for kind, rest in found.values():
        kinds.setdefault(rest, set()).add(kind)
    return {n: str(kind) for n, (kind, rest) in found.items() if not rest or len(kinds[rest]) > 1}


def is_image_folder(name: str) -> bool:
    """Such as "images" and "imgs_part_1", but not "cat_images"."""
    return bool(_MEDIA.intersection(words := _words(name))) and _FILLERS.issuperset(words)


def mentions_masks(name: str) -> bool:
    return bool(_MASKS.intersection(_words(name)))


def _words(name: str) -> list[str]:
    return [word for word in words_and_numbers(name) if not word.isdecimal()]


def words_and_numbers(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def class_name(text: str) -> str:
    """Spellings that look alike become one: macOS's decomposed accents, no-break spaces, NULs."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", "").split())


def is_numeral(name: str) -> bool:
    return name.isascii() and name.isdigit()


def sort_classes(names: Iterable[str]) -> list[str]:
    classes = sorted(set(names))
    return sorted(classes, key=int) if all(map(is_numeral, classes)) else classes


def check_classes(classes: Iterable[str], where: object) -> None:
    """Refuses two spellings of one class, and a mark for a missing value."""
    classes, first = list(classes), dict[str, str]()
    are_codes = all(len(name) <= 3 for name in classes)  # Among those, NA is North America.
    for name in classes:
        if name.lower() in _NO_LABEL or (name == "NA" and not are_codes):
            raise UserError(
                f"The label {name!r} in {where} marks a missing value. Remove those examples, or "
                "if it is a class, give it another name."
            )
        key = unicodedata.normalize("NFKC", name)
        if len(name) > 1:  # "a" and "A" may well be two classes.
            key = re.sub(r"(?<=[^\W\d])[ _-]+(?=\w)", "", key.casefold().rstrip("."))
        if first.setdefault(key, name) != name:
            raise UserError(
                f"The labels {first[key]!r} and {name!r} in {where} look like one. Spell them "
                "alike, or if they are two classes, give one another name."
            )
