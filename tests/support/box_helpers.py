"""Scenes of coloured rectangles, and the files that labelling tools would save for them."""

import json

import numpy as np
from PIL import Image

COLOURS = dict(blue=(20, 20, 240), red=(240, 20, 20))
TINY_HEAD = dict(detector_width=16, detector_heads=2, detector_mlp_dim=16, queries=6, detections=5)
TINY_HEAD |= dict(encoder_depth=1, decoder_depth=2, tower_depth=1, mask_depth=1, sampling_points=2)
TINY_HEAD |= dict(proposals=8, samples=8, crops=2, crop_side=16)


def tiny(head, **more):
    """The name and the options of that head on a very small ResNet."""
    from vit_jax.models.common.registry import find_model

    known = find_model(name := f"{head}_resnet").defaults
    options = {k: v for k, v in TINY_HEAD.items() if k in known}
    return name, options | dict(width=4, depths=(1, 1), bottleneck=False) | more


def scenes(count, seed=0, size=(48, 64)):
    """By name: the pixels, and each object's class and box. The second scene is empty."""
    rng, found = np.random.default_rng(seed), {}
    for n in range(count):
        pixels, objects = rng.integers(100, 140, (*size, 3), np.uint8), []
        for half in range(0 if n == 1 else 2):
            name, start = [*COLOURS][(n + half) % 2], half * size[1] // 2
            x, y = start + int(rng.integers(2, 8)), int(rng.integers(2, 16))
            box = [x, y, x + int(rng.integers(10, size[1] // 2 - 8)), y + int(rng.integers(12, 28))]
            pixels[box[1] : box[3], box[0] : box[2]] = COLOURS[name]
            objects.append((name, box))
        found[f"s{seed}_{n}"] = pixels, objects
    return found


def save(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(file)
    else:
        file.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return file


def save_images(folder, found):
    for name, (pixels, _) in found.items():
        save(folder / f"{name}.png", pixels)


def as_coco(found, ids=(("blue", 3), ("unused", 4), ("red", 17)), prefix=""):
    images, notes = [], []
    for number, (name, (pixels, objects)) in enumerate(found.items()):
        height, width = pixels.shape[:2]
        images.append(dict(id=number, file_name=f"{prefix}{name}.png", width=width, height=height))
        for label, (x0, y0, x1, y1) in objects:
            note = dict(id=len(notes), image_id=number, category_id=dict(ids)[label], iscrowd=0)
            outline = [[x0, y0, x1, y0, x1, y1, x0, y1]]
            notes.append(note | dict(bbox=[x0, y0, x1 - x0, y1 - y0], segmentation=outline))
    return dict(images=images, annotations=notes, categories=[dict(id=n, name=x) for x, n in ids])


def write_coco(root, size=(48, 64), **splits):
    """`splits` has the number of images in each."""
    for seed, (split, count) in enumerate((splits or dict(train=8, val=3)).items()):
        save_images(root / f"{split}2017", found := scenes(count, seed, size))
        save(root / f"annotations/instances_{split}2017.json", as_coco(found))
    return root


def as_voc(size, objects, first=1, more=""):
    def one(label, box):
        sides = zip(
            ("xmin", "ymin", "xmax", "ymax"), np.add(box, [first, first, 0, 0]), strict=True
        )
        corners = "".join(f"<{side}>{value}</{side}>" for side, value in sides)
        return f"<object><name>{label}</name>{more}<bndbox>{corners}</bndbox></object>"

    stated = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"
    listed = "".join(one(*each) for each in objects)
    return f"<annotation><filename>old.jpg</filename>{stated}{listed}</annotation>"


def as_yolo(size, objects):
    def line(label, box):
        (x0, y0, x1, y1), number = np.divide(box, size[1::-1] * 2), [*COLOURS].index(label)
        return f"{number} {(x0 + x1) / 2} {(y0 + y1) / 2} {x1 - x0} {y1 - y0}\n"

    return "".join(line(*each) for each in objects)


def random_boxes(rng, *shape, size=(64, 96), least=4):
    """float32 [*shape, 4] within an image of that height and width."""
    sides = rng.uniform(least, 0.7 * np.array(size[::-1]), (*shape, 2))
    starts = rng.uniform(0, size[::-1] - sides)
    return np.float32(np.concatenate([starts, starts + sides], -1))
