"""TFDS in a bucket is shuffled and read in stretches."""

import json

import numpy as np
import pytest
from helpers import TINY_RUN, write_image
from hypothesis import given
from hypothesis import strategies as st
from tfds_helpers import prepare

import vit_jax
from vit_jax.data import stretches
from vit_jax.data.loader import evaluation_batches, prefetch, training_batches
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.training.task import create_task

SIZE = 330


@given(st.integers(1, 9), st.integers(0, 200), st.integers(2, 40), st.integers(0, 2))
def test_an_epoch_has_every_example_once(rows, more, length, epoch):
    size = rows + more
    index, seen = stretches.lanes(size, rows, length, 0), []
    for row in range(rows):
        steps = (row + 1) * size // rows - row * size // rows
        seen += [index(epoch * steps + step, row) for step in range(steps)]
    assert sorted(seen) == list(range(size))


def test_seeds_and_epochs_differ_and_a_batch_is_spread():
    def batch(seed, step):
        index = stretches.lanes(64_000, 64, 32, seed)
        return [index(step, row) for row in range(64)]

    assert len({*batch(0, 0), *batch(1, 0), *batch(0, 1000)}) > 185
    assert len({index // 32 for index in batch(0, 7)}) == 64


def write(folder, kind):
    def features(kinds):
        return kinds.FeaturesDict(
            dict(image=kinds.Image(), label=kinds.ClassLabel(num_classes=SIZE))
        )

    files = (write_image(folder / f"files/{n}.png", size=(48, 48), seed=n) for n in range(SIZE))
    rows = [dict(image=str(file), label=n) for n, file in enumerate(files)]
    return prepare(folder, "noise", features, dict(train=rows), kind=kind)


def labels(batches):
    with prefetch(batches) as stream:
        return [batch["label"].tolist() for batch in stream]


@pytest.mark.parametrize("kind", ["tfrecord", "array_record"])
def test_a_bucket_gives_the_same_batches_in_few_requests(kind, bucket):
    write(bucket.folder / "tfds", kind)
    there, here = (
        open_dataset("tfds:noise", f"{root}/tfds").split("train[7:]")
        for root in (bucket.url, bucket.folder)
    )
    there[0], there[len(there) - 1]  # Reads the indices.

    def training(source):
        return training_batches(source, lambda x, _: {"label": x[1]}, batch=2, seed=0, stretch=32)

    def evaluation(source):
        return evaluation_batches(source, lambda x: {"label": x[1]}, batch=8)

    for make in (lambda x: training(x)[: len(x) // 2], evaluation):
        bucket.server.requests.clear()
        assert labels(make(there)) == labels(make(here))
        assert 0 < len(bucket.server.requests) <= 20  # For 323 examples.


def test_a_damaged_record_does_not_spoil_its_stretch(tmp_path):
    shard = min(write(tmp_path, "tfrecord").glob("*.tfrecord*"))
    data = bytearray(shard.read_bytes())
    data[600] ^= 1
    shard.write_bytes(data)
    examples = open_dataset("tfds:noise", tmp_path).split("train")
    fetched = examples.fetch(0, 32)
    assert len(fetched) == 32 and fetched[1][0].data == examples[1][0].data
    with pytest.raises(vit_jax.UserError, match="damaged"):
        fetched[0]


def test_only_a_new_run_in_a_bucket_takes_stretches(bucket):
    write(bucket.folder / "tfds", "tfrecord")

    def task(root, saved=None, **fields):
        fields = TINY_RUN | dict(dataset="tfds:noise", tfds_data_dir=f"{root}/tfds") | fields
        return create_task(vit_jax.load_config("pretrain:digits", **fields), saved)

    remote, local = task(bucket.url), task(bucket.folder)
    assert (remote.config.stretch, local.config.stretch) == (32, 1)
    alike = task(bucket.folder, stretch=32)
    assert np.array_equal(remote.batches()[3]["input"], alike.batches()[3]["input"])
    assert not np.array_equal(remote.batches()[3]["label"], local.batches()[3]["label"])
    remote.config.stretch = None
    assert create_task(remote.config, json.loads(json.dumps(remote.metadata()))).config.stretch == 1
