"""A mesh template in Wavefront's OBJ format, and what a model derives from it."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from vit_jax.core.errors import UserError
from vit_jax.data.pose.inputs import finite
from vit_jax.io.files import no_such_path
from vit_jax.io.text_files import read_lines

_WANTED = "A template is an .obj file, with the vertices in the order of the data's."


class Mesh(NamedTuple):
    """`vertices` [V, 3], and the corners of each face, counted from 0."""

    vertices: np.ndarray
    faces: list[list[int]]

    @classmethod
    def read(cls, file: Path) -> "Mesh":
        if not file.is_file():
            raise no_such_path("template", file, _WANTED)
        if file.suffix.lower() != ".obj":
            raise UserError(f"{file} is not read. {_WANTED}")
        rows = [line.partition("#")[0].split() for line in read_lines(file)]
        vertices = finite([row[1:4] for row in rows if row[:1] == ["v"]], f"The vertices of {file}")
        if vertices.shape[1:] != (3,) or not np.ptp(vertices, axis=0).any():
            raise UserError(f"{file} has no lines like `v 0.1 0.2 0.3`. {_WANTED}")
        known = {str(n + 1): n for n in range(len(vertices))}
        known |= {str(n - len(vertices)): n for n in range(len(vertices))}
        faces = [[x.partition("/")[0] for x in row[1:]] for row in rows if row[:1] == ["f"]]
        if wrong := [x for face in faces for x in face if x not in known]:
            raise UserError(f"A face of {file} has the corner {wrong[0]!r}, which is no vertex.")
        return cls(vertices, [[known[x] for x in face] for face in faces])

    def to_obj(self) -> bytes:
        lines = ["v {:.6f} {:.6f} {:.6f}\n".format(*each) for each in self.vertices]
        lines += [f"f {' '.join(str(n + 1) for n in face)}\n" for face in self.faces]
        return "".join(lines).encode()


def spread_out(vertices: np.ndarray, count: int) -> np.ndarray:
    """The places of `count` of them, each as far as can be from those before."""
    chosen, nearest = [0], np.full(len(vertices), np.inf)
    while len(chosen) < count:
        nearest = np.minimum(nearest, np.square(vertices - vertices[chosen[-1]]).sum(1))
        chosen.append(int(nearest.argmax()))
    return np.array(chosen)


def fit_regressor(vertices: np.ndarray, joints: np.ndarray) -> np.ndarray:
    """[J, V], whose rows add up to 1, from examples [N, V, 3] and [N, J, 3]."""
    centres = vertices.mean(1, keepdims=True)
    known, wanted = (np.hstack([*(x - centres)]) for x in (vertices, joints))
    products = known @ known.T
    ridge = 1e-4 * np.trace(products) / len(products) * np.eye(len(products))
    weights = np.linalg.solve(products + ridge, known @ wanted.T).T
    return weights + (1 - weights.sum(1, keepdims=True)) / len(products)
