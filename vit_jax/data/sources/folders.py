"""Reads class folders: which level of a listing is the split, and which the class."""

import collections
import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from vit_jax.core.errors import UserError, a_few
from vit_jax.core.log import log
from vit_jax.data import identities
from vit_jax.data.columns import NONE, Columns
from vit_jax.data.dataset import Dataset, ListedExamples
from vit_jax.data.image.decoding import opened
from vit_jax.data.media import IMAGES, UNREAD_PICTURES, Media
from vit_jax.data.names import (
    class_name,
    is_image_folder,
    mentions_masks,
    sort_classes,
    split_name,
    splits_among,
)
from vit_jax.data.sources.listing import Listing, Run

_MOST_MASK_COLOURS = 64

Splits = dict[str, list[Run]]  # The parts of each run start below its split's folder.


def level_of(name: str | None) -> int | None:
    """0 for "folder1", the first level below the split folders, and so on."""
    match = re.fullmatch(r"folder([1-9])", (name or "").lower())
    return int(match[1]) - 1 if match else None


def has_splits(listing: Listing) -> bool:
    """Whether it has split folders that hold class folders."""
    top = splits_among(_names(listing.runs, 0))
    return len({run.parts[1] for run in listing.runs if run.parts[1:] and run.parts[0] in top}) > 1


def is_container(name: str) -> bool:
    """Whether a folder's name rules out that it is a class."""
    is_part = re.search(r"(?i)(part|batch)[ _-]*[0-9]+$", name)
    return bool(is_part or is_image_folder(name) or splits_among([name]) or mentions_masks(name))


def has_parquet(root: Path) -> bool:
    """Where Hugging Face keeps it."""
    return any(root.glob("data/*.parquet"))


def read(listing: Listing, media: Media, columns: Columns) -> Dataset | None:
    """None unless there are class folders."""
    others = [x for x, name in columns.given.items() if level_of(name) is None and name != NONE]
    if others and (not listing.runs or has_parquet(listing.root)):
        return None  # They may be the columns of shards.
    if others:
        raise UserError(
            f"columns.{others[0]} is {columns.given[others[0]]!r}, but {listing.root} has no "
            "table. Its levels of folders are called folder1, folder2 and so on."
        )
    strict = not columns.as_released
    runs = _without_masks(listing, columns) if strict and media == IMAGES else listing.runs
    splits = _by_split(_unwrapped(runs, is_image_folder), listing, columns)
    label = _label_level(splits, listing, columns)
    splits = {split: _labelled(runs, label, listing, media) for split, runs in splits.items()}
    splits = {split: runs for split, runs in splits.items() if runs}
    classes = sort_classes(class_name(run.parts[label]) for runs in splits.values() for run in runs)
    if strict and "label" not in columns.given and (plain := [*filter(is_image_folder, classes)]):
        if plain == classes:
            return None
        raise UserError(
            f"The folder {plain[0]!r} in {listing.root} would become a class. If it is one, add "
            "--config.columns.label=folder1. Otherwise move it away."
        )
    if not classes:
        return None
    _check_other_folders(listing, runs, media)
    group = level_of(columns.given.get("group") or columns.usual.get("group"))
    if group is not None and any(len(x.parts) <= group for runs in splits.values() for x in runs):
        if "group" in columns.given:
            raise UserError(f"Not all {media.plural} of {listing.root} lie in a folder{group + 1}.")
        group = None
    dropped = listing.beside if strict and media == IMAGES else listing.beside[:0]
    if len(dropped):
        first = listing.files[dropped[0]]
        log.info(f"{len(dropped):,} masks beside their images are left out, such as {first}.")
    index = {name: number for number, name in enumerate(classes)}
    examples = {}
    for split, runs in splits.items():
        labels = [index[class_name(run.parts[label])] for run in runs]
        examples[split] = _examples(listing, runs, labels, group, dropped)
    levels = dict(label=label, group=group)
    roles = {role: f"folder{level + 1}" for role, level in levels.items() if level is not None}
    roles |= {"split": NONE} if columns.is_unsplit else {}
    return Dataset(str(listing.root), examples, tuple(classes), layout="folders", columns=roles)


def _examples(
    listing: Listing, runs: list[Run], labels: list[int], group: int | None, dropped: np.ndarray
) -> ListedExamples:
    sizes, (start, stop) = [run.stop - run.start for run in runs], (runs[0].start, runs[-1].stop)
    rows = np.repeat(np.array(labels, np.int32), sizes)
    groups = None if group is None else identities.of_groups([run.parts[group] for run in runs])
    groups = None if groups is None else np.repeat(groups, sizes)
    if sum(sizes) == stop - start and not len(dropped):  # A slice takes no memory.
        return ListedExamples(listing.files[start:stop], rows, groups)
    places = np.concatenate([np.arange(run.start, run.stop) for run in runs])
    kept = ~np.isin(places, dropped)
    groups = None if groups is None else groups[kept]
    return ListedExamples(listing.files[places[kept]], rows[kept], groups)


def _unwrapped(runs: list[Run], is_wrapper: Callable[[str], object]) -> list[Run]:
    """Without a folder that merely lies around all the others, as in `images/cat`."""
    while len({run.parts[:1] for run in runs}) == 1 and any(run.parts[1:] for run in runs):
        if not is_wrapper(runs[0].parts[0]):
            break
        runs = [run._replace(parts=run.parts[1:]) for run in runs]
    return runs


def _by_split(runs: list[Run], listing: Listing, columns: Columns) -> Splits:
    def kinds(level: int) -> dict[str, str]:
        names = _names(runs, level)
        exact = {name: split for name in names if (split := split_name(name))}
        return exact if columns.as_released else splits_among(names)

    if columns.is_unsplit or (columns.usual.get("split") == NONE and "split" not in columns.given):
        return {"all": runs}
    top, root = kinds(0), listing.root
    if any(run.parts[1:] and run.parts[0] in top for run in runs):
        return _split_at(0, top, runs, listing, columns)
    below = {} if columns.as_released else kinds(1)
    if len(set(below.values())) > 1:  # As in `cat/train` and `cat/test`.
        return _split_at(1, below, runs, listing, columns)
    if top and len(top) == len(_names(runs, 0)):
        return {}
    is_class = {"train", *(("valid",) if "invalid" in map(str.lower, _names(runs, 0)) else ())}
    if not columns.as_released and (odd := [x for x in top if x.lower() not in is_class]):
        raise UserError(
            f"The folder {odd[0]!r} in {root} is named like a split, but would become a class. If "
            f"it is one, add --config.columns.split={NONE}. Otherwise move it away."
        )
    return {"all": runs}


def _split_at(
    level: int, kinds: dict[str, str], runs: list[Run], listing: Listing, columns: Columns
) -> Splits:
    splits: Splits = {}
    first: dict[str, str] = {}
    outside = []
    for run in runs:
        if (name := "".join(run.parts[level:][:1])) not in kinds:
            outside.append(run)
            continue
        if not level and first.setdefault(kinds[name], name) != name:
            raise UserError(
                f"{first[kinds[name]]} and {name} in {listing.root} are both the {kinds[name]} "
                "split. Keep one."
            )
        parts = run.parts[:level] + run.parts[level + 1 :]
        splits.setdefault(kinds[name], []).append(run._replace(parts=parts))
    if names := [*dict.fromkeys("/".join(run.parts[: level + 1]) for run in outside if run.parts)]:
        classes = {run.parts[:1] for runs in splits.values() for run in runs}
        is_clear = len(splits) > 1 or any(run.parts[1:2] in classes - {()} for run in outside)
        if not (is_clear or columns.as_released):
            raise UserError(
                f"{a_few(kinds)} in {listing.root} could be a split, or a class like "
                f"{a_few(names)}. If it is a class, add --config.columns.split={NONE}. If it "
                "holds the classes, name it as the data set."
            )
        log.info(f"These folders of {listing.root} are in no split, and left out: {a_few(names)}.")
    if columns.as_released:
        return splits
    return {k: _unwrapped(v, lambda x: is_image_folder(x) or x in kinds) for k, v in splits.items()}


def _label_level(splits: Splits, listing: Listing, columns: Columns) -> int:
    """The first, unless the same names recur below each of its folders, as classes would."""
    if (given := level_of(columns.given.get("label"))) is not None or columns.as_released:
        return given or 0
    pairs = {run.parts[:2] for runs in splits.values() for run in runs if run.parts[1:]}
    counts = collections.Counter(below for _, below in pairs)
    recurring = sorted(name for name, count in counts.items() if count > 1)
    if len(recurring) < 2 or 2 * len(recurring) <= len(counts):
        return 0
    if (usual := level_of(columns.usual.get("label"))) is not None:
        return usual
    raise UserError(
        f"The classes of {listing.root} could be {a_few(sorted({top for top, _ in pairs}), 3)}, or "
        f"the folders within those: {a_few(recurring, 3)}. Add --config.columns.label=folder1 for "
        "the former, or folder2 for the latter. If the other level holds subjects or sites, name "
        "it in columns.group."
    )


def _labelled(runs: list[Run], label: int, listing: Listing, media: Media) -> list[Run]:
    kept = [run for run in runs if run.parts[label:]]
    if loose := [run for run in runs if not run.parts[label:]]:
        count = sum(run.stop - run.start for run in loose)
        log.info(
            f"{count:,} {media.plural} are in no class folder, and are left out, such as "
            f"{listing.files[loose[0].start]}."
        )
    return kept


def _without_masks(listing: Listing, columns: Columns) -> list[Run]:
    """A folder of masks is so named, holds few colours, and lies beside photos."""
    named = [run for run in listing.runs if any(map(mentions_masks, run.parts))]
    masks = {run for run in named if _has_few_colours(listing.files[run.start])}
    rest = [run for run in listing.runs if run not in masks]
    if not (masks and rest) or _has_few_colours(listing.files[rest[0].start]):
        return listing.runs
    folders = {part for run in rest for part in run.parts}
    if len([x for x in folders if not (is_image_folder(x) or splits_among([x]))]) < 2:
        raise UserError(
            f"{listing.root} holds images and masks. It is for a segmenter: --config=segment."
        )
    names = a_few("/".join(run.parts) for run in sorted(masks))
    photos = {Path(file).stem for run in rest for file in listing.files[run.start : run.stop]}
    stems = (Path(listing.files[run.start]).stem for run in masks)
    if not all(photos & {stem, stem.rpartition("_")[0]} for stem in stems):
        if "label" in columns.given:
            return listing.runs
        raise UserError(
            f"These folders of {listing.root} look as if they held masks: {names}. Move them away, "
            "or if they hold examples, add --config.columns.label=folder1."
        )
    log.info(f"These folders of {listing.root} hold masks, and are left out: {names}.")
    return rest


def _has_few_colours(file: str) -> bool:
    with contextlib.suppress(UserError), opened(file) as image:
        return image.convert("RGB").getcolors(_MOST_MASK_COLOURS) is not None
    return False


def _check_other_folders(listing: Listing, runs: Sequence[Run], media: Media) -> None:
    """A class must not vanish because its files are of a format that is not read."""
    used = {run.parts[:n] for run in listing.runs for n in range(len(run.parts) + 1)}
    depth = min(len(run.parts) for run in runs if run.parts)
    empty = {parts: x for parts, x in listing.others.items() if parts not in used}
    for parts, suffix in empty.items():
        if (kind := UNREAD_PICTURES.get(suffix)) and parts[:depth] not in used:
            raise UserError(
                f"{listing.root.joinpath(*parts)} holds {kind} files, which are not read. Convert "
                "them, or move the folder away."
            )
    if names := ["/".join(parts) for parts in empty if len(parts) == depth]:
        log.info(f"These folders hold no {media.plural}, and are left out: {a_few(names)}.")


def _names(runs: Iterable[Run], level: int) -> list[str]:
    return list(dict.fromkeys(run.parts[level] for run in runs if run.parts[level:]))
