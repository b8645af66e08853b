"""Parquet, WebDataset, `.npz` and Python objects give what the same photos in folders give."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from contract import assert_same_variables
from helpers import random_pixels, train_tiny, write_image
from PIL import Image

import vit_jax
from vit_jax import UserError
from vit_jax.data.columns import Columns
from vit_jax.data.image.decoding import decode
from vit_jax.data.sources import in_memory
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.data.sources.packed import dataset as packed
from vit_jax.main import main

NAMES = ["red", "blue", "green"]  # Not in the alphabet's order.


def rows_of(folder):
    return [(file, NAMES.index(file.parent.name)) for file in sorted(folder.glob("*/*.png"))]


def write_parquet(file, rows, names=NAMES, **more):
    images = [dict(bytes=path.read_bytes(), path=path.name) for path, _ in rows]
    table = pa.table(dict(image=images, label=[label for _, label in rows]) | more)
    features = dict(image={"_type": "Image"}, label={"_type": "ClassLabel", "names": names})
    about = {"huggingface": json.dumps({"info": {"features": features}})} if names else {}
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata(about), file, row_group_size=5)


def write_members(file, members):
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w:gz" if file.suffix == ".gz" else "w") as archive:
        for name, data in members:
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))


def write_tar(file, rows):
    pairs = (
        [(f"./{n}.cls", b"%d\r\n" % label), (f"./._{n}.png", b"x"), (f"./{n}.png", x.read_bytes())]
        for n, (x, label) in enumerate(rows)
    )
    write_members(file, [("README.md", b"About"), *(member for x in pairs for member in x)])
    (file.parent / "classes.txt").write_text("\n".join(NAMES))


def write_shards(root, colours, suffix):
    write, train = write_parquet if suffix == "parquet" else write_tar, rows_of(colours / "train")
    write(root / f"data/train-00000-of-00002.{suffix}", train[:11])
    write(root / f"data/train-00001-of-00002.{suffix}", train[11:])
    write(root / f"data/test-00000-of-00001.{suffix}", rows_of(colours / "test"))
    return root


def contents(data):
    return {
        split: [
            (decode(x).tobytes(), data.classes[label])
            for x, label in map(own.__getitem__, range(len(own)))
        ]
        for split, own in data.splits.items()
    }


def arrays_of(folder):
    rows = rows_of(folder)
    return np.stack([Image.open(x) for x, _ in rows]), np.array([NAMES[n] for _, n in rows])


@pytest.mark.parametrize("suffix", ["parquet", "tar", "tar.gz"])
def test_shards_give_the_folders_examples_and_identities(suffix, colours, tmp_path):
    data, folders = open_dataset(write_shards(tmp_path, colours, suffix)), open_dataset(colours)
    assert data.classes == tuple(NAMES) and contents(data) == contents(folders)
    ours, theirs = (x.splits["train"].manifest.identities for x in (data, folders))
    assert np.array_equal(ours, theirs)
    rest, held = data.for_training("holdout")
    assert (len(rest), len(held)) == (18, 6) and len(held.unseen(rest.remembered())) == 6


@pytest.mark.parametrize("suffix", ["parquet", "tar"])
def test_a_bucket_is_read_in_few_requests_and_only_once(suffix, colours, bucket):
    write_shards(bucket.folder / "set", colours, suffix)

    def downloads():
        return sum("alt=media" in path and "0-of-" in path for _, path in bucket.server.requests)

    expected = contents(open_dataset(colours))
    bucket.server.requests.clear()
    data = open_dataset(f"{bucket.url}/set")
    first = downloads()
    assert contents(data) == expected and 0 < downloads() == first <= 12  # For 31 examples.


def test_a_changed_shard_is_read_again(colours, tmp_path):
    rows = rows_of(colours / "train")
    for count in (9, 20):
        write_parquet(tmp_path / "set.parquet", rows[:count])
        assert len(open_dataset(tmp_path / "set.parquet").splits["all"]) == count


def test_columns_choose_the_label_and_the_group(colours, tmp_path):
    rows, file = rows_of(colours / "train"), tmp_path / "set.parquet"
    write_parquet(file, rows, kind=["a", "b"] * 12, person=[n // 4 for n in range(24)])
    data = open_dataset(file, columns=Columns(dict(label="kind", group="person")))
    rest, held = data.for_training("holdout")
    assert data.classes == ("a", "b") and len(held)
    write_parquet(tmp_path / "hub/data/train.parquet", rows, kind=["a", "b"] * 12)
    write_image(tmp_path / "hub/assets/logo.png")
    assert open_dataset(tmp_path / "hub", columns=Columns({"label": "kind"})).classes == ("a", "b")
    assert not np.isin(held.manifest.groups, rest.manifest.groups).any()
    members = [
        member
        for n, (path, _) in enumerate(rows)
        for member in ((f"{n}.png", path.read_bytes()), (f"{n}.json", b'{"age": %d}' % (n % 2)))
    ]
    write_members(tmp_path / "set.tar", members)
    with pytest.raises(UserError, match=r"Set columns\.label to one of: age"):
        open_dataset(tmp_path / "set.tar")
    assert open_dataset(tmp_path / "set.tar", columns=Columns({"label": "age"})).classes == (
        "0",
        "1",
    )


def test_class_names_come_only_from_the_data_sets_own_list(colours, tmp_path):
    rows, root = rows_of(colours / "train"), tmp_path / "set"
    members = [
        member
        for n, (path, label) in enumerate(rows)
        for member in (
            (f"{n}.png", path.read_bytes()),
            (f"{n}.json", json.dumps(dict(label=label, age=n % 2)).encode()),
        )
    ]
    write_members(root / "shards/train/0.tar", members)
    (root / "classes.txt").write_text("\n".join(NAMES))
    assert open_dataset(root).classes == tuple(NAMES)
    assert open_dataset(root, columns=Columns({"label": "age"})).classes == ("0", "1")
    (root / "classes.txt").rename(root / "shards/classes.txt")
    for inner in ("shards/train", "shards/train/0.tar"):
        assert open_dataset(root / inner).classes == ("0", "1", "2")


def test_a_test_split_without_labels_is_left_out_but_a_single_gap_is_an_error(colours, tmp_path):
    rows = rows_of(colours / "train")
    write_parquet(tmp_path / "train.parquet", rows)
    write_parquet(tmp_path / "test.parquet", [(path, -1) for path, _ in rows])
    assert [*open_dataset(tmp_path).splits] == ["train"]
    write_parquet(tmp_path / "val.parquet", [rows[0], (rows[1][0], None)])
    with pytest.raises(UserError, match=r"Example 2 in the split 'val' .* has no label"):
        open_dataset(tmp_path)


def test_bad_shards_are_refused(colours, tmp_path, monkeypatch):
    rows = rows_of(colours / "train")

    def refused(name, message):
        with pytest.raises(UserError, match=message):
            open_dataset(tmp_path / name)

    write_tar(tmp_path / "whole/a.tar", rows)
    with tarfile.open(tmp_path / "whole/a.tar") as archive:
        start = archive.getmembers()[10].offset
    whole = (tmp_path / "whole/a.tar").read_bytes()
    for n, data in enumerate(
        (whole[:start], whole[: start + 600], whole[:start] + b"?" * 9 + whole[start + 9 :])
    ):
        (tmp_path / f"{n}.tar").write_bytes(data)
        refused(f"{n}.tar", "damaged or cut short")
    write_members(tmp_path / "folders.tar", [("red/0.png", rows[0][0].read_bytes())])
    refused("folders.tar", "Unpack it first")
    for name in ("two/small/train-0.parquet", "two/large/train-0.parquet"):
        write_parquet(tmp_path / name, rows)
    refused("two", "several data sets")
    write_parquet(tmp_path / "unlike/train.parquet", rows)
    write_parquet(tmp_path / "unlike/test.parquet", rows, NAMES[::-1])
    refused("unlike", "names other classes")
    write_parquet(tmp_path / "lists.parquet", [(rows[0][0], [0, 1])], None)
    refused("lists.parquet", "not one class")
    linked = dict(image=[dict(bytes=None, path=str(rows[0][0]))], label=[0])
    pq.write_table(pa.table(linked), tmp_path / "linked.parquet")
    refused("linked.parquet", "It only names")
    write_parquet(tmp_path / "full.parquet", rows)
    monkeypatch.setattr(packed, "size_of", lambda _: 10**18)
    refused("full.parquet", "VIT_JAX_CACHE")


class Photos:
    """Like torchvision's data sets."""

    classes = NAMES

    def __init__(self, folder, form):
        self.rows, self.form = rows_of(folder), form

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.form(*self.rows[index])


@pytest.mark.parametrize(
    "make",
    [
        arrays_of,
        lambda folder: ([x for x, _ in rows_of(folder)], [NAMES[n] for _, n in rows_of(folder)]),
        lambda folder: Photos(folder, lambda path, label: (Image.open(path), label)),
        lambda folder: Photos(folder, lambda x, n: dict(image=x.read_bytes(), label=np.int64(n))),
    ],
)
def test_python_objects_give_the_folders_examples(make, colours):
    data = {"Training": make(colours / "train"), "test": make(colours / "test")}
    config = vit_jax.load_config("finetune", dataset=data)
    assert contents(open_dataset(config.dataset)) == contents(open_dataset(colours))
    assert in_memory.hold(data) == config.dataset != in_memory.hold(data["test"])


def test_an_npz_file_gives_its_arrays(colours, tmp_path, capsys):
    (x, y), (x_test, y_test) = arrays_of(colours / "train"), arrays_of(colours / "test")
    file = tmp_path / "set.npz"
    np.savez_compressed(file, x_train=x, y_train=y[:, None], x_test=x_test, y_test=y_test)
    assert contents(open_dataset(file)) == contents(open_dataset(colours))
    assert main(["inspect", str(file), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["splits"]["test"]["classes"] == dict(green=3, red=4)
    for n, (arrays, message) in enumerate(
        [
            (dict(images=x), "has the arrays images"),
            (dict(x=x, y=y.astype(object)), "no plain array"),
        ]
    ):
        np.savez(tmp_path / f"{n}.npz", **arrays)
        with pytest.raises(UserError, match=message):
            open_dataset(tmp_path / f"{n}.npz")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((random_pixels(4, 8, 8, 3) / 255, [0, 1, 0, 1]), "must be uint8"),
        ((random_pixels(4, 3, 8, 8), [0, 1, 0, 1]), "must be uint8"),
        ((random_pixels(4, 8, 8), [0, 1, 0]), "4 images, but 3 labels"),
        ((random_pixels(4, 8, 8), np.eye(4)), "argmax"),
        ((random_pixels(2, 8, 8), [0.5, 1]), "whole numbers"),
        (random_pixels(4, 8, 8), r"not \(image, label\)"),
        (iter([]), "Cannot take examples"),
        ({"images": [], "labels": []}, "has the keys"),
        ("data in memory (0123)", "pass that again"),
    ],
)
def test_a_bad_object_is_refused(data, message):
    with pytest.raises(UserError, match=message):
        open_dataset(data)


def test_a_run_on_shards_equals_one_on_objects_and_knows_what_it_saw(colours, tmp_path):
    objects = {x: Photos(colours / x, lambda path, n: (path, n)) for x in ("train", "test")}
    write_shards(tmp_path / "set", colours, "parquet")
    train_tiny(tmp_path / "b", objects, total_steps=6, decay_type="constant", warmup_steps=0)
    train_tiny(tmp_path / "b", objects, decay_type="constant", warmup_steps=0)
    train_tiny(tmp_path / "c", tmp_path / "set", decay_type="constant", warmup_steps=0)
    assert_same_variables(tmp_path / "b", tmp_path / "c")
    net = vit_jax.load(tmp_path / "c")
    assert vit_jax.evaluate(net, objects)["count"] == 7
    assert vit_jax.evaluate(net, colours, split="train", include_seen=True)["seen"] == 24
