"""Videos whose objects have a mask in each frame: YouTube-VIS's JSON, and DAVIS's folders."""

import collections
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_masks

from vit_jax.core.errors import UserError, a_few
from vit_jax.data.boxes import outlines
from vit_jax.data.boxes.layouts import coco
from vit_jax.data.boxes.layouts.files import Files, left_out, split_lists
from vit_jax.data.boxes.layouts.numbered import object_masks
from vit_jax.data.boxes.objects import Entry, Labelled, Reading, Tracks
from vit_jax.data.boxes.sizes import measure
from vit_jax.data.columns import Columns
from vit_jax.data.media import IMAGES
from vit_jax.data.names import mentions_masks
from vit_jax.data.sources.tables.files import splits_by_path
from vit_jax.data.video.decoding import natural_order
from vit_jax.io.files import any_path
from vit_jax.runtime import hosts

LAYOUTS = (
    "They come from YouTube-VIS's JSON, or from JPEGImages/VIDEO/ with a PNG for each frame in "
    "Annotations/VIDEO/, as in DAVIS."
)
_NO_BOX = (0, 0, 0, 0)
_VOID = 255  # Beside other numbers, it marks pixels without a label.


def read(files: Files) -> Reading | None:
    listings = [x for x in files.labels_in(".json", depth=2) if files.any_says([x], '"file_names"')]
    if listings:
        return coco.read_each(listings, files, Reading("YouTube-VIS", []), _add)
    return None if files.named else _from_folders(files)


def frame(reading: Reading, index: Mapping[str, int], columns: Columns) -> list[Tracks]:
    """As `framing.frame`."""
    found = []
    sizes = measure([video.file for video in reading.images]).tolist()
    for video, (width, height, _) in zip(reading.images, sizes, strict=True):
        if width and video.size != (width, height):
            raise UserError(
                "The masks of {} in {} are {:g}x{:g} (width x height), but it is {}x{}.".format(
                    video.file, video.source, *video.size or (), width, height
                )
            )
        entries, size = video.entries, tuple(map(int, (video.size or ())[::-1]))
        labels = np.array([index[each.name] for each in entries], np.int32)
        ignored = np.array([each.ignored for each in entries], bool)
        areas = np.array([np.mean(coco_masks.area([*filter(None, x.outline)])) for x in entries])
        boxes, masks = np.zeros((len(entries), 4), np.float32), [x.outline for x in entries]
        found.append(Tracks(size, boxes, labels, ignored, areas, masks, frames=video.frames))  # type: ignore[arg-type]
    return found


def _add(reading: Reading, content: Any, file: Path, split: str, files: Files) -> None:
    if not content["annotations"]:
        reading.notes.append(f"{file.name} has no objects, so its labels count as withheld.")
        return
    names, videos = coco.names_in(content, file), coco.by_id(content["videos"], "videos", file)
    entries, empty = {key: list[Entry]() for key in videos}, []
    for number, each in enumerate(content["annotations"], 1):
        where = f"Annotation {number:,} of {file}"
        key, category = coco.as_id(each["video_id"]), coco.as_id(each["category_id"])
        if key not in videos or category not in names:
            raise UserError(f"{where} has a video_id or a category_id that the file does not list.")
        video = videos[key]
        if len(given := each["segmentations"]) != len(video["file_names"]):
            raise UserError(
                f"{where} has {len(given)} masks for {len(video['file_names'])} frames. Give null "
                "for a frame without the object."
            )
        masks = [_run_lengths(x, (int(video["height"]), int(video["width"])), where) for x in given]
        is_crowd = str(each.get("iscrowd")).lower() in ("1", "true")
        entries[key] += [Entry(names[category], _NO_BOX, is_crowd, masks)] * any(masks)
        empty += [f"annotation {number}"] * (not any(masks))
    reading.notes += left_out("Objects that are in no frame, and are left out", empty)
    for key in sorted(names, key=int):
        reading.classes.setdefault(names[key], int(key))
    for key, video in videos.items():
        frames = {name: files.find(name, file, split) for name in video["file_names"]}
        if lost := [name for name, path in frames.items() if not path]:
            raise UserError(f"{file} lists the frame {lost[0]!r}, which is not below {files.root}.")
        paths: Any = [frames[name] for name in video["file_names"]]
        size = float(video["width"]), float(video["height"])
        reading.images.append(
            Labelled(paths[0], split, entries[key], str(file), size, frames=paths)
        )


def _run_lengths(outline: Any, size: tuple[int, int], where: str) -> Any:
    found = outlines.checked(outline, size, where)
    if isinstance(found, list):
        found = outlines.from_polygons(found, size)
    return found if found and coco_masks.area(found) else None


def _from_folders(files: Files) -> Reading | None:
    videos, masks = (collections.defaultdict[Any, list[Path]](list) for _ in range(2))
    for file in IMAGES.find(files.root):
        folders = files.find.folders_of(file)
        if any(map(mentions_masks, folders)):
            masks[tuple(x for x in folders if not mentions_masks(x))].append(any_path(file))
        else:
            videos[tuple(x for x in folders if "image" not in x.lower())].append(any_path(file))
    if not (labelled := sorted(videos.keys() & masks.keys())):
        return None
    notes = ["Each number in a mask counts as one object, and all are of one class."]
    notes += left_out(
        "Videos without masks, which are left out",
        [x[-1] for x in videos.keys() - masks.keys() if x],
    )
    found = [_video(videos[x], masks[x]) for x in hosts.progress(labelled, "Reading the masks")]
    if partly := [
        x[-1] for x, own in zip(labelled, found, strict=True) if len(own.frames) < len(videos[x])
    ]:
        notes += left_out("Videos of which only the frames with a mask are used", partly)
    splits = _splits(files, [any_path(each.file).parent for each in found])
    listed = [each._replace(split=split) for each, split in zip(found, splits, strict=True)]
    return Reading("DAVIS", listed, notes=notes)


def _video(frames: list[Path], masks: list[Path]) -> Labelled:
    by_stem = {mask.stem: mask for mask in masks}
    if len(by_stem) < len(masks):
        folders = a_few(sorted({str(mask.parent) for mask in masks}))
        raise UserError(f"A frame has several masks, in {folders}. Keep one for each.")
    if lost := sorted(by_stem.keys() - {each.stem for each in frames}):
        raise UserError(f"The mask {by_stem[lost[0]]} has no frame in {frames[0].parent}.")
    paths = [each for each in sorted(frames, key=natural_order) if each.stem in by_stem]
    shown = []
    for path in paths:
        own = object_masks(str(by_stem[path.stem]), str(path))
        shown.append({number: outlines.as_run_lengths(mask) for number, mask in own.items()})
    numbers = sorted({number for own in shown for number in own})
    numbers = [n for n in numbers if n != _VOID] or numbers
    entries = [Entry("object", _NO_BOX, outline=[own.get(n) for own in shown]) for n in numbers]
    names, size = [*map(str, paths)], measure([str(paths[0])])[0, :2].tolist()
    return Labelled(names[0], "all", entries, str(masks[0].parent), tuple(size), frames=names)


def _splits(files: Files, folders: list[Path]) -> list[str]:
    """DAVIS 2016 lists frames, and 2017 videos. Of several years' lists the last counts."""
    if files.columns.is_unsplit:
        return ["all"] * len(folders)
    lists = split_lists(sorted(x for x in files.ending_in(".txt") if "ImageSets" in x.parts))
    told = {
        line.split()[0].split("/")[-2] if "/" in line else line: split
        for split in sorted(lists, key=("test", "val", "train").index)
        for line in lists[split]
    }
    if told:
        return [told.get(folder.name, "") for folder in folders]
    return splits_by_path([*map(str, folders)], [None] * len(folders)) or ["all"] * len(folders)
