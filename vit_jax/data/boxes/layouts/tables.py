"""A table with a row for each box. A row without one stands for an image without objects."""

import re
from collections.abc import Sequence

import numpy as np

from vit_jax.core.errors import UserError, a_few, check_choice
from vit_jax.data.boxes.layouts.files import Files, left_out
from vit_jax.data.boxes.objects import FORMS, Entry, Labelled, Reading, numbers, to_corners
from vit_jax.data.boxes.sizes import measure
from vit_jax.data.media import IMAGES
from vit_jax.data.names import class_name, split_name, split_within
from vit_jax.data.sources.tables import inputs, roles
from vit_jax.data.sources.tables.files import read_table
from vit_jax.data.sources.tables.finding import Finder
from vit_jax.data.sources.tables.label_lists import as_flag
from vit_jax.io.cells import SUFFIXES
from vit_jax.io.table import Table, as_number

_WIDTH, _HEIGHT = "w|width", "h|height"
_LEFT, _TOP = "xmin|minx|x1|left|xtl", "ymin|miny|y1|top|ytl"
# The names of four columns, without underscores and without "bbox" in front, and their forms.
_NAMED = (
    (("x0", "y0", "x1", "y1"), ("xyxy",)),
    ((_LEFT, _TOP, "xmax|maxx|x2|right|xbr", "ymax|maxy|y2|bottom|ybr"), ("xyxy",)),
    ((f"{_LEFT}|x0", f"{_TOP}|y0", _WIDTH, _HEIGHT), ("xywh",)),
    (
        ("cx|xc|xcent(er|re)|cent(er|re)x", "cy|yc|ycent(er|re)|cent(er|re)y", _WIDTH, _HEIGHT),
        ("cxcywh",),
    ),
    (("x", "y", _WIDTH, _HEIGHT), ("xywh", "cxcywh")),
)
_PACKED = ("bbox", "box", "bounding_box")
_IGNORED = ("iscrowd", "is_crowd", "difficult", "isgroupof")
_KNOWN = (*_PACKED, "xmin", "x_min", "x1", "x", "left")


def recognises(files: Files) -> bool:
    for file in files.labels_in(*SUFFIXES, depth=1):
        try:
            if _box_columns(read_table(file, IMAGES, files.find, _KNOWN)):
                return True
        except UserError:  # A damaged table of boxes is still one.
            if files.any_says([file], r"(?i)\A.{0,999}(x_?min|bbox|x1)"):
                return True
    return False


def read(files: Files) -> Reading | None:
    found = []
    for file in files.labels_in(*SUFFIXES, depth=1):
        table = read_table(file, IMAGES, files.find, _KNOWN)
        if columns := _box_columns(table):
            found.append((table, *columns))
        elif split_name(file.stem) in ("train", "val"):
            raise UserError(
                f"{file} lacks the four columns of a box, such as xmin, ymin, xmax, ymax."
            )
    words = ([x.file.stem, *files.find.folders_of(str(x.file))] for x, *_ in found)
    splits = [next(filter(None, (split_within(x)[0] for x in own)), "all") for own in words]
    if len({*splits}) < len(found) or (found[1:] and "all" in splits):
        names = a_few(table.file for table, *_ in found)
        raise UserError(
            f"{files.root} has several tables of boxes: {names}. Name one as the data set."
        )
    reading = Reading("a table of boxes", [])
    for each, split in zip(found, splits if found[1:] else ["all"], strict=False):
        _add(reading, files, split, *each)
    unlisted = sorted({*files.images} - {each.file for each in reading.images})
    reading.notes += left_out("Images that are in no row, and are left out", unlisted)
    return reading if found else None


def _box_columns(table: Table) -> tuple[list[int], Sequence[str]] | None:
    """The columns that hold the box, and the forms that their names allow."""
    bare = [re.sub(r"^(b?box|boundingbox)(?=.)", "", x.replace("_", "")) for x in table.names]
    order = sorted(range(len(bare)), key=lambda n: "box" not in table.names[n])
    for patterns, forms in _NAMED:
        places = [[n for n in order if re.fullmatch(x, bare[n])] for x in patterns]
        if all(places):
            return [each[0] for each in places], forms
    if packed := [n for n, name in enumerate(table.names) if name in _PACKED]:
        return packed[:1], [*FORMS]
    if table.names[0] == "1" and len(table.names) in (5, 6):  # No header.
        numeric = [n for n in range(1, len(bare)) if _holds_numbers(table, n)]
        return (numeric, [*FORMS]) if len(numeric) == 4 else None
    return None


def _add(
    reading: Reading, files: Files, split: str, table: Table, box: list[int], forms: Sequence[str]
) -> None:
    columns, label = files.columns, _label_column(table, files, box)
    is_own = table.file.parent != files.root and IMAGES.find(table.file.parent)
    find = Finder(table.file.parent, IMAGES) if is_own else files.find
    rows = inputs.read(table, split, IMAGES, find, columns, label)
    boxes = {}
    for row, cells in enumerate(zip(*map(table.values, box), strict=True)):
        cells = tuple(re.findall(r"[^\s,;\[\]()]+", cells[0])) if len(box) == 1 else cells
        where = f"{table.file}, line {table.rows[row][0]}"
        if any(x.lower() not in ("", "nan") for x in cells):
            if len(cells) != 4:
                raise UserError(f"{where} needs four numbers for its box, not {len(cells)}.")
            boxes[row] = numbers(cells, where)
    values = np.reshape([*boxes.values()], (-1, 4))
    is_relative = bool(len(values)) and values.max() <= 2
    sizes = np.ones(2) if is_relative else measure([rows.files[row] for row in boxes])[:, :2]
    form = _choose_form(table, files, forms, values, sizes)
    names = ["object"] * len(table.rows) if label is None else table.values(label)
    marks = [table.cells(n) for n, name in enumerate(table.names) if name in _IGNORED]
    stated, images = _stated_sizes(table, box), dict[str, Labelled]()
    for row, (file, own) in enumerate(zip(rows.files, rows.splits, strict=True)):
        more = str(table.file), stated[row], is_relative, rows.groups[row] if rows.groups else ""
        if images.setdefault(file, Labelled(file, own, [], *more)).split != own:
            raise UserError(f"{table.file} puts boxes of {file} into two splits. Choose one.")
        if row in boxes:
            corners = to_corners(np.array(boxes[row]), form).tolist()
            is_marked = any(as_flag(each[row]) for each in marks)
            images[file].entries.append(Entry(class_name(names[row]), corners, is_marked))
    if reading.images and ("label" in reading.columns) != (label is not None):
        raise UserError(f"Of {table.file} and {reading.images[0].source}, only one has classes.")
    reading.images += images.values()
    reading.columns |= rows.columns | {"box": form}
    reading.columns |= {} if label is None else {"label": table.header[label]}


def _label_column(table: Table, files: Files, box: list[int]) -> int | None:
    if (column := roles.named(table, files.columns, "label")) is not None:
        return column
    if table.names[0] == "1":
        return next((n for n in range(1, len(table.names)) if n not in box), None)
    likely = (*roles.LABELS, *roles.LISTS, "category", "name", "label_name", "labelname")
    others = [n for n, name in enumerate(table.names) if name not in likely]
    candidates = roles.label_candidates(table, [*box, *others], likely)
    if candidates:
        return roles.only_label(table, candidates, files.columns)
    used = inputs.read(table, "all", IMAGES, files.find, files.columns).columns.values()
    for column in roles.label_candidates(table, box):
        if (name := table.header[column]) not in used and not _holds_numbers(table, column):
            raise table.lacks(
                f"column that is surely the label, as {name!r} may be", "columns.label"
            )
    return None


def _choose_form(
    table: Table, files: Files, forms: Sequence[str], values: np.ndarray, sizes: np.ndarray
) -> str:
    """The user's, or the only one that the names allow, or the only one that fits the images."""
    if (given := files.columns.given.get("box")) is not None:
        check_choice("columns.box", given, FORMS)
        return given
    if len(forms) == 1 or not len(values):
        return forms[0]

    def share_that_fits(form: str) -> float:
        first, second = np.split(to_corners(values, form) / np.tile(np.maximum(sizes, 1), 2), 2, -1)
        return ((first > -0.01) & (second > first) & (second < 1.01)).all(-1).mean()

    shares = {form: share_that_fits(form) for form in forms}
    fitting = [form for form in forms if shares[form] > 0.9]
    if len(fitting) == 1 and shares[fitting[0]] >= 0.98:
        return fitting[0]
    if (usual := files.columns.usual.get("box")) in fitting:
        return usual
    raise UserError(
        f"The boxes of {table.file} could be {' or '.join((fitting[1:] and fitting) or forms)}. "
        "Say which with --config.columns.box (for `evaluate`: --columns.box): xyxy is two "
        "corners, xywh the top left corner and the size, and cxcywh the centre and the size."
    )


def _stated_sizes(table: Table, box: list[int]) -> list[tuple[float, float] | None]:
    """The image's own, if the table has a width and a height besides the box's."""
    free = {name: n for n, name in enumerate(table.names) if n not in box}
    for prefix in ("image_", "img_", ""):
        if {f"{prefix}width", f"{prefix}height"} <= free.keys():
            sides = zip(*(table.cells(free[prefix + x]) for x in ("width", "height")), strict=True)
            found = [(as_number(width) or 0, as_number(height) or 0) for width, height in sides]
            cells = zip(*map(table.cells, box), strict=True)
            ends = (max(as_number(x) or 0 for x in own) for own in cells)
            # Beside two corners they may also be the size of the box.
            if prefix or np.mean([max(x) >= end for x, end in zip(found, ends, strict=True)]) > 0.9:
                return [*found]
    return [None] * len(table.rows)


def _holds_numbers(table: Table, column: int) -> bool:
    """Mostly, so that a faulty cell is named later."""
    cells = [*filter(None, table.cells(column))]
    return 2 * sum(as_number(cell) is not None for cell in cells) >= len(cells)
