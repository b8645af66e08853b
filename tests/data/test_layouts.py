"""A layout is accepted only where the contents allow one reading."""

import os
import shutil
import time
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from helpers import photos, write_image
from PIL import Image

from vit_jax import UserError
from vit_jax.core.log import log
from vit_jax.data.columns import Columns
from vit_jax.data.sources.layouts import open_dataset

PETS = ("cats", "dogs")


def read(path, **columns):
    return open_dataset(path, columns=Columns(columns))


def sizes(data):
    return {name: len(examples) for name, examples in data.splits.items()}


def table(path, *rows, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("\n".join(rows).encode(encoding))
    return path


def mask(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.uint8(255 * np.eye(14, 20))).save(path)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set/{}", "test_set/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("asl_alphabet_train/{}", "asl_alphabet_test/{}"),
        ("TrainData/{}", "TestData/{}"),
        ("trainset/{}", "testset/{}"),
        ("train2017/images/{}", "test2017/images/{}"),
        ("images/train/{}", "images/test/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_split_folders_never_become_classes(tmp_path, train, test):
    photos(
        tmp_path,
        *(
            f"{x.format(pet)}/{n}.png"
            for x, k in ((train, 3), (test, 1))
            for pet in PETS
            for n in range(k)
        ),
    )
    data = read(tmp_path)
    assert (data.classes, sizes(data)) == (PETS, {"train": 6, "test": 2})


@pytest.mark.parametrize(
    "classes", [("bullet_train", "test_tube", "bus"), ("valid", "invalid"), ("mask", "no_mask")]
)
def test_classes_may_sound_like_splits_or_masks(tmp_path, classes):
    photos(tmp_path, *(f"{name}/0.png" for name in classes))
    assert read(tmp_path).classes == tuple(sorted(classes))


@pytest.mark.parametrize(
    ("folders", "message", "cure", "classes"),
    [
        (
            "lernen/cats lernen/dogs probe/cats probe/dogs",
            "label=folder1",
            {"label": "folder2"},
            PETS,
        ),
        ("cats dogs test", "named like a split", {"split": "none"}, (*PETS, "test")),
        ("cats dogs images", "would become a class", {"label": "folder1"}, (*PETS, "images")),
        ("train/steam train/diesel bus", "could be a split", {"split": "none"}, ("bus", "train")),
    ],
)
def test_folders_with_two_readings_are_refused_until_one_is_named(
    tmp_path, folders, message, cure, classes
):
    photos(tmp_path, *(f"{folder}/0.png" for folder in folders.split()))
    with pytest.raises(UserError, match=message):
        read(tmp_path)
    assert read(tmp_path, **cure).classes == classes


@pytest.mark.parametrize("folders", ["train_images test_images", "images_001 images_002", "images"])
def test_folders_of_unlabelled_images_are_refused(tmp_path, folders):
    photos(tmp_path, *(f"{folder}/0.png" for folder in folders.split()))
    with pytest.raises(UserError, match="have no labels"):
        read(tmp_path)


@pytest.mark.parametrize(("photo", "painted"), [("images/0", "masks/0"), ("0", "0_mask")])
def test_masks_within_a_class_are_no_photos(tmp_path, photo, painted):
    for pet in PETS:
        photos(tmp_path, f"{pet}/{photo}.png")
        mask(tmp_path / pet / f"{painted}.png")
    assert [Path(x).stem for x in read(tmp_path).split("all").images] == ["0", "0"]


@pytest.mark.parametrize("folders", ["scans ground_truth", "train/images train/labels"])
def test_a_folder_of_masks_is_no_class(tmp_path, folders):
    photos(tmp_path, f"{folders.split()[0]}/0.png")
    mask(tmp_path / folders.split()[1] / "0.png")
    with pytest.raises(UserError, match="--config=segment"):
        read(tmp_path)


def test_a_link_to_a_missing_disk_is_refused_until_it_is_back(tmp_path):
    photos(tmp_path, "data/cats/0.png", "data/dogs/0.png")
    (tmp_path / "data/fox").symlink_to(tmp_path / "disk/fox")
    with pytest.raises(UserError, match="Is its disk mounted"):
        read(tmp_path / "data")
    photos(tmp_path, "disk/fox/0.png")
    assert read(tmp_path / "data").classes == (*PETS, "fox")


def test_an_unknown_format_is_named(tmp_path):
    for name in ("all/a/0.dcm", "all/b/0.dcm", "some/c/0.CR2", "set.parquet"):
        table(tmp_path / name, "x")
    photos(tmp_path, "some/a/0.png", "some/b/0.png")
    for name, kind in {"all": "DICOM", "some": "camera raw", "set.parquet": "Parquet"}.items():
        with pytest.raises(UserError, match=kind):
            read(tmp_path / name)


@pytest.mark.parametrize("base", [".", "pets"])
def test_a_zip_of_class_folders_reads_as_its_folder(tmp_path, base):
    photos(tmp_path / "all" / base, "cats/0.png", "chèvres/0.png")
    archive = shutil.make_archive(tmp_path / "download", "zip", tmp_path / "all", base)
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr("../../outside.txt", "x")
    assert read(archive).classes == ("cats", "chèvres")
    assert not [*Path(read(archive).name).parent.parent.parent.glob("outside.txt")]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,label", "./{0}/{1},{2}"),
        ("file,label", "images/{0}/{1},{2}"),
        ("file,label", "{3}/{0}/{1},{2}"),
        ("file,label", "{0}\\{1},{2}"),
        ("file,label", "{0}_{1},{2}"),
        ("file,label,set", "flat/{0}{1},{2},{0}"),
        ("file,label,Usage", "flat/{0}{1},{2},{0}ing"),
        ("file,label,is_test", "flat/{0}{1},{2},{4}"),
    ],
)
def test_a_tables_test_rows_are_kept_apart(tmp_path, header, row):
    rows = [(split, f"{n}.png", PETS[n % 2]) for split in ("train", "test") for n in range(4)][:6]
    lines = [row.format(*each, tmp_path, each[0] == "test") for each in rows]
    photos(tmp_path, *(line.split(",")[0].replace("\\", "/") for line in lines))
    assert sizes(read(file := table(tmp_path / "t.csv", header, *lines))) == dict(train=4, test=2)
    assert sizes(read(file, split="none")) == dict(all=6)


@pytest.fixture
def twelve(tmp_path):
    photos(tmp_path, *(f"{n}.png" for n in range(12)))

    def write(header, row, *more):
        cells = ((f"{n}.png", PETS[n % 2], "abc"[n % 3], n % 2, int(n % 5 > 0)) for n in range(12))
        return table(tmp_path / "t.csv", header, *(row.format(*each) for each in cells), *more)

    return write


@pytest.mark.parametrize(
    "header", ["file,species,site,night,ok", "file,label,category,x,y", "file,category,site,x,y"]
)
def test_rival_label_columns_are_listed(twelve, header):
    file, (_, first, second, *_) = twelve(header, "{},{},{},{},{}"), header.split(",")
    with pytest.raises(UserError, match=f"could be the label: {first}, {second}.*columns.label"):
        read(file)
    assert read(file, label=first.upper()).classes == PETS


def test_the_one_possible_label_is_found_by_its_contents(twelve):
    assert read(twelve("photo,kind,notes", "{},{},{}")).classes == PETS
    assert read(twelve("file,class_name,label", "{0},{1},{3}")).classes == ("0", "1")
    file = twelve("file,site,night,ok", "{0},{2},{3},{4}")
    assert (
        read(file, label="flags").classes == read(file, label="ok,night").classes == ("night", "ok")
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0.png,dogs", "another label than an earlier row"),
        ("extra.png,Cats", "'Cats' and 'cats' .* look like one"),
        ("extra.png,#N/A", "line 14 has the spreadsheet's error #N/A"),
        ("extra.png,nan", "marks a missing value"),
    ],
)
def test_a_row_that_would_make_a_false_class_is_refused(twelve, tmp_path, row, message):
    photos(tmp_path, "extra.png")
    with pytest.raises(UserError, match=message):
        read(twelve("file,label", "{},{}", row))


@pytest.mark.parametrize("last", ["Total,6", "Average,0.5", ",6", "Итого,6"])
def test_a_totals_row_is_no_example(twelve, last):
    data = read(twelve("file,label", "{0},{3}", last))
    assert (data.classes, sizes(data)) == (("0", "1"), {"all": 12})


def test_kaggles_layout(tmp_path):
    photos(tmp_path, *(f"{x}_images/{n}.jpg" for x in ("train", "test") for n in range(4)))
    table(tmp_path / "train.csv", "id_code,diagnosis", *(f"{n},{n % 2}" for n in range(4)))
    table(tmp_path / "test.csv", "id_code", "0", "1")
    table(tmp_path / "sample_submission.csv", "id_code,diagnosis", "0,0", "1,0")
    data = read(tmp_path)
    assert (data.classes, sizes(data)) == (("0", "1"), {"train": 4})
    assert {Path(x).parent.name for x in data.split("train").images} == {"train_images"}


def test_roboflows_table_in_each_split(tmp_path):
    for split in ("train", "valid"):
        photos(tmp_path / split, "a.jpg", "b.jpg")
        table(
            tmp_path / split / "_classes.csv", "filename, cats, dogs", "a.jpg, 1, 0", "b.jpg, 1, 1"
        )
    data = read(tmp_path)
    assert (data.classes, data.multi_label, sizes(data)) == (PETS, True, {"train": 2, "val": 2})


@pytest.mark.parametrize("name", ["labels.csv", "sightings.csv"])
@pytest.mark.parametrize(
    "text",
    [
        'file,label\n"north/0.png,a',
        "file,a,b\n" + "north/0.png,x,y\nsouth/0.png,x,z\nnorth/1.png,w,z\n" * 4,
    ],
)
def test_a_table_is_never_passed_over_for_the_folders(tmp_path, name, text):
    photos(tmp_path, "north/0.png", "north/1.png", "south/0.png")
    table(tmp_path / name, text)
    with pytest.raises(UserError, match=name):
        read(tmp_path)
    assert read(tmp_path, label="folder1").classes == ("north", "south")


def test_a_table_that_repeats_the_folders_or_has_no_label_changes_nothing(tmp_path):
    photos(tmp_path, "cats/0.png", "dogs/0.png")
    table(tmp_path / "index.csv", "path,label", "cats/0.png,0", "dogs/0.png,1")
    table(tmp_path / "credits.tsv", "file\tphotographer", "cats/0.png\tA", "dogs/0.png\tA")
    assert read(tmp_path).classes == PETS


def test_excels_files(tmp_path):
    photos(tmp_path, "1.png", "2.png")
    file = table(tmp_path / "a.csv", "file;label\r", "1.png;piña\r", "2.png;€ 5", encoding="cp1252")
    book = openpyxl.Workbook()
    for row in (["My photos"], [], ["Id", "Label"], [1, "piña"], [2, "€ 5"]):
        book.active.append(row)
    book.create_sheet("Notes").append(["Checked in May"])
    book.save(tmp_path / "a.xlsx")
    assert read(file).classes == read(tmp_path / "a.xlsx").classes == ("piña", "€ 5")
    book.active["B5"] = "#REF!"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match="line 5"):
        read(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    "data", ["a.png,кошка".encode("cp1251"), "a.png,Mädchen\n".encode() + b"b.png,caf\xe9"]
)
def test_another_or_a_mixed_encoding_is_not_taken_for_windows_1252(tmp_path, data):
    (tmp_path / "t.csv").write_bytes(data)
    with pytest.raises(UserError, match="Save it as UTF-8"):
        read(tmp_path / "t.csv")


def test_columns_are_refused_where_there_are_none(tmp_path):
    photos(tmp_path, "cats/0.png", "dogs/0.png")
    for name in (tmp_path, "digits"):
        with pytest.raises(UserError, match=r"columns\.group"):
            read(name, group="patient")


def test_no_message_holds_a_names_escape_codes(tmp_path, capsys):
    write_image(tmp_path / "cats" / "0.png")
    (tmp_path / "\x1b[2Jempty").mkdir()
    read(tmp_path)
    log.warning("\x1b]0;title\x07")
    with pytest.raises(UserError) as error:
        read(tmp_path / "\x1b[31m")
    shown = capsys.readouterr().err + str(error.value)
    assert "\x1b" not in shown and "\\x1b[2Jempty" in shown


def test_only_new_or_changed_files_are_read_again(tmp_path, monkeypatch):
    from vit_jax.data import cache, identities

    monkeypatch.setattr(cache, "CLOCK_STEP_NS", 0)
    monkeypatch.setattr(identities, "_CACHED_FROM", 1)
    files, read_once = (
        [str(x) for x in photos(tmp_path, "a.png", "b.png", "c.png")],
        identities._read,
    )
    first, opened = identities.of_files(files[:2]), []
    monkeypatch.setattr(identities, "_read", lambda file: opened.append(file) or read_once(file))
    times = os.stat(files[1])
    time.sleep(0.02)
    shutil.copyfile(files[0], files[1])
    os.utime(files[1], ns=(times.st_atime_ns, times.st_mtime_ns))
    second = identities.of_files(files)
    assert opened == files[1:] and second[0] == second[1] == first[0] != first[1]
