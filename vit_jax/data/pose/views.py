"""What a batch holds of one example: its `input`, and its pose in the same frame.

Without a generator, each function gives the plain view that evaluation sees.
"""

from typing import Any

import numpy as np
from PIL import Image

from vit_jax.core.fields import Amount, Fields, Rate, Share
from vit_jax.data.image import randaugment
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.input_format import pad_with_nan
from vit_jax.data.loader import Batch
from vit_jax.data.pose import geometry
from vit_jax.data.pose.inputs import Keypoints, MetricCloud
from vit_jax.data.pose.reading import IN_SPACE, Pose


class PoseAugmentation(Fields):
    rotation: Amount = 30.0  # Turn by up to this many degrees each way, about the line of sight.
    tilt: Amount = 30.0  # The same about the other two axes, for clouds and keypoints.
    scale: Rate = 0.15  # Enlarge or shrink a photo by up to this share.
    shift: Rate = 0.08  # Move a photo by up to this share of its sides.
    color_jitter: Share = 0.3  # Change brightness, contrast and saturation by up to this share.


def of_photo(
    item: Any, pose: Pose, view: Preprocessing, augment: Any = None, rng: Any = None
) -> Batch:
    """The frame is that of a camera which looks at the photo's centre. `pixels` are from -1 to 1.

    A photo does not show where in a larger one it was cut, so no model could know another frame.
    """
    picture = view.decode(item)
    centre, sides = np.array(picture.size) / 2, np.array(view.resolution[::-1])
    turn = geometry.facing(centre, pose["camera"]) if "camera" in pose else np.eye(3)
    moving, shift = np.eye(2), np.zeros(2)
    picture = picture.resize(sides.tolist(), view.filter)
    if rng:
        roll = geometry.random_turn(augment.rotation, 0, rng)
        turn, shift = roll @ turn, 2 * augment.shift * rng.uniform(-1, 1, 2)
        moving = roll[:2, :2] * (1 + augment.scale * rng.uniform(-1, 1)) * centre / centre[:, None]
        back = np.linalg.inv(moving) * sides[:, None] / sides
        start = sides / 2 - back @ ((1 + shift) * sides / 2)
        how, fill = (
            np.column_stack([back, start]).ravel().tolist(),
            tuple(view.mean_colour.tolist()),
        )
        picture = picture.transform(
            picture.size, Image.Transform.AFFINE, how, Image.Resampling.BILINEAR, fillcolor=fill
        )
        for name, amount in randaugment.draw_jitter(augment.color_jitter, rng):
            picture = randaugment.apply(picture, name, amount, rng)
    row = {"input": np.atleast_3d(np.asarray(picture)), **_moved(pose, pose["joints"][0], turn)}
    if "pixels" in pose:
        places = pose["pixels"][: len(pose["joints"])] / centre - 1
        row["pixels"] = np.float32(places @ moving.T + shift)
    return row


def of_cloud(
    item: Any, pose: Pose, view: MetricCloud, augment: Any = None, rng: Any = None
) -> Batch:
    """The pose is seen from the cloud's mean."""
    centre = (points := view.read(item)).mean(0)
    if not rng:
        return {"input": view.view(points), **_moved(pose, centre, np.eye(3))}
    turn = geometry.random_turn(augment.rotation, augment.tilt, rng)
    points = (points - centre)[rng.permutation(len(points))] @ turn.T
    return {"input": pad_with_nan(points, view.count), **_moved(pose, centre, turn)}


def of_keypoints(
    item: Any, pose: Pose, view: Keypoints, augment: Any = None, rng: Any = None
) -> Batch:
    """With the camera known, the pose is turned in space, and its keypoints move as far."""
    root, pixels, turn = pose["joints"][0], view.read(item), np.eye(3)
    if rng and "camera" in pose:
        turn = geometry.random_turn(augment.rotation, augment.tilt, rng)
        points = np.concatenate([pose[name] for name in IN_SPACE[:2] if name in pose])
        before, after = (
            geometry.project(x, pose["camera"]) for x in (points, (points - root) @ turn.T + root)
        )
        pixels = pixels + after - before
    elif rng:
        turn = geometry.random_turn(augment.rotation, 0, rng)
        pixels = pixels @ turn[:2, :2].T
    return {"input": view.view(pixels), **_moved(pose, root, turn)}


def _moved(pose: Pose, origin: np.ndarray, turn: np.ndarray) -> Batch:
    return {name: np.float32((pose[name] - origin) @ turn.T) for name in IN_SPACE if name in pose}


BY_KIND: dict[str, Any] = {
    Preprocessing.kind: of_photo,
    MetricCloud.kind: of_cloud,
    Keypoints.kind: of_keypoints,
}
