"""Measures the loader on one core, and its memory as the data grows tenfold.

    python benchmarks/loader.py FOLDER [--examples=100000] [--layouts=folders,parquet]

FOLDER holds JPEGs in class folders. They are repeated, by hard links, to make the larger sets.
Parquet is copied into the cache, so it needs room for ten times the examples.
"""

import argparse
import io
import json
import math
import multiprocessing
import os
import shutil
import statistics
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow.parquet
from figures import Figure, report

import vit_jax
from vit_jax.data.loader import prefetch
from vit_jax.data.sources import tfrecord
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.training.task import create_task

LAYOUTS = ("folders", "tfrecord", "array_record", "parquet", "tar")
PACKED = LAYOUTS[-2:]
BATCH, BATCHES = 64, 40
TURN, TURNS = 4, 21


def write(layout: str, photos: list[tuple[str, int]], count: int, root: Path) -> None:
    copies = math.ceil(count / len(photos))
    root.mkdir()
    if layout == "folders":
        for number, (file, label) in enumerate(photos):
            first = root / "train" / str(label) / f"{number}_0.jpg"
            first.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, first)
            for copy in range(1, copies):
                os.link(first, first.with_name(f"{number}_{copy}.jpg"))
        shutil.copytree(root / "train" / "0", root / "val" / "0", copy_function=_link_one)
        return
    if layout in PACKED:
        _write_packed(layout, photos, root / f"val-0.{layout}")
        _write_packed(layout, photos, first := root / f"train-0.{layout}")
        for copy in range(1, copies):
            os.link(first, root / f"train-{copy}.{layout}")
        return

    import tensorflow_datasets as tfds
    from array_record.python.array_record_module import ArrayRecordWriter

    label_feature = tfds.features.ClassLabel(num_classes=max(label for _, label in photos) + 1)
    features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "label": label_feature})
    records = [features.serialize_example({"image": f, "label": label}) for f, label in photos]
    first = root / "shard"
    if layout == "tfrecord":
        first.write_bytes(b"".join(map(tfrecord.frame, records)))
    else:
        writer = ArrayRecordWriter(str(first), "group_size:1")
        for record in records:
            writer.write(record)
        writer.close()
    splits = []
    for split, shards in (("train", copies), ("val", 1)):
        for shard in range(shards):
            os.link(first, root / f"photos-{split}.{layout}-{shard:05}-of-{shards:05}")
        splits.append(dict(name=split, shardLengths=[len(records)] * shards))
    features.save_config(str(root))
    info = dict(name="photos", version="1.0.0", fileFormat=layout, splits=splits)
    (root / "dataset_info.json").write_text(json.dumps(info))


def _write_packed(layout: str, photos: list[tuple[str, int]], file: Path) -> None:
    images, labels = [Path(path).read_bytes() for path, _ in photos], [n for _, n in photos]
    if layout == "parquet":
        table = pyarrow.table(dict(image=[{"bytes": x} for x in images], label=labels))
        return pyarrow.parquet.write_table(table, file, row_group_size=100)
    with tarfile.open(file, "w") as archive:
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            for suffix, data in (("jpg", image), ("cls", b"%d" % label)):
                (member := tarfile.TarInfo(f"{number}.{suffix}")).size = len(data)
                archive.addfile(member, io.BytesIO(data))


def _link_one(source: str, target: str) -> None:
    if source.endswith("_0.jpg"):
        os.link(source, target)


def _batches(dataset: str) -> Any:
    """On one core, with the ImageNet recipe's crops and flips at 224 px."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    fields: dict[str, Any] = dict(dataset=dataset, batch=BATCH, num_classes=None, train_size=None)
    return create_task(vit_jax.load_config("pretrain:imagenet", **fields)).batches()


def _rate(batches: Any) -> float:
    start = time.perf_counter()
    with prefetch(batches) as stream:
        count = sum(len(batch["label"]) for batch in stream)
    return count / (time.perf_counter() - start)


def measure(dataset: str) -> dict[str, float]:
    began = time.perf_counter()
    (batches := _batches(dataset))[0]
    start, rate = time.perf_counter() - began, _rate(batches[1 : BATCHES + 1])
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    held, peak = (int(status[name].split()[0]) / 1024 for name in ("RssAnon", "VmHWM"))
    return dict(start=start, rate=rate, held=held, peak=peak)


def share_of_rate(dataset: str, other: str) -> float:
    """The median over short turns, since two launches differ by more than two layouts do."""
    ours, theirs = _batches(dataset), _batches(other)
    turns = (slice(start, start + TURN) for start in range(0, TURN * TURNS, TURN))
    return statistics.median(_rate(ours[turn]) / _rate(theirs[turn]) for turn in turns)


def _in_a_new_process(function: Callable[..., Any], *roots: Path) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *map(str, roots)).result()


def figures(folder: Path, count: int, layouts: list[str]) -> Iterator[Figure]:
    data = open_dataset(folder)
    examples = data.split(data.first_split("train", "all"))
    photos = [(examples[i][0], int(examples[i][1])) for i in range(len(examples))]
    for size in (count, 10 * count):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["VIT_JAX_CACHE"] = f"{scratch}/cache"
            for layout in layouts:
                write(layout, photos, size, root := Path(scratch) / layout)
                time.sleep(2)  # A folder that has only just changed is not trusted to the cache.
                yield from _launches(f"{layout}, {size:,}", root)
                if layout in PACKED and (folders := root.with_name("folders")).exists():
                    share = _in_a_new_process(share_of_rate, root, folders)
                    yield Figure("  of the folders' rate", f"{share:.2f}", "0.9", share >= 0.9)


def _launches(title: str, root: Path) -> Iterator[Figure]:
    launches = [_in_a_new_process(measure, root) for _ in range(2)]
    for name, form in (
        (title, "{rate:.0f} images/s"),
        ("  first and second start", "{start:.1f} s"),
        ("  memory held", "{held:.0f} MiB"),
        ("  peak, with mapped files", "{peak:.0f} MiB"),
    ):
        yield Figure(name, ", ".join(form.format(**each) for each in launches))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--examples", type=int, default=100_000, help="of the smaller set")
    parser.add_argument("--layouts", default=",".join(LAYOUTS))
    args = parser.parse_args()
    return report(figures(args.folder, args.examples, args.layouts.split(",")))


if __name__ == "__main__":
    sys.exit(main())
