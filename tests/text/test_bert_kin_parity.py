"""DistilBERT, RoBERTa, XLM-R, the MiniLMs and ConvBERT against transformers."""

import numpy as np
import pytest
import tokenizers
from bert_helpers import PIECES
from helpers import assert_close
from torch_helpers import randomised, torch, transformers

import seq2seq

pytestmark = pytest.mark.parity

SIZES = dict(hidden_size=24, num_hidden_layers=2, num_attention_heads=4, intermediate_size=40)
KIN = dict(
    DistilBert=dict(dim=24, n_layers=2, n_heads=4, hidden_dim=40),
    Roberta=SIZES | dict(type_vocab_size=1, layer_norm_eps=1e-5),
    ConvBert=SIZES | dict(embedding_size=24, conv_kernel_size=5),
)
PAIRS = [("ant bee cow dog", "red green"), ("dog", "pink")]


def save_tokenizer(folder, kin):
    if kin != "Roberta":
        return (folder / "vocab.txt").write_text("\n".join(PIECES))
    made = tokenizers.ByteLevelBPETokenizer()
    made.train_from_iterator(
        [*map(" ".join, PAIRS)] * 2, 290, special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    )
    made.post_processor = tokenizers.processors.RobertaProcessing(
        ("</s>", 2), ("<s>", 0), add_prefix_space=False
    )
    made.save(str(folder / "tokenizer.json"))


def alone(reference, source, text):
    """Unpadded, since the peer's ConvBERT reads its padding."""
    inputs = transformers.AutoTokenizer.from_pretrained(source)(*text, return_tensors="pt")
    if reference.config.model_type == "distilbert":
        inputs.pop("token_type_ids", None)
    with torch.no_grad():
        return inputs["input_ids"][0], reference(**inputs)[0][0]


@pytest.mark.parametrize(
    "head", [pytest.param("ForMaskedLM", marks=pytest.mark.slow), "ForSequenceClassification"]
)
@pytest.mark.parametrize("kin", KIN)
def test_it_matches_whatever_the_padding_and_exports(kin, head, tmp_path):
    reference = randomised(kin + head, **KIN[kin], vocab_size=300, max_position_embeddings=18)
    reference.save_pretrained(tmp_path / "in")
    save_tokenizer(tmp_path / "in", kin)
    seq2seq.export(net := seq2seq.load(tmp_path / "in"), tmp_path / "out", "transformers")
    again, report = type(reference).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()) and again.config.architectures == [kin + head]
    found = net(**(inputs := net.encode(PAIRS)))
    for n, pair in enumerate(PAIRS):
        ids, expected = alone(reference, tmp_path / "in", pair)
        assert_close(inputs["ids"][n, : len(ids)], ids, 0)
        assert_close(found[n] if net.labels else found[0][n, : len(ids)], expected)
        assert_close(alone(again, tmp_path / "out", pair)[1], expected)


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_the_real_weights_and_tokenizer_match(name, from_hub):
    net, reference = (
        seq2seq.load(name := from_hub(name)),
        transformers.AutoModel.from_pretrained(name),
    )
    mask = transformers.AutoTokenizer.from_pretrained(name).mask_token
    for text in [("Naïve cafés in 東京 don't close.", "They're [MASK] all night!"), ("Yes.",)]:
        ids, expected = alone(reference, name, [x.replace("[MASK]", mask) for x in text])
        inputs = net.encode([text])
        assert inputs["ids"][0].tolist() == ids.tolist()
        states = net.model.apply(net.variables, **inputs, method="encode")[0]
        np.testing.assert_allclose(states, expected, atol=1e-4)
    if "MiniLM" not in name:
        best = net.fill(["The capital of France is [MASK]."])[0][0]
        assert any("paris" in x["token"].lower() for x in best)
