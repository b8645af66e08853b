"""Text as people really have it."""

import tracemalloc

import pytest

from seq2seq.data.corpus import Corpus
from seq2seq.data.labelled import LabelledSet
from seq2seq.data.targets import Targets
from seq2seq.tasks.translation.scoring import score
from vit_jax import UserError
from vit_jax.data.columns import Columns

CREDIT = "CC-BY 2.0 (France) Attribution: tatoeba.org #1"
TMX = """<?xml version="1.0" encoding="UTF-8"?><tmx><body>
<tu><tuv xml:lang="de-DE"><seg>Ein <bpt>&lt;b></bpt>Mädchen</seg></tuv>
<tuv xml:lang="EN-US"><seg>A <hi>girl</hi></seg></tuv></tu>
<tu><tuv xml:lang="en"><seg>Alone</seg></tuv></tu></body></tmx>"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


@pytest.mark.parametrize("languages", [("en", "de"), ("de", "en")])
@pytest.mark.parametrize(
    "files",
    [
        {"train.tsv": "German\tEnglish\nEin Mädchen\tA girl"},
        {"train.csv": "Deutsch;Englisch;Quelle\nEin Mädchen;A girl;x".encode("cp1252")},
        {"train.tsv": "id\tdeu_text\tEnglish sentence\n1\tEin Mädchen\tA girl"},
        {"deu.txt": f"A girl\tEin Mädchen\t{CREDIT}\n", "_about.txt": "About"},
        {"Sentence pairs in German-English.tsv": "77\tEin Mädchen\t1276\tA girl"},
        {"train.de-en.en": "A girl", "train.de-en.de": "Ein Mädchen", "train.fr-en.en": "Other"},
        {
            "train.tags.de-en.en": "<url>x</url>\nA girl",
            "train.tags.de-en.de": "<url>x</url>\nEin Mädchen",
        },
        {"memory.tmx": TMX},
        {"train.jsonl": '{"translation": {"de": "Ein Mädchen", "en": "A girl"}}'},
    ],
)
def test_each_side_is_in_its_language(tmp_path, files, languages):
    pairs, texts = (
        Corpus(write(tmp_path, files), *languages).read("train"),
        dict(en="A girl", de="Ein Mädchen"),
    )
    assert [list(pairs.sources), list(pairs.targets)] == [[texts[each]] for each in languages]


@pytest.mark.parametrize(
    ("text", "message", "given"),
    [
        ("French\tEnglish\nUn\tOne", "no column for the language 'de'", ("english", "french")),
        ("Eins\tOne\tUn\nZwei\tTwo\tDeux", "3 column.s. of text", ("2", "3")),
    ],
)
def test_unclear_sides_are_refused_until_they_are_named(tmp_path, text, message, given):
    with pytest.raises(UserError, match=message):
        Corpus(write(tmp_path, {"train.tsv": text}), "en", "de")
    columns = Columns(dict(zip(("source", "target"), given, strict=True)))
    pairs = Corpus(tmp_path, "en", "de", None, columns).read("train")
    assert (pairs.sources[0], pairs.targets[0]) == ("One", "Un")


def test_a_tables_test_rows_are_kept_apart(tmp_path):
    rows = "a,x,Train\nb,y,train\nc,x,test"
    write(tmp_path, {"pairs.csv": f"en,de,part\n{rows}", "texts.csv": f"text,label,subset\n{rows}"})
    for data in (Corpus(tmp_path / "pairs.csv", "en", "de"), LabelledSet(tmp_path / "texts.csv")):
        assert {name: len(data.read(name)) for name in data.splits} == dict(train=2, test=1)


def test_rival_label_columns_are_listed(tmp_path):
    rows = "".join(f"review {n},{('up', 'down')[n % 2]},0.9{n % 10}\n" for n in range(40))
    file = write(tmp_path, {"a.csv": "text,sentiment,score\n" + rows}) / "a.csv"
    with pytest.raises(UserError, match="could be the label: sentiment, score"):
        LabelledSet(file)
    assert set(LabelledSet(file, (), Columns({"label": "sentiment"})).read("train").labels) == {
        "up",
        "down",
    }


@pytest.mark.parametrize("last", ["Total,300", "Average,3.25", ",300", "Total,300\nMean,3"])
def test_a_totals_row_is_no_example(tmp_path, last):
    rows = "".join(f"review {n},{1 + n % 5}\n" for n in range(100))
    data = LabelledSet(write(tmp_path, {"train.csv": f"text,label\n{rows}{last}"})).read("train")
    assert (len(data), Targets.of(data, (), None).classes) == (100, tuple("12345"))


@pytest.mark.parametrize(
    ("label", "message"), [("about 2", "numbers but one"), ("\uff12", "look like one")]
)
def test_a_stray_label_among_numbers_is_refused(tmp_path, label, message):
    write(tmp_path, {"train.csv": f"text,label\na,1\nb,2\nc,{label}\nd,1"})
    with pytest.raises(UserError, match=message):
        Targets.of(LabelledSet(tmp_path).read("train"), (), None)


def test_an_edited_table_holds_out_and_scores_nothing_that_was_trained_on(tmp_path):
    def read(rows):
        lines = (f"{text},{label},u{n // 5}" for n, text, label in rows)
        write(tmp_path, {"train.csv": "\n".join(["text,label,user", *lines])})
        return LabelledSet(tmp_path, (), Columns({"group": "user"})).read("train")

    train, held = read((n, f"review {n}", n % 2) for n in range(200)).hold_out()
    assert len(held) == 20 and len(held.apart_from(train, train.remembered())) == 20
    memory = train.remembered() | held.remembered().as_held()
    edited = read((n, f"Review  {n}", n % 3) for n in reversed(range(300)))
    assert len(edited.unseen(memory)) == 120
    again = edited.hold_out(memory)[1]
    assert len(again) == len(again.unseen(memory)) == 30


def test_a_long_quoted_cell_takes_a_few_times_its_size(tmp_path):
    write(tmp_path, {"train.tsv": 'en\tde\n"' + "a b " * 250_000 + '"\tx\n'})
    tracemalloc.start()
    assert len(Corpus(tmp_path, "en", "de").read("train").sources[0]) == 10**6
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25 * 10**6


@pytest.mark.parametrize(
    "first", [0x0F40, 0x1A20, 0xA984, 0x1B05, 0xFF71, 0x20000, 0x17000, 0x1800]
)
def test_a_perfect_translation_scores_100_in_any_script_without_spaces(first):
    letters = [chr(first + 32 * (first == 0x1800) + n) for n in range(8)]
    lines = ["".join(letters[n:] + letters[:n]) for n in range(8)]
    assert score(lines, lines)["bleu"] == pytest.approx(100)
