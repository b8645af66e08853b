"""What is cached of a large data set, with the threshold of "large" lowered to nothing."""

import os

import numpy as np
import pytest
from helpers import write_class_folders, write_image
from hypothesis import given
from hypothesis import strategies as st
from text_helpers import toy_pairs, write_split

from seq2seq.data import parallel
from seq2seq.data.corpus import Corpus
from seq2seq.data.encoded import EncodedPairs
from vit_jax.data import cache
from vit_jax.data.sources import listing
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.data.strings import Strings
from vit_jax.data.text.vocabulary import Vocabulary


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "LEAST_BYTES", 0)
    monkeypatch.setenv("VIT_JAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def photos(tmp_path):
    root = write_class_folders(tmp_path / "data", {"blue": 3, "red": 2})
    (root / "empty").mkdir()
    (root / "red" / "nested").mkdir()
    for folder, *_ in os.walk(root):
        os.utime(folder, (1e9, 1e9))
    return root


def listed(root):
    data = open_dataset(root)
    return [(file, data.classes[label]) for file, label in data.split("all")]


def test_a_folder_is_listed_once_and_its_warnings_are_repeated(store, photos, monkeypatch, capsys):
    first = listed(photos)
    monkeypatch.setattr(listing, "walk", None)
    assert (listed(photos), len(first)) == (first, 5)
    assert capsys.readouterr().err.count("hold no images, and are left out: empty") == 2


@pytest.mark.parametrize("added", ["red/9.png", "red/nested/9.png", "empty/9.png", "new/9.png"])
def test_a_change_at_any_depth_is_seen(store, photos, added):
    before = listed(photos)
    file = write_image(photos / added)
    assert set(listed(photos)) - set(before) == {(str(file), added.partition("/")[0])}
    file.unlink()
    assert listed(photos) == before


def test_a_cut_or_unwritable_cache_does_no_harm(store, photos, monkeypatch, capsys):
    first = listed(photos)
    os.truncate(next(store.rglob("files")), 3)
    assert listed(photos) == first
    monkeypatch.setenv("VIT_JAX_CACHE", str(photos / "red/0.png"))
    assert listed(photos) == first
    assert "Cannot cache in" in capsys.readouterr().err


def test_a_small_data_set_leaves_nothing_behind(photos, tmp_path, monkeypatch):
    monkeypatch.setenv("VIT_JAX_CACHE", str(tmp_path / "cache"))
    listed(photos)
    assert not (tmp_path / "cache").exists()


def test_a_corpus_is_read_and_encoded_once_unless_it_changes(store, tmp_path, monkeypatch):
    write_split(tmp_path, "train", toy_pairs(30, 0))
    pairs = Corpus(tmp_path, "en", "de").read("train")
    vocabulary = Vocabulary.train((pairs.sources, pairs.targets), 40)
    expected = vocabulary.encode([pairs.sources[7], pairs.targets[7]])
    EncodedPairs.encode(pairs, vocabulary)
    with monkeypatch.context() as patch:
        patch.setattr(parallel, "read_lines", None)
        patch.setattr(Vocabulary, "encode", None)
        again = EncodedPairs.encode(Corpus(tmp_path, "en", "de").read("train"), vocabulary)
    assert [ids.tolist() for ids in again[7]] == expected
    write_split(tmp_path, "train", toy_pairs(30, 0)[::-1])
    assert Corpus(tmp_path, "en", "de").read("train").sources == list(pairs.sources)[::-1]


@given(st.lists(st.text(st.characters(), max_size=5), max_size=8), st.data())
def test_strings_act_as_a_list(texts, data):
    strings, part = Strings.of(texts), data.draw(st.slices(len(texts)))
    mask = np.array([data.draw(st.booleans()) for _ in texts[part]], bool)
    assert [strings[i] for i in range(len(texts))] == texts
    assert list(strings[part]) == texts[part]
    assert list(strings[part][mask]) == [t for t, m in zip(texts[part], mask, strict=True) if m]
