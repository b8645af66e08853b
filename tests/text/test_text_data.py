import gzip

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_helpers import toy_pairs, write_split

from seq2seq.data import buckets
from seq2seq.data.corpus import Corpus
from seq2seq.data.encoded import EncodedPairs
from seq2seq.data.pairs import Pairs
from seq2seq.data.vectors import read_vectors
from vit_jax import UserError
from vit_jax.core.tokens import END
from vit_jax.data.text.vocabulary import Vocabulary
from vit_jax.io.text_files import split_lines

ENGLISH = ["one\u2028two", 'a "quote', "form\ffeed\x85 and\rreturn", "last"]
GERMAN = ["eins zwei", "ein Zitat", "Größe", "zuletzt"]


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary.train(list(zip(*toy_pairs(50, 0), ("dog.", "Hund."), strict=True)), 200)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_nothing_shifts_the_alignment(tmp_path, newline, encoding):
    (tmp_path / "train.en.gz").write_bytes(gzip.compress(newline.join(ENGLISH).encode(encoding)))
    (tmp_path / "train.de").write_bytes("\n".join([*GERMAN, "", ""]).encode())
    rows = ["My corpus", "id\tDE\tEn", "", *map("1\t{}\t{}".format, GERMAN, ENGLISH)]
    (tmp_path / "dev.tsv").write_bytes(newline.join(rows).encode(encoding))
    (tmp_path / "news.2014.tsv").write_bytes(
        newline.join(map("{}\t{}".format, ENGLISH, GERMAN)).encode(encoding)
    )
    (tmp_path / "README.md").touch()
    corpus = Corpus(tmp_path, "en", "de")
    assert corpus.splits == ["val", "news.2014", "train"]
    assert all(corpus.read(split) == Pairs(ENGLISH, GERMAN) for split in corpus.splits)


def test_a_spreadsheets_quotes_are_undone_and_a_texts_own_are_kept(tmp_path):
    def read(text):
        (tmp_path / "pairs.tsv").write_text(text)
        return Corpus(tmp_path / "pairs.tsv", "en", "de").read("train").sources

    assert read('"a ""big"" hat"\tx\n"one, two"\ty\nplain\tz') == [
        'a "big" hat',
        "one, two",
        "plain",
    ]
    assert read('a "big" hat\tx\n"Stop!"\ty') == ['a "big" hat', '"Stop!"']


@given(st.lists(st.text(st.characters(exclude_characters="\n\r\ufeff"))), st.booleans())
def test_any_lines_are_read_back(lines, crlf):
    assert split_lines("".join(line + "\r" * crlf + "\n" for line in lines)) == lines


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.en": b"a\nb\nc\n", "train.de": b"a\nb\n"}, "train.en has 3 lines, .*de has 2"),
        ({"train.en": b"a\nb\n", "train.de": b"a\n\x81b\n"}, r"train.de is not UTF-8 .*line 2"),
        ({"train.en": b"a\n", "train.de": "a\n".encode("utf-16-le")}, "may be UTF-16"),
        ({"train.en": b"a\n", "train.de.gz": gzip.compress(b"a\n")[:-6]}, "Download it again"),
        ({"train.en": b"a\n", "train.fr": b"a\n"}, "language 'de', only train.en, train.fr"),
        ({"train.es": b"a\n"}, "no text in 'en' and 'de' .*train.es"),
        ({"test.tsv": b"a\tb\n"}, "Unknown split .* 'train'"),
        ({"train.en": b"", "train.de": b""}, "is empty"),
        ({"train.tsv": b"en\tfr\na\tb\n"}, "no column for the language 'de', only en, fr"),
        ({"train.tsv": b"a\tb\nc\td\te\n"}, "line 2 has 3 cell"),
        ({"train.tsv": b"a,b\n"}, "needs a header that names en and de"),
    ],
)
def test_bad_text_names_the_cause(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        Corpus(tmp_path, "en", "de").read("train")


def test_a_holdout_shares_no_sentence_with_the_rest(tmp_path):
    pairs = Corpus(write_split(tmp_path, "train", toy_pairs(900, 0)), "en", "de").read("train")
    rest, held = pairs.hold_out()
    assert len(rest) + len(held) == 900
    assert len(set(held.sources)) == len(set(pairs.sources)) // 20
    assert not set(held.sources) & set(rest.sources)


def test_text_survives_the_vocabulary():
    text = "5 m² \uff08Größe\uff09 ½"
    vocabulary = Vocabulary.train([[text], ["a"]], 50)
    messy = f" {text}\0".replace(" ", "\xa0\t").replace("ö", "o\u0308")
    assert vocabulary.decode(vocabulary.encode([messy])[0]) == text


def test_a_vocabulary_that_cannot_hold_the_alphabet_is_refused():
    with pytest.raises(UserError, match=r"vocab_size \(6\) is too small.* need 11"):
        Vocabulary.train([["abc"], ["def"]], 6)


def test_a_long_line_is_cut_between_sentences_or_words_and_loses_nothing(vocabulary):
    def cut(text):
        parts = vocabulary.cut(vocabulary.encode([text])[0], 6)
        assert all(len(part) <= 6 and part[-1] == END for part in parts)
        return [vocabulary.decode(part) for part in parts]

    assert cut("big dog. cat eats red big cat runs") == ["big dog.", "cat eats red big cat", "runs"]
    assert cut("dog. cat. big red dog") == ["dog.", "cat.", "big red dog"]
    assert cut("dog. cat.") == ["dog. cat."]
    assert "".join(cut("g" * 20)) == "g" * 20


def random_pairs(count, spread):
    """Lengths like those of real text; every id of a pair is its number, from 1."""
    rng = np.random.default_rng(0)
    typical = rng.lognormal(2.9, spread, (count, 1))
    lengths = (typical * rng.lognormal(0, 0.15, (count, 2))).clip(2, 128).astype(int)
    ids = np.arange(1, count + 1).repeat(lengths.sum(1))
    return EncodedPairs(ids, np.append(0, lengths.cumsum()), np.arange(count))


@pytest.mark.parametrize(("spread", "most"), [(0.3, 8), (0.6, 14)])
def test_few_shapes_leave_under_a_fifth_of_padding_and_every_pair_comes_equally_often(spread, most):
    pairs = random_pairs(2000, spread)
    groups = [pairs.take(members) for members in buckets.choose_buckets(pairs.lengths)]
    batches = list(buckets.bucketed_batches(groups, batch=10, seed=0)[:400])
    assert len({(each["source"].shape, each["target"].shape) for each in batches}) <= most
    tokens = np.concatenate([x.ravel() for each in batches for x in each.values()])
    assert (tokens == 0).mean() == pytest.approx(buckets.padding_share(groups), abs=0.005)
    assert (tokens == 0).mean() < 0.2
    seen = np.bincount(np.concatenate([each["source"][:, 0] for each in batches]))[1:]
    assert len(seen) == 2000
    assert (seen == 2).mean() > 0.9
    assert all((each["source"][:, 0] == each["target"][:, 0]).all() for each in batches)

    for seed in (0, 1):
        again = buckets.bucketed_batches(groups, batch=10, seed=seed)[321]
        assert np.array_equal(again["source"], batches[321]["source"]) == (seed == 0)


@pytest.mark.parametrize("header", ["", "4 2\n"])
def test_word_vectors_in_both_text_formats(tmp_path, vocabulary, header):
    (tmp_path / "en.txt").write_text(f"{header}zebra 0 0\ndog 1 2 \ndog house 9 9\nhund 3 4\n")
    (tmp_path / "de.vec.gz").write_bytes(gzip.compress("läuft 5 6\r\ndog 7 8\r\n".encode()))
    found = read_vectors([tmp_path / "en.txt", tmp_path / "de.vec.gz"], vocabulary, 2)
    by_word = {vocabulary.decode([index]): x.tolist() for index, x in found.items()}
    assert by_word == {"dog": [1, 2], "Hund": [3, 4], "läuft": [5, 6]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"zebra 1 2 3\n", "line 1 has 3 numbers, but model.width is 2"),
        (b"cat 1 2\ndog 1 x\n", "line 2 holds something other than finite numbers"),
        (b"2 2\ndog \x80\xff\x00\x3f", "text format"),
        (b"zebra 1 2\n", "No word of the vocabulary"),
    ],
)
def test_bad_word_vectors_name_the_cause(tmp_path, vocabulary, content, message):
    (tmp_path / "vectors.txt").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_vectors([str(tmp_path / "vectors.txt")], vocabulary, 2)
