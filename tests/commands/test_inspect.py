import json
import shutil

import numpy as np
import pytest
from helpers import photos
from PIL import Image

import seq2seq.main
from vit_jax.main import main


def inspect(program, capsys, *words):
    assert program(["inspect", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_it_counts_classes_copies_and_unreadable_files(tmp_path, capsys):
    data, page = tmp_path / "data", tmp_path / "report" / "index.html"
    first, *_ = photos(
        data, "train/<b>/0.png", "train/cat/0.png", "train/cat/1.png", "val/cat/0.png"
    )
    shutil.copy(first, first.with_stem("copy"))
    shutil.copy(first, data / "val/cat/1.png")
    (data / "train/cat/2.png").write_text("no image")
    found = inspect(main, capsys, data, f"--report={page.parent}")
    assert found["splits"] == {
        "train": dict(count=5, copies=1, shared=0, classes={"<b>": 2, "cat": 2}),
        "val": dict(count=2, copies=0, shared=1, classes={"cat": 2}),
    }
    assert len(found["unreadable"]) == 1 and "2.png" in found["unreadable"][0]
    text = page.read_text()
    assert text.count("<img") == 6 and "<b>" not in text and "&lt;b&gt;" in text
    assert main(["inspect", str(data), f"--report={page.parent}"]) == 0
    assert "1 also in train" in capsys.readouterr().out
    page.write_text("my own page")
    assert main(["inspect", str(data), f"--report={page.parent}"]) == 2
    assert page.read_text() == "my own page"


def test_it_takes_a_configs_fields_and_finds_masks(tmp_path, capsys):
    photos(tmp_path, "images/0.png", "images/1.png")
    (table := tmp_path / "t.csv").write_text("file,a,b\n0.png,x,y\n1.png,z,y")
    found = inspect(main, capsys, table, "--config.columns.label=a")
    assert (found["layout"], found["columns"]["label"], found["classes"]) == (
        "table",
        "a",
        ["x", "z"],
    )
    (tmp_path / "masks").mkdir()
    for n in range(2):
        Image.fromarray(np.uint8(255 * n * np.eye(14, 20))).save(tmp_path / "masks" / f"{n}.png")
    assert inspect(main, capsys, tmp_path)["splits"]["all"]["classes"] == {"0": 2, "1": 1}


@pytest.mark.parametrize(
    ("name", "text", "classes"),
    [
        ("a.tsv", "German\tEnglish\nJa\tYes\nJawohl\tyes\nNein\tNo", []),
        ("a.csv", "text,mood\nfine,up\nFine,up\nbad,down", ["down", "up"]),
        ("a.txt", "One two.\n\nOne two.\n\nThree four.", []),
    ],
)
def test_its_twin_tells_the_kinds_of_text_apart(tmp_path, capsys, name, text, classes):
    (tmp_path / name).write_text(text + "\n" + text.splitlines()[-1] * (name == "a.csv"))
    found = inspect(seq2seq.main.main, capsys, tmp_path / name, f"--report={tmp_path / 'report'}")
    assert found["classes"] == classes and found["splits"]["train"]["copies"] == 1 + bool(classes)
    assert (tmp_path / "report" / "index.html").read_text().count("<figure>") >= 3
