"""Fine-tunes transformers' DETR on a Pascal VOC folder for a given time, and prints its AP.

It shares no code with this package. It gets bfloat16 where the processor has it, and a schedule
that ends when the time does.
"""

import argparse
import contextlib
import itertools
import json
import math
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from transformers import DetrForObjectDetection, DetrImageProcessor

SOURCE, BATCH, RATE = "facebook/detr-resnet-50", 4, 1e-4

Example = tuple[Image.Image, list[tuple[str, list[float]]]]


def read(root: Path, split: str) -> list[Example]:
    examples = []
    for name in (root / f"ImageSets/Main/{split}.txt").read_text().split():
        objects = []
        for each in ElementTree.parse(root / f"Annotations/{name}.xml").iter("object"):
            sides = ("xmin", "ymin", "xmax", "ymax")
            x0, y0, x1, y1 = (float(each.findtext(f"bndbox/{side}", "")) for side in sides)
            if x1 > x0 and y1 > y0:
                box = [x0 - 1, y0 - 1, x1 - x0 + 1, y1 - y0 + 1]
                objects.append((each.findtext("name", ""), box))
        examples.append((Image.open(root / f"JPEGImages/{name}.jpg").convert("RGB"), objects))
    return examples


def as_coco(number: int, example: Example, classes: list[str]) -> list[dict[str, object]]:
    return [
        dict(image_id=number, category_id=classes.index(name), bbox=box, area=box[2] * box[3])
        for name, box in example[1]
    ]


def mirrored(example: Example) -> Example:
    image, objects = example
    turned = [(name, [image.width - x - w, y, w, h]) for name, (x, y, w, h) in objects]
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), turned


def score(model: Any, processor: Any, truth: COCO, images: Mapping[int, Any]) -> dict[str, float]:
    found = []
    for number, image in images.items():
        with torch.no_grad():
            outputs = model.eval()(**processor(image, return_tensors="pt"))
        own = processor.post_process_object_detection(outputs, 0.0, [image.size[::-1]])[0]
        rows = zip(*(own[x].tolist() for x in ("scores", "labels", "boxes")), strict=True)
        for chance, label, (x0, y0, x1, y1) in rows:
            box = [x0, y0, x1 - x0, y1 - y0]
            found.append(dict(image_id=number, category_id=label, score=chance, bbox=box))
    with contextlib.redirect_stdout(sys.stderr):
        truth.createIndex()
        scoring = COCOeval(truth, truth.loadRes(found), "bbox")
        scoring.evaluate()
        scoring.accumulate()
        scoring.summarize()
    return dict(ap=scoring.stats[0], ap50=scoring.stats[1])


def score_coco(root: Path) -> dict[str, float]:
    truth = COCO()
    truth.dataset = json.loads((root / "annotations/instances_val2017.json").read_text())
    files = {each["id"]: root / "val2017" / each["file_name"] for each in truth.dataset["images"]}
    images = {number: Image.open(file).convert("RGB") for number, file in files.items()}
    model = DetrForObjectDetection.from_pretrained(SOURCE)
    return score(model, DetrImageProcessor.from_pretrained(SOURCE), truth, images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--side", type=int, default=320)
    parser.add_argument("--auxiliary", action="store_true", help="add each decoder block's loss")
    parser.add_argument("--score-coco", action="store_true", help="only score the hub's model")
    args = parser.parse_args()
    if args.score_coco:
        return print(json.dumps(score_coco(args.data)))
    train, val = read(args.data, "train"), read(args.data, "val")
    classes = sorted({name for _, objects in train for name, _ in objects})
    size = dict(shortest_edge=args.side, longest_edge=2 * args.side)
    processor = DetrImageProcessor.from_pretrained(SOURCE, size=size)
    torch.manual_seed(0)
    model = DetrForObjectDetection.from_pretrained(
        SOURCE,
        id2label=dict(enumerate(classes)),
        auxiliary_loss=args.auxiliary,
        ignore_mismatched_sizes=True,
    )
    model = model.to(memory_format=torch.channels_last).train()
    scales = {"backbone": 0.1, "class_labels": 10.0, "": 1.0}
    groups: Any = {part: dict(params=[], scale=scale) for part, scale in scales.items()}
    for name, param in model.named_parameters():
        groups[next(part for part in scales if part in name)]["params"].append(param)
    optimizer = torch.optim.AdamW([*groups.values()], RATE, weight_decay=1e-4, fused=True)
    is_fast = torch.cpu._is_avx512_bf16_supported()
    rng, start, steps = np.random.default_rng(0), time.monotonic(), 0
    order = (n for _ in itertools.count() for n in rng.permutation(len(train)))
    while (done := (time.monotonic() - start) / 60 / args.minutes) < 1:
        rate = RATE * min((done + 1e-3) / 0.05, (1 + math.cos(math.pi * done)) / 2)
        for group in optimizer.param_groups:
            group["lr"] = rate * group["scale"]
        chosen = [train[n] for n in itertools.islice(order, BATCH)]
        chosen = [mirrored(each) if rng.random() < 0.5 else each for each in chosen]
        notes = [dict(image_id=0, annotations=as_coco(0, each, classes)) for each in chosen]
        inputs = processor([image for image, _ in chosen], notes, return_tensors="pt")
        pixels = inputs["pixel_values"].contiguous(memory_format=torch.channels_last)
        with torch.autocast("cpu", torch.bfloat16, enabled=is_fast):
            loss = model(pixels, inputs["pixel_mask"], labels=inputs["labels"]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        if (steps := steps + 1) % 50 == 1:
            print(f"step {steps}, {done:.0%} of the time, loss {loss.item():.2f}", file=sys.stderr)

    truth = COCO()
    notes = [x for n, each in enumerate(val) for x in as_coco(n, each, classes)]
    truth.dataset = dict(
        images=[dict(id=n) for n in range(len(val))],
        categories=[dict(id=n) for n in range(len(classes))],
        annotations=[dict(each, id=n, iscrowd=0) for n, each in enumerate(notes, 1)],
    )
    images = {number: image for number, (image, _) in enumerate(val)}
    print(json.dumps(score(model, processor, truth, images) | {"steps": steps}))


if __name__ == "__main__":
    main()
