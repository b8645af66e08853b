"""From plain text to BERT's pretraining examples."""

import gzip
import tracemalloc

import numpy as np
import pytest
from bert_helpers import PIECES, vocabulary, write_topics
from helpers import run_python
from hypothesis import given
from hypothesis import strategies as st

from seq2seq.data.documents import Documents
from seq2seq.data.masking import MaskedPairs, Masking
from seq2seq.data.plain_text import PlainText, find_splits
from vit_jax import UserError
from vit_jax.data.loader import training_batches
from vit_jax.data.text.wordpiece import SPECIALS, WordPiece, fit

LARGE = WordPiece.of_pieces([*SPECIALS, *map(str, range(5, 3000))], "")


def counting(sizes, sentence):
    """Documents whose ids count up from 5, so that each tells its place."""
    bounds = np.cumsum([0, *sizes])
    starts = np.union1d(bounds, np.arange(0, bounds[-1], sentence))
    return Documents(np.arange(5, 5 + bounds[-1]), starts, bounds, np.uint64(bounds[1:]) << 32)


@pytest.mark.parametrize("whole_words", [False, True])
def test_15_percent_are_chosen_split_80_10_10_and_never_special(whole_words):
    rng, masking, rows = np.random.default_rng(0), Masking(whole_words=whole_words), []
    for _ in range(3000):
        sides = [rng.integers(5, 3000, rng.integers(1, 30)) for _ in range(2)]
        sides[0][0] = LARGE.unknown
        ids = LARGE.pack(sides, 64)["ids"]
        row = masking(ids, LARGE, rng)
        chosen = np.isin(np.arange(64), places := row["positions"][row["chosen"]])
        assert np.array_equal(row["targets"][row["chosen"]], ids[places])
        assert chosen.sum() == len(places)
        rows.append((ids, row["ids"], chosen))
    ids, shown, chosen = (np.array(each) for each in zip(*rows, strict=True))
    chosen = chosen.astype(bool)
    assert (ids[chosen] >= 5).all() and (ids == shown)[~chosen].all()
    assert chosen.sum() / (ids >= 5).sum() == pytest.approx(0.15, abs=0.002)
    hidden, kept = shown[chosen] == LARGE.mask, (shown == ids)[chosen]
    shares = [hidden.mean(), (~hidden & ~kept).mean(), kept.mean()]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.01)
    assert (shown[chosen][~hidden] >= 5).all()


def test_whole_words_are_chosen_together():
    pieces, rng, seen = vocabulary(), np.random.default_rng(0), set()
    ids = pieces.pack(pieces.encode(["ants bee cowsy dog " * 3]), 24)["ids"]
    words = np.cumsum(~pieces.goes_on[ids])
    for _ in range(100):
        row = Masking(whole_words=True)(ids, pieces, rng)
        places = row["positions"][row["chosen"]]
        assert set(np.flatnonzero(np.isin(words, words[places]))) == set(places)
        seen |= set(places)
    assert seen == set(range(1, 22))


@pytest.mark.parametrize("sentence", [7, 10_000])
def test_half_the_pairs_are_random_and_from_another_document(sentence):
    documents = counting([300, 2, 45, 900, 13, 700], sentence)
    pairs = MaskedPairs(documents, LARGE, 32, Masking(short_share=0.1))
    batch = training_batches(pairs, pairs.draw, batch=3000, seed=0)[0]
    assert batch["is_random"].mean() == pytest.approx(0.5, abs=0.03)
    np.put_along_axis(ids := batch["ids"], batch["positions"], batch["targets"], 1)
    for row, segments, is_random in zip(ids, batch["segments"], batch["is_random"], strict=True):
        one, other = (row[(segments == n) & (row >= 5)] - 5 for n in (0, 1))
        homes = [set(np.searchsorted(documents.bounds, each, "right")) for each in (one, other)]
        assert list(map(len, homes)) == [1, 1] and (homes[0] != homes[1]) == is_random
        assert (np.diff(np.append(one, [] if is_random else other)) == 1).all()
    assert len(np.unique(ids)) > 0.97 * documents.tokens
    lengths = [(ids[batch["is_random"] == n] > 0).sum(1).mean() for n in (0, 1)]
    assert lengths[0] == pytest.approx(lengths[1], abs=0.5)  # Or the length would give it away.


def test_masks_are_drawn_afresh_from_seed_and_step():
    pairs = MaskedPairs(counting([20, 20], 5), LARGE, 64)

    def positions(seed, step):
        return training_batches(pairs, pairs.draw, batch=8, seed=seed)[step]["positions"].tobytes()

    assert positions(0, 3) == positions(0, 3)
    assert len({positions(0, 3), positions(0, 4), positions(1, 3)}) == 3


def test_documents_that_were_trained_on_are_left_out():
    documents = counting([6, 4, 5], 4)
    unseen = documents.unseen(documents.take(np.array([False, True, False])).remembered())
    assert unseen.ids.tolist() == [*range(5, 11), *range(15, 20)]
    assert (unseen.bounds.tolist(), unseen.sentences.tolist()) == ([0, 6, 11], [0, 4, 6, 8, 11])


def test_a_holdout_shares_no_token_with_the_rest():
    rest, held = counting([50] * 50, 5).hold_out()
    pairs = [MaskedPairs(each, LARGE, 16) for each in (rest, held)]
    seen = [np.concatenate([each.fixed(n)["targets"] for n in range(len(each))]) for each in pairs]
    assert seen[0].max() < 2405 <= seen[1][seen[1] >= 5].min()


@given(st.integers(0, 30), st.integers(0, 30), st.integers(5, 40))
def test_a_pair_is_cut_from_its_longer_side(one, other, length):
    counts = [one, other]
    while sum(counts) > length - 3:
        counts[counts[0] <= counts[1]] -= 1
    assert fit([one, other], length - 3) == counts


@pytest.mark.parametrize(
    "data",
    [
        b"Ant bee. Cow!\ndog\n\n\nred .  green",
        "Ant bee. Cow!\r\ndog\r\n \r\nred . green\r\n".encode("utf-16"),
        gzip.compress("Ant bee.\nCow!\ndog\n\nred .\ngreen\n".encode("utf-8-sig"), mtime=0),
        b" \n = A = \n \n Ant bee. Cow!\n \n = = B = = \n \n dog \n = C = \n red . green \n",
    ],
)
def test_documents_and_sentences_as_people_have_them(tmp_path, data):
    (tmp_path / "a.txt").write_bytes(data)
    documents = Documents.encode(find_splits(tmp_path)["train"], vocabulary())
    pieces = " ".join(PIECES[n] for n in documents.ids)
    assert pieces == "ant bee . cow [UNK] dog red . green"
    assert documents.sentences.tolist() == [0, 3, 5, 6, 8, 9]
    assert documents.bounds.tolist() == [0, 6, 9]


def test_splits_are_told_by_names_and_a_bucket_reads_the_same(bucket):
    names = ["books/the_test.txt", "b.txt", "val/a.txt", "wiki.test.tokens", "test-01.txt", "a.png"]
    for name in names:
        (file := bucket.folder / "c" / name).parent.mkdir(parents=True, exist_ok=True)
        write_topics(file, 2)
    for root in (bucket.folder / "c", f"{bucket.url}/c"):
        splits = find_splits(root)
        assert {k: len(text.files) for k, text in splits.items()} == dict(train=2, val=1, test=2)
        assert Documents.encode(splits["train"], vocabulary()).tokens == 120
        assert len(list(splits["val"].sample())) == 12


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "0 document"),
        (b"ant bee\ncow dog\n", "blank line between documents"),
        (b"caf\x81\n", "not UTF-8"),
        ("ant bee".encode("utf-16-le"), "may be UTF-16"),
        (gzip.compress(b"ant bee\n\n" * 100, mtime=0)[:-9], "Download it again"),
    ],
)
def test_bad_text_is_named(tmp_path, data, message):
    (file := tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(UserError, match=message) as error:
        Documents.encode(find_splits(file)["train"], vocabulary())
    assert str(file) in str(error.value)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_corpus(tmp_path):
    peaks = []
    for documents in (20_000, 100_000):
        text = PlainText("", [write_topics(tmp_path / f"{documents}.txt", documents)])
        tracemalloc.start()
        pairs = MaskedPairs(Documents.encode(text, vocabulary()), vocabulary(), 64)
        assert training_batches(pairs, pairs.draw, batch=8, seed=0)[10**6]["chosen"].any()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert pairs.documents.tokens == 30 * documents
    assert peaks[1] < 1.1 * peaks[0]


def test_a_new_vocabulary_is_the_same_in_every_process_and_special_names_stay_text():
    lines = [f"{a}{b}{c} Élan [SEP]" for a in "abcd" for b in "efg" for c in "hij"] * 2
    pieces = WordPiece.train(lambda: lines, 70, lowercase=True)
    code = f"from vit_jax.data.text.wordpiece import WordPiece as W; lines = {lines}\n"
    code += "print(W.train(lambda: lines, 70, True).pieces)"
    assert run_python("-c", code).strip() == str(pieces.pieces)
    assert len(pieces) == 70 and pieces.pieces[:5] == list(SPECIALS)
    (ids,) = pieces.encode(["ELAN [SEP]"])
    assert [pieces.pieces[n] for n in ids] == ["elan", "[", "sep", "]"]
