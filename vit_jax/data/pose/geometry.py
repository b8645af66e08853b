"""Cameras and rotations. In a camera's frame x points right, y down, and z away from it."""

import numpy as np
from scipy.spatial.transform import Rotation


def project(points: np.ndarray, camera: np.ndarray) -> np.ndarray:
    """[..., P, 3] -> pixels [..., P, 2], by the intrinsics [..., 3, 3]."""
    rays = points @ camera.swapaxes(-1, -2)
    return rays[..., :2] / rays[..., 2:]


def facing(pixel: np.ndarray, camera: np.ndarray) -> np.ndarray:
    """[3, 3]: into the frame of the same camera, turned to look straight at `pixel`."""
    ray = np.linalg.solve(camera, np.append(pixel, 1))
    return Rotation.align_vectors([[0, 0, 1]], [ray])[0].as_matrix()


def random_turn(roll: float, tilt: float, rng: np.random.Generator) -> np.ndarray:
    """[3, 3]: up to `roll` degrees each way about z, and up to `tilt` about x and y."""
    angles = rng.uniform(-1, 1, 3) * (tilt, tilt, roll)
    return Rotation.from_euler("xyz", angles, degrees=True).as_matrix()


def aligned(found: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """`found` [N, P, 3] after the shift, scale and rotation that bring it nearest to `wanted`."""
    centre = wanted.mean(1, keepdims=True)
    found = found - found.mean(1, keepdims=True)
    left, sizes, right = np.linalg.svd(found.swapaxes(1, 2) @ (wanted - centre))
    signs = np.ones_like(sizes)
    signs[:, 2] = np.sign(np.linalg.det(left @ right))  # A mirror image is another hand.
    scale = (sizes * signs).sum(1) / np.maximum(np.square(found).sum((1, 2)), 1e-20)
    return scale[:, None, None] * found @ (left * signs[:, None]) @ right + centre
