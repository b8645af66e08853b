"""Reads point clouds: one from `.npy`, `.xyz` or `.off`, and a data set of them from `.npz`."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.core.errors import UserError, a_few
from vit_jax.data.dataset import Dataset, Entries
from vit_jax.data.names import class_name, split_name
from vit_jax.data.sources.arrays import open_npz, read_npy
from vit_jax.io.cells import Row
from vit_jax.io.files import any_path, files_in
from vit_jax.io.text_files import read_text
from vit_jax.io.zips import open_zip

FEWEST_POINTS = 4


def read_cloud(cloud: Any, surface_points: int) -> np.ndarray:
    """float64 [P, 3], from a file or an array. A mesh gives so many points of its surface."""
    if not isinstance(cloud, str | os.PathLike):
        return _checked(cloud, "The cloud")
    path = any_path(cloud)
    if path.suffix.lower() == ".npy":
        return _checked(read_npy(path), str(path))
    if path.suffix.lower() not in (".xyz", ".off"):
        raise UserError(f"{path} is not a point cloud. One comes as .npy, .xyz or .off.")
    lines = enumerate(read_text(path).splitlines(), 1)
    rows = [(n, cells) for n, line in lines if (cells := _cells(line.partition("#")[0]))]
    if path.suffix.lower() == ".off":
        return _read_mesh(rows, path, surface_points)
    while rows and (len(rows[0][1]) == 1 or not re.match(r"[-+.\d]|nan|inf", rows[0][1][0], re.I)):
        del rows[0]  # A title, the columns' names or the number of points.
    return _checked(_coordinates(rows, path), str(path))


def read_dataset(path: Path) -> Dataset | None:
    """None unless `path` is an `.npz`, or has some that are named after splits."""
    if path.is_file():
        files = {"all": path} if path.suffix.lower() == ".npz" else {}
    else:
        archives = (file for file in files_in(path) if file.suffix.lower() == ".npz")
        files = {split: file for file in archives if (split := split_name(file.stem))}
    if not files:
        return None
    return Dataset.from_names(str(path), {split: _read_split(x) for split, x in files.items()})


def has_points(file: Path) -> bool:
    if file.suffix.lower() == ".npz":
        with contextlib.suppress(UserError), open_zip(file, "No archive") as opened:
            return "points.npy" in opened.namelist()
    return False


def _read_split(file: Path) -> Entries:
    with open_npz(file, "a file of points") as archive:
        wanted = {"points", "labels", "class_names"}.intersection(archive.names)
        arrays = {name: archive.read(name) for name in wanted}
    if {"points", "labels"} - set(arrays):
        raise UserError(f"{file} needs the arrays points [N, P, 3] and labels [N].")
    points, labels = arrays["points"], arrays["labels"].ravel()
    if points.ndim != 3 or len(points) != len(labels):
        raise UserError(
            f"{file} has points {points.shape} for {len(labels)} labels, not [N, P, 3]."
        )
    for index, cloud in enumerate(points):
        _checked(cloud, f"Cloud {index} of {file}")
    if "class_names" in arrays and labels.dtype.kind in "iuf":
        if stray := sorted(set(labels.tolist()) - set(range(len(arrays["class_names"])))):
            raise UserError(f"{file} has labels that its class_names lack: {a_few(stray)}.")
        labels = arrays["class_names"][labels.astype(int)]
    values = labels.tolist()
    names = (x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in values)
    return Entries(points, [class_name(name) for name in names])


def _checked(points: Any, name: str) -> np.ndarray:
    """Further columns, such as normals and colours, are left out."""
    points = np.asarray(points)
    if points.ndim != 2 or points.shape[1] < 3 or points.dtype.kind not in "iuf":
        raise UserError(f"{name} must hold numbers [P, 3], not {points.dtype} {points.shape}.")
    if len(points) < FEWEST_POINTS:
        raise UserError(f"{name} has {len(points)} points; at least {FEWEST_POINTS} are needed.")
    points = points[:, :3].astype(np.float64)
    if len(bad := np.flatnonzero(~np.isfinite(points).all(1))):
        raise UserError(
            f"{name} has {len(bad)} points that are not finite, from point {bad[0]} on."
        )
    if not np.ptp(points, axis=0).any():
        raise UserError(f"{name} has all its points in one place.")
    return points


def _cells(line: str) -> list[str]:
    """Between spaces or semicolons, a comma within a number is a decimal one."""
    cells = re.split(r"[\s;]+", line.replace('"', " ").strip(" \t;,"))
    if len(cells) >= 3 and all(re.fullmatch(r"[^,]+(,[^,]+)?", cell) for cell in cells):
        return [cell.replace(",", ".") for cell in cells]
    return re.findall(r'[^\s,;"]+', line)


def _coordinates(rows: list[Row], path: Path) -> np.ndarray:
    points = np.empty((len(rows), 3))
    for index, (line, cells) in enumerate(rows):
        try:
            x, y, z = map(float, cells[:3])
        except ValueError:
            raise UserError(f"{path}, line {line} does not start with three numbers.") from None
        points[index] = x, y, z
    return points


def _read_mesh(rows: list[Row], path: Path, count: int) -> np.ndarray:
    # Many of ModelNet's files have the counts right behind the word, as in "OFF490 518 0".
    start = re.match(r"[A-Z]*OFF\s*(.*)", " ".join(rows[0][1]) if rows else "", re.I)
    header, body = (start[1], rows[1:]) if start else ("", [])
    if not header and body:
        header, body = " ".join(body[0][1]), body[1:]
    if not (counts := re.match(r"([0-9]{1,12}) ([0-9]{1,12})\b", header)):
        raise UserError(f"{path} does not start with OFF and the counts of vertices and faces.")
    vertices, faces = map(int, counts.groups())
    if len(body) < vertices + faces:
        raise UserError(f"{path} is cut short: it has {len(body)} of {vertices + faces} rows.")
    points = _checked(_coordinates(body[:vertices], path), str(path))
    triangles = [each for row in body[vertices:][:faces] for each in _fan(*row, vertices, path)]
    return _on_surface(points, np.array(triangles), count) if triangles else points


def _fan(line: int, cells: list[str], vertices: int, path: Path) -> list[tuple[int, ...]]:
    try:
        corners = [int(cell) for cell in cells[1 : 1 + int(cells[0])]]
        if len(corners) != int(cells[0]) or not all(0 <= each < vertices for each in corners):
            raise ValueError
    except ValueError:
        raise UserError(f"{path}, line {line} is not a face of its {vertices} vertices.") from None
    return [(corners[0], *corners[n : n + 2]) for n in range(1, len(corners) - 1)]


def _on_surface(vertices: np.ndarray, triangles: np.ndarray, count: int) -> np.ndarray:
    """Evenly by area, and the same every time."""
    corners = vertices[triangles]
    unit = (corners - corners[:, :1]) / np.ptp(vertices, axis=0).max()
    areas = np.linalg.norm(np.cross(unit[:, 1], unit[:, 2]), axis=1)
    if not areas.any():
        return vertices
    rng = np.random.RandomState(0)
    chosen = corners[rng.choice(len(areas), count, p=areas / areas.sum())]
    return np.einsum("pc,pcd->pd", rng.dirichlet(np.ones(3), count), chosen)
