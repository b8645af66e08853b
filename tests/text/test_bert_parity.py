import json

import numpy as np
import pytest
import safetensors.numpy
from bert_helpers import PIECES
from helpers import assert_close
from torch_helpers import randomised, torch, transformers

import seq2seq
from vit_jax import UserError

pytestmark = pytest.mark.parity

SIZES = dict(hidden_size=24, num_hidden_layers=2, num_attention_heads=3, intermediate_size=40)
PAIRS = [("Ant bees cowy.", "Réd [MASK] zebra"), ("dog", "pink")]


def saved(folder, kind, **settings):
    reference = randomised(kind, **SIZES, vocab_size=20, max_position_embeddings=16, **settings)
    reference.save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(PIECES))
    return reference


def run(reference, folder, pairs):
    tokenizer = transformers.BertTokenizer.from_pretrained(folder)
    inputs = tokenizer(*map(list, zip(*pairs, strict=True)), padding=True, return_tensors="pt")
    with torch.no_grad():
        return inputs, reference(**inputs)


def check_both_heads(reference, source, pairs, tolerance):
    (inputs, expected), net = run(reference, source, pairs), seq2seq.load(source)
    ours = net.encode(pairs)
    assert_close(ours["ids"], inputs["input_ids"], 0)
    assert_close(ours["segments"], inputs["token_type_ids"], 0)
    assert (ours["ids"] == 0).any()
    tokens, sequel = net(**ours)
    assert_close(tokens, expected.prediction_logits, tolerance)
    assert_close(sequel, expected.seq_relationship_logits, tolerance)
    return net, ours, tokens


def test_both_pretraining_heads_match(tmp_path):
    net, inputs, tokens = check_both_heads(
        saved(tmp_path, "BertForPreTraining"), tmp_path, PAIRS, 2e-5
    )
    positions = np.array([[3, 0], [1, 2]])
    assert_close(net(**inputs, positions=positions)[0], tokens[[[0], [1]], positions])


@pytest.mark.hub
@pytest.mark.slow
def test_the_real_bert_matches_and_fills_in_a_blank(from_hub):
    name = from_hub("google-bert/bert-base-uncased")
    pairs = [("Naïve cafés in 東京 don't close.", "They're [MASK] all night!"), ("Yes.", "No")]
    reference = transformers.BertForPreTraining.from_pretrained(name)
    net = check_both_heads(reference, name, pairs, 1e-5)[0]
    assert net.fill(["The capital of France is [MASK]."])[0][0][0]["token"] == "paris"


@pytest.mark.parametrize("outputs", [1, 3])
def test_a_classifier_matches(tmp_path, outputs):
    names = dict(enumerate(["no", "maybe", "yes"][:outputs]))
    reference = saved(tmp_path, "BertForSequenceClassification", num_labels=outputs, id2label=names)
    pairs = [("ant bees", "red"), ("dog", "pink"), ("cow cow cow cow", ".")]
    expected = run(reference, tmp_path, pairs)[1].logits
    answers = seq2seq.load(tmp_path).classify(pairs)
    if outputs == 1:
        assert_close(answers, expected[:, 0])
        return
    chances = [{each["label"]: each["probability"] for each in top} for top in answers]
    assert_close([[each[name] for name in names.values()] for each in chances], expected.softmax(1))


@pytest.mark.parametrize("kind", ["BertModel", "BertForTokenClassification"])
def test_a_model_without_a_head_of_ours_says_so(tmp_path, kind):
    saved(tmp_path, kind)
    net = seq2seq.load(tmp_path)
    assert "Initialised afresh: next_head" in net.report[-1] and not net.labels
    with pytest.raises(UserError, match="no trained head"):
        net.fill(["[MASK]"])


def test_a_folder_that_is_not_whole_or_not_bert(tmp_path):
    saved(tmp_path, "BertForMaskedLM")
    config = json.loads((tmp_path / "config.json").read_text())
    for change, message in [
        (dict(num_hidden_layers=3), "model needs: params/encoder/block_2"),
        (dict(num_hidden_layers=1), "params/encoder/block_1"),
        (dict(intermediate_size=8), "has the shape"),
        (dict(model_type="deberta"), "'deberta'.*no import table"),
        (dict(position_embedding_type="relative_key"), "position_embedding_type"),
    ]:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(UserError, match=message):
            seq2seq.load(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    arrays = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    del arrays["cls.predictions.transform.dense.bias"]
    safetensors.numpy.save_file(arrays, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="model needs: params/token_head/dense/bias"):
        seq2seq.load(tmp_path)
    (tmp_path / "vocab.txt").unlink()
    with pytest.raises(UserError, match=r"no tokenizer\.json or vocab\.txt"):
        seq2seq.load(tmp_path)
