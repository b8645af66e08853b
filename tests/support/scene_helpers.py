"""Small data sets of segments, tracks, poses and events, in their usual layouts."""

import numpy as np
from box_helpers import COLOURS, save, scenes
from pycocotools import mask as coco_masks
from video_helpers import write_video

CAMERA = [[60.0, 0, 16], [0, 60, 12], [0, 0, 1]]


def write_panoptic(root, **splits):
    """The rectangles of `scenes` are things, on a wall above a floor."""
    names = [*COLOURS, "wall", "floor"]
    categories = [dict(id=5 + n, name=x, isthing=int(n < 2)) for n, x in enumerate(names)]
    for seed, (split, count) in enumerate((splits or dict(train=8, val=3)).items()):
        images, notes = [], []
        for number, (name, (pixels, objects)) in enumerate(scenes(count, seed).items()):
            ids, kinds = np.full(pixels.shape[:2], 70_000), {70_000: "wall", 300: "floor"}
            ids[36:], pixels[36:, :, 1] = 300, 250
            for n, (label, (x0, y0, x1, y1)) in enumerate(objects, 1):
                ids[y0:y1, x0:x1], kinds[n], pixels[y0:y1, x0:x1] = n, label, COLOURS[label]
            save(root / f"{split}2017/{name}.png", pixels)
            colours = np.stack([ids, ids >> 8, ids >> 16], -1).astype(np.uint8)
            save(root / f"annotations/panoptic_{split}2017/{name}.png", colours)
            listed = [
                dict(id=n, category_id=5 + names.index(x), iscrowd=0) for n, x in kinds.items()
            ]
            images.append(dict(id=number, file_name=f"{name}.png", height=48, width=64))
            notes.append(dict(image_id=number, file_name=f"{name}.png", segments_info=listed))
        content = dict(images=images, annotations=notes, categories=categories)
        save(root / f"annotations/panoptic_{split}2017.json", content)
    return root


def moving(seed, length=5):
    """Frames [T, 32, 48, 3] and the objects' numbers [T, 32, 48]. The first is not in frame 0."""
    frames = np.random.default_rng(seed).integers(100, 140, (length, 32, 48, 3), np.uint8)
    numbers = np.zeros(frames.shape[:3], np.uint8)
    for t in range(length):
        numbers[t, 2:14, 2 + 3 * t : 16 + 3 * t] = t > 0
        numbers[t, 18:30, 30 - 2 * t : 44 - 2 * t] = 2
    frames[numbers == 1], frames[numbers == 2] = COLOURS.values()
    return frames, numbers


def write_davis(root, **splits):
    for split, count in (splits or dict(train=4, val=2)).items():
        for n in range(count):
            for t, (frame, mask) in enumerate(zip(*moving(n + len(split) * 10), strict=True)):
                save(root / f"JPEGImages/480p/{split[0]}{n}/{5 * t}.png", frame)
                save(root / f"Annotations/480p/{split[0]}{n}/{5 * t}.png", mask)
        save(
            root / f"ImageSets/2017/{split}.txt", "".join(f"{split[0]}{n}\n" for n in range(count))
        )
    return root


def run_lengths(mask):
    packed = coco_masks.encode(np.asfortranarray(mask, np.uint8))
    return dict(size=packed["size"], counts=packed["counts"].decode()) if mask.any() else None


def as_youtube_vis(folder, count):
    videos, notes = [], []
    for n in range(count):
        frames, numbers = moving(n + 50)
        names = [f"t{n}/{5 * t}.png" for t in range(len(frames))]
        for name, frame in zip(names, frames, strict=True):
            save(folder / "JPEGImages" / name, frame)
        videos.append(dict(id=n, width=48, height=32, file_names=names))
        for each in (1, 2):
            masks = [run_lengths(x == each) for x in numbers]
            notes.append(dict(video_id=n, category_id=each, segmentations=masks, iscrowd=0))
    categories = [dict(id=n, name=x) for n, x in enumerate(COLOURS, 1)]
    return dict(videos=videos, annotations=notes, categories=categories)


def write_poses(root, mesh=False, **splits):
    """Five joints, each a dot of its own colour in the photo, and the middle of a few points."""
    for seed, (split, count) in enumerate((splits or dict(training=8, evaluation=3)).items()):
        rng = np.random.default_rng(seed)
        joints = rng.uniform(-0.06, 0.06, (count, 5, 3)) + np.array([0, 0, 0.5])
        vertices = (joints[:, :, None] + 0.01 * np.array([[1, 0, 0], [-1, 0, 0]])).reshape(
            count, 10, 3
        )
        for n, own in enumerate(joints):
            photo = np.zeros((24, 32, 3), np.uint8)
            for k, (x, y, z) in enumerate(own @ np.transpose(CAMERA)):
                photo[int(y / z), int(x / z)] = 255, 50 * k, 0
            save(root / f"{split}/rgb/{n:08}.png", photo)
            (root / split / "points").mkdir(exist_ok=True)
            np.save(root / f"{split}/points/{n}.npy", vertices[n])
        corners = joints[:, :1] + 0.05 * np.indices((2, 2, 2)).reshape(3, 8).T
        files = dict(xyz=joints, K=np.array([CAMERA] * count), corners=corners)
        for ending, array in (files | ({"verts": vertices} if mesh else {})).items():
            save(root / f"{split}_{ending}.json", array.tolist())
    lines = ["v {} {} {}\n".format(*x) for x in vertices[0]]
    save(root / "hand.obj", "# A template.\n" + "".join(lines) + "f 1/1 2/2 3/3\nf -1 -2 -3\n")
    return root


def write_events(root, **splits):
    """Each video is red for a while, and then blue."""
    for split, count in (splits or dict(train=6, val_1=2)).items():
        content = {}
        for n in range(count):
            frames = np.full((50, 16, 16, 3), 10 * n + 80 * (split != "train"), np.uint8)
            frames[: (cut := 15 + 5 * (n % 5)), ..., 0], frames[cut:, ..., 2] = 250, 250
            write_video(root / f"videos/{split[0]}{n}.mp4", frames)
            events = dict(
                timestamps=[[0, cut / 25], [cut / 25, 2]], sentences=["It is red.", " Then blue."]
            )
            content[f"v_{split[0]}{n}"] = events | {"duration": 2.0}
        save(root / f"{split}.json", content)
    return root
