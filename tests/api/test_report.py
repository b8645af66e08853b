import csv
import re
import shutil

import numpy as np
import pytest
from bert_helpers import random_bert, write_table
from bs4 import BeautifulSoup
from helpers import SMALL, random_net, snapshot, write_image
from mask_helpers import write_scenes
from sklearn.metrics import confusion_matrix

import vit_jax
from seq2seq.data.targets import Targets
from seq2seq.tasks.translation.scoring import add_sentences
from vit_jax.main import main
from vit_jax.tasks.common import class_report

HOSTILE = '=cmd|"<script>x'


def read(folder):
    with (folder / "predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        return BeautifulSoup((folder / "index.html").read_bytes(), "html.parser"), [
            *csv.DictReader(file)
        ]


def table_after(page, heading):
    rows = page.find("h2", string=heading).find_next("table").find_all("tr")
    return [[cell.text for cell in row.find_all("td")] for row in rows[1:]]


def test_the_report_agrees_with_the_scores_and_shows_the_wrong_label(trained, colours, tmp_path):
    shutil.copytree(colours / "test", data := tmp_path / "data/test")
    write_image(wrong := data / "green" / f"{HOSTILE}.png", "red", seed=77)
    net, out = vit_jax.load(trained), tmp_path / "report"
    result = vit_jax.evaluate(net, data.parent, report=out)
    assert (
        result == pytest.approx(vit_jax.evaluate(net, data.parent)) and result["accuracy"] == 7 / 8
    )
    page, rows = read(out)
    for row, predicted in zip(rows, net.predict([row["file"] for row in rows]), strict=True):
        assert row["prediction"] == predicted["top"][0]["label"]
        assert float(row["probability"]) == pytest.approx(predicted["top"][0]["probability"], 1e-4)
    assert [row["file"] for row in rows if row["correct"] == "0"] == [str(wrong)]
    (figure,) = page.find_all("figure")
    assert str(wrong) in figure.text and figure.img and not page.find_all("script")
    assert table_after(page, "Confusion matrix") == [["green", "3", "1"], ["red", "0", "4"]]
    assert table_after(page, "Scores by class")[0][:4] == ["green", "1", "4", "75.0%"]
    assert all(image["src"].startswith("data:") for image in page.find_all("img"))
    before = snapshot(out)
    assert main(["evaluate", str(trained), f"--dataset={data.parent}", f"--report={out}"]) == 2
    assert snapshot(out) == before


@pytest.mark.parametrize("classes", [12, 1000])
def test_the_confusions_are_scikit_learns_for_few_and_for_many_classes(classes):
    rng, findings = np.random.default_rng(0), vit_jax.Findings()
    labels, guesses = rng.integers(classes, size=(2, 3000))
    guesses[labels == 5] = 7
    inputs = class_report.Inputs(lambda n: {"text": f"number {n}"})
    names = [f"a long name {n}" for n in range(classes)]
    class_report.add_classes(findings, names, inputs, labels, guesses, rng.random(3000))
    page = BeautifulSoup(findings.page.to_bytes(), "html.parser")
    shown, expected = table_after(page, "Confusion matrix"), confusion_matrix(labels, guesses)
    if classes == 12:
        assert [[*map(int, row[1:])] for row in shown] == expected.tolist()
    else:
        assert shown[0] == [names[5], names[7], str(np.sum(labels == 5)), "100%"]
    assert len(findings.page.to_bytes()) < 500_000 and len(findings.rows) == 3000


def test_the_calibration_error_weighs_each_bins_gap():
    confidence, right = np.array([0.95, 0.95, 1.0, 0.55]), np.array([1, 0, 1, 1])
    assert class_report.calibration(confidence, right)[0] == pytest.approx((0.9 + 0.45) / 4)


def test_several_labels_are_listed():
    findings, inputs = vit_jax.Findings(), class_report.Inputs(lambda n: {"file": n})
    labels, chances = np.array([[1, 1], [0, 1]]), np.array([[0.9, 0.8], [0.7, 0.1]])
    class_report.add_tags(findings, ["a", "b"], inputs, labels, chances)
    assert findings.rows == [
        dict(file=0, label="a; b", prediction="a; b", correct=1),
        dict(file=1, label="b", prediction="a", correct=0),
    ]


def test_a_segmenter_shows_its_worst_images_first(tmp_path):
    write_scenes(tmp_path / "data", [(20, 28)] * 3)
    net = random_net("setr_naive_vit", **SMALL, decoder_width=4)
    vit_jax.evaluate(net, tmp_path / "data", report=tmp_path / "report")
    page, rows = read(tmp_path / "report")
    order = sorted(rows, key=lambda row: float(row["pixel_accuracy"]))
    assert [x.find_all("div")[1].text for x in page.find_all("figure")] == [
        x["file"] for x in order
    ]
    assert len(rows) == 3


@pytest.mark.parametrize("targets", [Targets(("0", "1")), Targets((), 2.0, 3.0)])
def test_a_berts_rows_keep_their_order_and_their_text(targets, tmp_path):
    net, texts = random_bert(targets), ["ant bee", "=red", "cow " * 9, "-dog"]
    data = write_table(tmp_path / "a.tsv", ("text", "label"), zip(texts, [0, 1, 1, 0], strict=True))
    vit_jax.evaluate(net, data, report=tmp_path / "report")
    rows = read(tmp_path / "report")[1]
    assert [row["text"].strip() for row in rows] == ["ant bee", "'=red", texts[2].strip(), "'-dog"]
    assert [float(row["label"]) for row in rows] == pytest.approx([0, 1, 1, 0], abs=1e-5)
    expected = [x[0]["probability"] if targets.classes else x for x in net.classify(texts)]
    column = "probability" if targets.classes else "prediction"
    assert [float(row[column]) for row in rows] == pytest.approx(expected, 1e-3)


def test_a_translator_shows_its_worst_sentences_as_text():
    findings = vit_jax.Findings()
    add_sentences(findings, ["a", HOSTILE], ["ein Hund", "-1.5"], ["ein Hund", "@nichts"])
    page = BeautifulSoup(findings.page.to_bytes(), "html.parser")
    assert [row[::3] for row in table_after(page, "The worst sentences")] == [
        [HOSTILE, "0.0"],
        ["a", "100.0"],
    ]
    assert re.search(r"\n\"'=cmd.*,-1\.5,'@nichts,0", findings.to_csv().decode())
