import json
import logging

import numpy as np
import pytest
from bert_helpers import vocabulary, write_table
from hypothesis import given
from hypothesis import strategies as st
from tfds_helpers import prepare

from seq2seq.data import buckets
from seq2seq.data.labelled import Labelled, LabelledSet
from seq2seq.data.pairs import Pairs
from seq2seq.data.rows import Rows
from seq2seq.data.targets import Targets
from seq2seq.tasks.bert.scoring import metric_of, scores
from vit_jax import UserError
from vit_jax.data.columns import Columns

ROWS = [('"Fine, he said', "good"), ("no; never", "bad"), ('a 5" nail', "good")]
CSV = 'Text,Label\n"""Fine, he said",good\nno; never,bad\n"a 5"" nail",good\n'
TSV = "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)


def labelled(labels, texts=None):
    texts = texts or [str(n) for n in range(len(labels))]
    return Labelled("the data", Pairs(texts, [""] * len(texts)), labels, False)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("train.tsv", TSV.encode()),
        ("Train.TSV", ("Reviews\t\n\n" + TSV).replace("\n", "\r\n").encode("utf-16")),
        ("train.csv", CSV.encode("utf-8-sig")),
        ("train.tsv", CSV.encode()),
        ("train.csv", b'review;class\n"""Fine, he said";good\n"no; never";bad\n;\na 5" nail;good'),
        (
            "train.jsonl",
            "\n\n".join(json.dumps(dict(id=0, Text=a, label=b)) for a, b in ROWS).encode(),
        ),
    ],
)
def test_every_format_gives_the_same_and_a_stray_quote_swallows_no_row(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    found = LabelledSet(tmp_path).read("train")
    assert list(zip(found.texts.sources, found.labels, strict=True)) == ROWS
    assert not found.is_paired


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        (["Quality", "#1 ID", "#2 ID", "#1 String", "#2 String"], ()),
        (["is_duplicate", "qid1", "qid2", "question1", "question2"], ()),
        (["gold_label", "label1", "genre", "sentence1", "sentence2"], ()),
        (["label", "index", "idx", "question", "sentence"], ()),
        (
            ["stars", "text", "label", "Title", "body"],
            (("title", "Body"), Columns({"label": "stars"})),
        ),
        (None, ((4, 5), Columns({"label": "1"}))),
    ],
)
def test_glues_own_columns_are_found_and_others_can_be_named(tmp_path, header, columns):
    row = [1, 7, 8, "first", "second"]
    file = write_table(tmp_path / "a.tsv", header or row, [row] if header else [])
    found = LabelledSet(file, *columns).read("train")
    assert (*found.texts.interleaved(), *found.labels) == ("first", "second", "1")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.tsv",
            "review\tstars\nx\t1\n",
            "no column for the text. Its columns are: review, stars",
        ),
        ("a.csv", "a,b,label\nx,y,1\n", "no column for the text. Its columns are: a, b, label"),
        ("a.jsonl", '{"body": "x", "stars": 1}', "columns are: body, stars"),
        ("a.tsv", "", "is empty"),
        ("a.tsv", "text\tlabel\n", "no rows"),
        ("a.tsv", "text\tlabel\nx\t1\ny\n", "line 3 has no label"),
        ("a.tsv", "text\tlabel\nx\t \n", "line 2 has no label"),
        ("a.tsv", "text\tlabel\tLabel\nx\t1\t2\n", "several columns"),
        ("a.csv", "text,label\nyes, but,1\n", "line 2 has 3 cell"),
        ("a.csv", 'text,label\n"x,1\ny,0\n', "line 2.*quote left open"),
        ("a.jsonl", '{"text": "x", "label": 1}\n[1]', "line 2 is not one JSON object"),
        ("a.jsonl", '{"text": "x", "label": 1}\n{"text": null}', "line 2 has no value"),
    ],
)
def test_a_bad_table_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message) as error:
        LabelledSet(tmp_path / name).read("train")
    assert name in str(error.value)


@given(st.sampled_from([("a.tsv", TSV), ("a.csv", CSV)]), st.text('ab1\t\n\r",;{}\0', max_size=30))
def test_any_rest_of_a_table_keeps_its_first_rows_or_gives_a_clear_error(
    tmp_path_factory, start, rest
):
    (file := tmp_path_factory.mktemp("table") / start[0]).write_text(start[1] + rest)
    try:
        found = LabelledSet(file).read("train")
    except UserError as error:
        assert str(file) in str(error)
    else:
        assert list(zip(found.texts.sources, found.labels, strict=True))[:3] == ROWS


def test_glue_from_tfds(tmp_path):
    def features(kinds):
        label = kinds.ClassLabel(names=["not_equivalent", "equivalent"])
        texts = dict(sentence1=kinds.Text(), sentence2=kinds.Text())
        return kinds.FeaturesDict(dict(texts, label=label, idx=np.int32))

    rows = [dict(sentence1=f"a{n}", sentence2=f"b{n}", label=n, idx=n) for n in range(2)]
    splits = dict(train=rows, validation_matched=rows, test=[rows[0] | {"label": -1}])
    prepare(tmp_path, "glue", features, splits, config="mrpc")
    data = LabelledSet("tfds:glue/mrpc", tfds_data_dir=tmp_path)
    found = data.read(data.validation_split())
    targets = Targets.of(found, data.classes, None)
    examples = zip(found.texts.sources, found.texts.targets, targets.encode(found), strict=True)
    assert sorted(examples) == [("a0", "b0", 0), ("a1", "b1", 1)]
    with pytest.raises(UserError, match="withheld"):
        data.read("test")


@pytest.mark.parametrize(
    ("labels", "classes", "encoded"),
    [
        (["10", "2", "2.0"], ("2", "10"), [1, 0, 0]),
        (["positive", "negative"], ("negative", "positive"), [1, 0]),
        (["duplicate", "not_duplicate"], ("not_duplicate", "duplicate"), [1, 0]),
        (["1.5", "3,5"], (), [-1, 1]),
    ],
)
def test_labels_are_words_or_numbers(labels, classes, encoded):
    targets = Targets.of(labelled(labels), (), None)
    assert (targets.classes, targets.encode(labelled(labels)).tolist()) == (classes, encoded)


def test_labels_that_do_not_fit():
    for call, message in [
        (lambda: Targets.of(labelled(["a", "a"]), (), None), "only the label 'a'"),
        (lambda: Targets.of(labelled(["ok", "no", "OK."]), (), None), "look like one"),
        (lambda: Targets.of(labelled(["1", "nan"]), (), True), "'nan' .* not a number"),
        (lambda: Targets.of(labelled(["0.5", "2", "n/a"]), (), None), "'n/a' .* not a number"),
        (lambda: Targets.of(labelled(list(map(str, range(200)))), (), None), "regression=true"),
        (lambda: Targets(("bad", "good")).encode(labelled(["good", "fine"])), "model's: fine"),
        (lambda: Targets(("1", "2")).encode(labelled(["0"])), "model's: 0"),
    ]:
        with pytest.raises(UserError, match=message):
            call()


def test_truncation_is_counted_and_buckets_keep_padding_low(caplog):
    counts = np.random.default_rng(0).lognormal(2, 0.8, 1000).astype(int)
    data = labelled(["0"] * 1000, ["ant " * count for count in counts])
    with caplog.at_level(logging.WARNING, "vit_jax"):
        rows = Rows.encode(data, counts, vocabulary(), 40)
    assert f"Truncated {(counts > 38).sum()} of the 1,000 examples" in caplog.text
    assert f"{(counts == 0).sum()} of the 1,000 examples in the data have an empty" in caplog.text
    groups = buckets.into_buckets(rows, "examples")
    found = [group[n] for group in groups for n in range(len(group))]
    assert all((row["ids"] == 5).sum() == min(row["label"], 38) for row in found)
    assert len(found) == 1000 and len(groups) < 8
    assert np.mean(np.concatenate([row["ids"] for row in found]) == 0) < 0.2


def test_each_glue_task_has_its_metric():
    tasks = dict(cola="matthews", mrpc="f1", qqp="f1", sst2="accuracy", mnli="accuracy")
    assert {task: metric_of(f"tfds:glue/{task}", Targets("ab")) for task in tasks} == tasks
    assert metric_of("tfds:glue/cola:2.0.0", Targets("ab")) == "matthews"
    assert metric_of("glue_data/CoLA/", Targets("ab")) == "matthews"
    assert metric_of("tfds:glue/stsb", Targets()) == "spearman"
    # Two true positives, a false one, two missed, and three true negatives.
    guesses, labels = [1, 1, 1, 0, 0, 0, 0, 0], np.array([1, 1, 0, 1, 1, 0, 0, 0])
    expected = dict(accuracy=5 / 8, f1=4 / 7, matthews=4 / 240**0.5)
    assert scores(np.eye(2)[guesses], labels) == pytest.approx(expected)
    ranked = scores(np.array([[1.0], [2], [30], [4]]), np.array([1.0, 2, 3, 4]))
    assert ranked["spearman"] == pytest.approx(0.8) and ranked["pearson"] < 0.6
