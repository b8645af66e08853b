import dataclasses
import json

import jax
import numpy as np
import pytest
import sentencepiece
import tokenizers
from bert_helpers import random_bert
from helpers import ROOT, assert_close, snapshot

import seq2seq
from seq2seq.data.targets import Targets
from seq2seq.main import main
from seq2seq.models.bert.extras import BertExtras
from vit_jax import UserError

STORED = ROOT / "tests" / "stored" / "1"
SENTENCES = ["dog runs red big", "cat eats big dog red", "red"]
PAIRS = [("Ant bees cowy.", "Réd zebra"), ("dog", "pink")]
HEADS = dict(pretraining=None, classes=Targets(("no", "yes")), number=Targets((), 3.0, 2.0))


def outputs(net):
    found, targets = net(**net.encode(PAIRS)), BertExtras.of(net.description).targets
    return found * targets.deviation + targets.mean if targets else found[0]


def program(folder):
    return jax.export.deserialize((folder / "model.stablehlo").read_bytes())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transformer", "rnn"])
def test_a_translator_goes_native_and_to_stablehlo_with_its_search(name, tmp_path):
    expected = seq2seq.load(STORED / name).translate(SENTENCES, beam=2)
    for format in ("native", "stablehlo"):
        words = [str(STORED / name), str(tmp_path / format), f"--format={format}", "--beam=2"]
        assert main(["export", *words]) == 0
    assert seq2seq.load(tmp_path / "native").translate(SENTENCES, beam=2) == expected

    folder = tmp_path / "stablehlo"
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "vocabulary.model"))
    length = json.loads((folder / "model.json").read_text())["max_length"]
    rows = [ids + [0] * (length - len(ids)) for ids in pieces.encode(SENTENCES, add_eos=True)]
    assert pieces.decode(program(folder).call(np.int32(rows)).tolist()) == expected
    assert len(set(expected)) == 3


@pytest.mark.slow
@pytest.mark.parametrize("head", HEADS)
def test_a_bert_goes_native_and_to_stablehlo(head, tmp_path):
    net = random_bert(HEADS[head])
    for format in ("native", "stablehlo", "transformers"):
        seq2seq.export(net, tmp_path / format, format)
    for format in ("native", "transformers"):
        assert_close(outputs(again := seq2seq.load(tmp_path / format)), outputs(net))
        assert again.labels == net.labels
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "stablehlo" / "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(PAIRS)
    ids, segments = np.int32([[row.ids for row in rows], [row.type_ids for row in rows]])
    assert_close(program(tmp_path / "stablehlo").call(ids, segments), outputs(net))


@pytest.mark.parity
@pytest.mark.parametrize("head", HEADS)
def test_transformers_runs_an_exported_bert(head, tmp_path):
    from torch_helpers import load, torch, transformers

    seq2seq.export(net := random_bert(HEADS[head]), tmp_path, "transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer(*map(list, zip(*PAIRS, strict=True)), padding=True, return_tensors="pt")
    with torch.no_grad():
        assert_close(load(tmp_path)(**inputs)[0], outputs(net))


def test_an_untrained_head_does_not_pass_for_a_trained_one(tmp_path):
    net = random_bert(None)
    fresh = frozenset(name for name in net.arrays() if "token_head" in name)
    net = dataclasses.replace(net, fresh=fresh)
    for format in ("native", "transformers"):
        seq2seq.export(net, tmp_path / format, format)
        with pytest.raises(UserError, match="no trained head"):
            seq2seq.load(tmp_path / format).fill(["[MASK]"])


@pytest.mark.parametrize("format", ["npz", "transformers"])
def test_formats_that_have_no_translator_are_refused(format, tmp_path, capsys):
    out = tmp_path / f"out.{format}"
    assert main(["export", str(STORED / "rnn"), str(out), f"--format={format}"]) == 2
    assert "native and stablehlo can" in capsys.readouterr().err and not snapshot(tmp_path)
