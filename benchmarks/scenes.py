"""Data that the benchmarks generate or derive, written in the layouts that users have."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from vit_jax.data.pose.geometry import project, random_turn
from vit_jax.data.video.decoding import open_video

SHAPES, STUFF = ("disc", "square", "triangle"), ("sky", "grass", "water")
SENTENCES = dict(
    bend="a person bends down",
    jumping_jack="a person does jumping jacks",
    wave_one_hand="a person waves with one hand",
    wave_two_hands="a person waves with both hands",
)
_BONES = [(0 if n % 4 == 1 else n - 1, n) for n in range(1, 21)]


def save(file: Path, content: Any) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content.astype(np.uint8)).save(file)
    else:
        file.write_text(content if isinstance(content, str) else json.dumps(content))


def shape_mask(kind: str, centre: Any, radius: float, side: int) -> np.ndarray:
    pen = ImageDraw.Draw(mask := Image.new("1", (side, side)))
    corners = dict(disc=32, square=4, triangle=3)[kind]
    pen.regular_polygon((*map(float, centre), radius), corners, fill=1)
    return np.array(mask)


def panoptic(root: Path, side: int = 128) -> Path:
    """One to four shapes of any colour, which may hide each other, on a sky above some ground."""
    names, tints = (*SHAPES, *STUFF), np.array([[150, 190, 240], [60, 140, 50], [30, 70, 150]])
    categories = [dict(id=n, name=x, isthing=int(x in SHAPES)) for n, x in enumerate(names)]
    for seed, (split, count) in enumerate(dict(train=2000, val=100).items()):
        rng, images, notes = np.random.default_rng(seed), [], []
        for number in range(count):
            rows, columns = np.indices((side, side)) / side
            ids = 1 + (rows > rng.uniform(0.3, 0.7) + rng.uniform(-0.3, 0.3) * (columns - 0.5))
            kinds = [
                3,
                4 + int(rng.integers(2)),
                *rng.integers(3, size=rng.integers(1, 5)).tolist(),
            ]
            pixels = (tints[np.subtract(kinds[:2], 3)] + rng.normal(0, 15, (2, 3)))[ids - 1]
            for n, kind in enumerate(kinds[2:], 3):
                mask = shape_mask(
                    names[kind],
                    side * rng.uniform(0.15, 0.85, 2),
                    side * rng.uniform(0.1, 0.2),
                    side,
                )
                ids[mask], pixels[mask] = n, rng.uniform(0, 255, 3)
            name = f"{split}_{number}.png"
            save(root / split / name, (pixels + rng.normal(0, 10, pixels.shape)).clip(0, 255))
            save(root / f"annotations/panoptic_{split}" / name, ids[..., None] * [1, 0, 0])
            segments = [dict(id=n, category_id=kinds[n - 1]) for n in np.unique(ids).tolist()]
            images.append(dict(id=number, file_name=name))
            notes.append(dict(image_id=number, file_name=name, segments_info=segments))
        content = dict(images=images, annotations=notes, categories=categories)
        save(root / f"annotations/panoptic_{split}.json", content)
    return root


def crossing(root: Path, frames: int = 6, side: int = 64) -> Path:
    """Two discs of one class and any colours swap sides, so places do not tell them apart."""
    for seed, (split, count) in enumerate(dict(train=600, val=50).items()):
        rng = np.random.default_rng(seed)
        for number in range(count):
            colours, radii = rng.uniform(0, 255, (2, 3)), side * rng.uniform(0.13, 0.19, 2)
            across = rng.uniform(0.15, 0.3, (2, 2)) + 0.55 * (1 - np.eye(2))
            ends = side * np.stack([across, rng.uniform(0.25, 0.75, (2, 2))], -1)
            for moment, centres in enumerate(np.linspace(ends[0], ends[1], frames)):
                pixels, ids = rng.normal(128, 12, (side, side, 3)), np.zeros((side, side))
                for n, centre in enumerate(centres):
                    mask = shape_mask("disc", centre, radii[n], side)
                    ids[mask], pixels[mask] = n + 1, colours[n]
                save(root / f"{split}/JPEGImages/{number}/{moment}.png", pixels.clip(0, 255))
                save(root / f"{split}/Annotations/{number}/{moment}.png", ids)
    return root


def earlier_and_later(root: Path, davis: Path, share: float = 0.7) -> Path:
    """Each video's first frames are for training, and the rest for validation."""
    for folder in davis.glob("*/*/*/"):
        files = sorted(folder.iterdir())
        for n, file in enumerate(files):
            split = "train" if n < share * len(files) else "val"
            (target := root / split / folder.parts[-3] / folder.name).mkdir(
                parents=True, exist_ok=True
            )
            shutil.copy(file, target)
    return root


def from_hands(root: Path, hands: Path) -> Path:
    """Clouds of the near side of tubes around the bones, and a box that the palm holds."""
    rng, cube = np.random.default_rng(0), np.indices((2, 2, 2)).reshape(3, 8).T - 0.5
    for split in ("training", "evaluation"):
        joints, cameras = (
            np.array(json.loads((hands / f"{split}_{x}.json").read_text())) for x in ("xyz", "K")
        )
        corners = []
        for number, pose in enumerate(joints):
            ends = pose[np.array(_BONES)[rng.integers(len(_BONES), size=600)]]
            normals = rng.normal(size=(600, 3))
            normals[:, 2] = -np.abs(normals[:, 2])
            points = ends[:, 0] + rng.random((600, 1)) * (ends[:, 1] - ends[:, 0])
            points += 0.008 * normals / np.linalg.norm(normals, axis=1, keepdims=True)
            (root / split / "points").mkdir(parents=True, exist_ok=True)
            np.save(
                root / f"{split}/points/{number}.npy", points + rng.normal(0, 0.001, points.shape)
            )
            palm = np.linalg.qr(np.transpose([pose[9] - pose[0], pose[5] - pose[17], (0, 0, 1)]))
            axes = (palm.Q * np.sign(np.diag(palm.R))).T
            axes[2] = np.cross(axes[0], axes[1])
            corners.append(pose[9] + (cube * (0.05, 0.08, 0.04) + (0, 0, 0.03)) @ axes)
        pixels = project(np.concatenate([joints, corners], 1), cameras)
        pixels += rng.normal(0, 1, pixels.shape)  # As a detector of keypoints would err.
        for name, array in dict(xyz=joints, K=cameras, corners=corners, uv=pixels).items():
            save(root / f"{split}_{name}.json", np.array(array).tolist())
    return root


def meshes(root: Path, side: int = 64) -> Path:
    """Photos of a coloured sheet that bends and turns. Its joints are the middles of three rows."""
    grid = np.indices((6, 6)).reshape(2, -1).T / 5 - 0.5
    faces = [[n, n + 1, n + 7, n + 6] for n in range(30) if n % 6 < 5]
    colours, camera = (255 * np.c_[grid + 0.5, grid[:, :1] ** 2 * 4]).astype(int), np.eye(3)
    camera[:2] = (3 * side, 0, side / 2), (0, 3 * side, side / 2)
    lines = [f"v {x} {y} 0" for x, y in grid] + [
        "f {} {} {} {}".format(*np.add(x, 1)) for x in faces
    ]
    save(root / "sheet.obj", "\n".join(lines))
    for seed, (split, count) in enumerate(dict(training=1500, evaluation=100).items()):
        rng, every = np.random.default_rng(seed), []
        for number in range(count):
            bent = np.c_[grid, rng.uniform(0, 1.5) * grid[:, :1] ** 2]
            every.append(vertices := 0.1 * bent @ random_turn(60, 35, rng).T + (0, 0, 0.5))
            pen = ImageDraw.Draw(photo := Image.new("RGB", (side, side), "grey"))
            for face in sorted(faces, key=lambda face: -vertices[face, 2].mean()):
                pen.polygon(
                    project(vertices[face], camera).ravel().tolist(),
                    tuple(colours[face[0]]),
                    "black",
                )
            save(root / f"{split}/rgb/{number}.png", np.array(photo))
        joints = np.reshape(every, (count, 6, 6, 3)).mean(2)[:, [2, 0, 5]]
        for name, array in dict(xyz=joints, verts=every, K=[camera] * count).items():
            save(root / f"{split}_{name}.json", np.array(array).tolist())
    return root


def joined(root: Path, weizmann: Path) -> Path:
    """Two to four clips end to end, as folders of frames. Neighbours are of other actions."""
    for seed, (split, source, count) in enumerate((("train", "train", 300), ("val", "test", 40))):
        rng, content, clips = np.random.default_rng(seed), {}, dict[str, list[Any]]()
        for file in sorted((weizmann / source).glob("*/*.mp4")):
            with open_video(file) as video:
                frames = [np.array(x) for x in video.frames((np.arange(0, 32, 2) + 0.5) / 25)]
            clips.setdefault(file.parent.name, []).append(frames)
        for number in range(count):
            actions, frames, times = rng.permutation([*SENTENCES])[: rng.integers(2, 5)], [], []
            for action in actions:
                own = clips[action][rng.integers(len(clips[action]))][: rng.integers(10, 17)]
                times.append([len(frames) / 12.5, (len(frames) + len(own)) / 12.5])
                frames += own
            for moment, frame in enumerate(frames):
                save(root / f"videos/{split}_{number}/{moment}.png", frame)
            sentences = [SENTENCES[action] for action in actions]
            content[f"{split}_{number}"] = dict(
                duration=times[-1][1], timestamps=times, sentences=sentences
            )
        save(root / f"{split}.json", content)
    return root
