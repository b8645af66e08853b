import csv
import gzip
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import write_class_folders, write_image
from hypothesis import given
from hypothesis import strategies as st

from vit_jax import UserError
from vit_jax.data.dataset import ListedExamples
from vit_jax.data.sources.layouts import open_dataset


def listing(data, split):
    examples = data.split(split)
    names = [Path(file).name for file in examples.images]
    return sorted(zip(names, (data.classes[label] for label in examples.labels), strict=True))


def test_one_class_list_serves_a_test_split_that_lacks_a_class(colours):
    data = open_dataset(colours)
    assert data.classes == ("blue", "green", "red")
    assert data.split("test").labels.tolist() == [1] * 3 + [2] * 4


def test_every_suffix_is_read_and_litter_is_not(tmp_path):
    names = ["a.png", "b.JPEG", "c.jpeg", "d.JPG", "deeper/e.jpg"]
    for name in [*names, "._a.png", ".ipynb_checkpoints/a.png"]:
        write_image(tmp_path / "Train" / "cat" / name)
    (tmp_path / "Train" / "cat" / "Thumbs.db").touch()
    (tmp_path / "Train" / "cat" / "loop").symlink_to(tmp_path / "Train" / "cat")
    write_image(tmp_path / "validation" / "cat" / "f.png")
    data = open_dataset(tmp_path)
    assert listing(data, "train") == [(Path(name).name, "cat") for name in names]
    assert data.first_split("val", "test") == "val"


def test_classes_may_be_called_train_or_by_numbers(tmp_path):
    vehicles = write_class_folders(tmp_path / "vehicles", {"train": 2, "bus": 2})
    assert open_dataset(vehicles).classes == ("bus", "train")
    numbers = write_class_folders(tmp_path / "numbers", {"10": 1, "2": 1})
    assert open_dataset(numbers).classes == ("2", "10")


def test_a_single_folder_gets_the_same_stratified_split_every_time(tmp_path):
    write_class_folders(tmp_path, {"blue": 20, "green": 5, "red": 1})
    train, held = open_dataset(tmp_path).for_training("holdout")
    assert np.bincount(train.labels).tolist() == [16, 4, 1]
    # Stored runs rely on this very slice.
    assert [Path(file).stem for file in held.images] == ["0", "18", "6", "8", "0"]
    assert list(open_dataset(tmp_path).split("test").images) == list(held.images)


def test_a_new_file_moves_at_most_one_other_across_the_split(tmp_path):
    write_class_folders(tmp_path, {"blue": 30, "red": 30})
    before = set(open_dataset(tmp_path).split("holdout").images)
    added = write_image(tmp_path / "blue" / "00.png")
    assert len((set(open_dataset(tmp_path).split("holdout").images) ^ before) - {str(added)}) <= 1


def test_a_table_beside_split_folders_does_not_mix_them(tmp_path):
    text = "file,label\ntrain/a/0.png,a\ntrain/b/0.png,b\ntest/b/0.png,b"
    write_class_folders(tmp_path, {"train/a": 1, "train/b": 1, "test/b": 1})
    (tmp_path / "metadata.csv").write_text(text)
    assert {k: len(v) for k, v in open_dataset(tmp_path).splits.items()} == {"train": 2, "test": 1}


def test_images_that_are_passed_over_are_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_class_folders(
        tmp_path / "digits", {"train/steam": 1, "train/diesel": 1, "extra/steam": 1}
    )
    assert open_dataset("./digits").classes == ("diesel", "steam")
    assert "in no split, and left out: extra" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"write \./digits"):
        open_dataset("digits")


@given(st.lists(st.integers(0, 5), min_size=1, max_size=200))
def test_holding_out_loses_nothing_and_leaves_every_class_in_training(labels):
    rest, held = ListedExamples(np.arange(len(labels)), np.array(labels)).hold_out()
    assert sorted([*rest.images, *held.images]) == list(range(len(labels)))
    assert set(rest.labels) == set(labels)
    for label in set(labels):
        assert abs((held.labels == label).sum() - 0.2 * labels.count(label)) < 1


def test_tuning_on_a_holdout_never_touches_the_test_split():
    data = open_dataset("digits")
    assert (len(data.split("train")), len(data.split("test"))) == (1438, 359)
    assert sum(map(len, data.for_training("holdout"))) == 1438
    assert data.split("train").images.shape[1:] == (8, 8, 1)
    assert data.split("train").images.max() == 255


@pytest.fixture
def table(tmp_path):
    write_image(tmp_path / "images" / "a.png")
    write_image(tmp_path / "images" / "b c.png")

    def write(text, name="labels.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "file,label\nimages/a.png,cat\nimages/b c.png,dög\n",
        "Label\tnote\tFile Name\r\ncat\tx, y\ta.png\r\n\r\ndög\t\timages\\b c.png\r\n",
        'My photos;\n;\nFILE;CLASS\n"a.png"; cat \nb c.png;"dög"\n',
        "a.png,cat\nb c.png,dög",
    ],
)
def test_tables_as_people_save_them(table, text, encoding):
    path = table(text, encoding=encoding)
    for name in (path, path.parent):
        data = open_dataset(name)
        assert listing(data, "all") == [("a.png", "cat"), ("b c.png", "dög")]


def test_tables_of_indices_and_splits(table):
    data = open_dataset(table("file,class_index,name,split\na.png,10,x,train\nb c.png,9.0,y,valid"))
    assert (listing(data, "train"), listing(data, "val")) == ([("a.png", "10")], [("b c.png", "9")])
    table("a.png,cat", "train.csv")
    data = open_dataset(table("b c.png\tdog", "test.tsv").parent)
    assert listing(data, "test") == [("b c.png", "dog")]


names = st.text("aé ,;\t\"'=", min_size=1, max_size=6).map(lambda text: f"1{text}1")


@given(st.lists(names, min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_label_that_csv_writes_is_read_back(labels, separator):
    with tempfile.TemporaryDirectory() as folder:
        examples = [(f"{n}.png", label) for n, label in enumerate(labels)]
        for name, _ in examples:
            (Path(folder) / name).touch()
        with open(Path(folder) / "labels.csv", "w", newline="", encoding="utf-8") as file:
            rows = [("file", "label"), *examples]
            csv.writer(file, delimiter=separator).writerows(rows)
        expected = [(name, " ".join(each.split())) for name, each in examples]
        assert listing(open_dataset(folder), "all") == expected


def test_labels_that_look_alike_are_one_class(table):
    rows = [f"a.png,{label}" for label in ("é b", "e\u0301 b", "é\xa0b", "é b\0")]
    assert open_dataset(table("\n".join(rows))).classes == ("é b",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("file,label\n", "no rows"),
        ("camera,lens\nx,y", "no column that names images. Its columns are: camera, lens"),
        ("file,label\na.png,cat\nlost.png,dog", "line 3: there is no file 'lost.png'"),
        ("file,label\na.png,", "line 2 has no label"),
        ("file,label\na.png,tench, Tinca", "line 2 has 3 cell"),
        ('file,label\na.png,"cat\nb c.png,dog', "line 2: .* quote left open"),
        ("file,label,split\na.png,cat,other", "line 2: the split 'other'"),
    ],
)
def test_bad_tables_name_the_cause(table, text, message):
    with pytest.raises(UserError, match=message):
        open_dataset(table(text, encoding="latin-1"))


def idx_bytes(array):
    return struct.pack(f">xxBB{array.ndim}I", 8, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def idx_folder(tmp_path):
    images, labels = np.arange(72, dtype=np.uint8).reshape(3, 4, 6), np.uint8([2, 0, 1])
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx_bytes(images)))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx_bytes(labels)))
    (tmp_path / "t10k-images.idx3-ubyte").write_bytes(idx_bytes(images[:2]))
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(idx_bytes(labels[:2]))
    return tmp_path


def test_idx_files(idx_folder):
    data = open_dataset(idx_folder)
    assert data.classes == ("0", "1", "2")
    np.testing.assert_array_equal(data.split("train").images, np.arange(72).reshape(3, 4, 6, 1))
    assert data.split("test").labels.tolist() == [2, 0]
    (idx_folder / "classes.txt").write_text("shirt\r\nbag\r\nboot\r\n")
    assert open_dataset(idx_folder).classes == ("shirt", "bag", "boot")
    (idx_folder / "classes.txt").write_text("Clothes\nshirt\nbag\nboot\n")
    with pytest.raises(UserError, match=r"If 'Clothes' in classes\.txt is a title"):
        open_dataset(idx_folder)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("train-images-idx3-ubyte.gz", lambda data: data[:-9], "Cannot read .*train-images"),
        ("t10k-images.idx3-ubyte", lambda data: data[:-1], r"declares the shape \[2, 4, 6\]"),
        ("t10k-labels.idx1-ubyte", lambda data: b"<html>", "not an idx file"),
        ("t10k-labels.idx1-ubyte", lambda data: idx_bytes(np.uint8([1])), "2 images, but .* 1 lab"),
    ],
)
def test_bad_idx_files_are_named(idx_folder, file, damage, message):
    (idx_folder / file).write_bytes(damage((idx_folder / file).read_bytes()))
    with pytest.raises(UserError, match=message):
        open_dataset(idx_folder)
