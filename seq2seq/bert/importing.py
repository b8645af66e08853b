"""Reads a BERT and its tokenizer as transformers saves them."""

import re
from typing import Any

from seq2seq.bert.description import Description, Stored
from seq2seq.data.targets import Targets
from seq2seq.models import registry
from vit_jax.core.errors import UserError
from vit_jax.data.text.wordpiece import WordPiece
from vit_jax.io.files import read_json
from vit_jax.io.text_files import read_bytes, read_lines
from vit_jax.models.options import named
from vit_jax.weights import past
from vit_jax.weights.hub import Repository
from vit_jax.weights.rules import Rule, ignore, rename, required, under
from vit_jax.weights.torch_layers import FROM_HEADS, linear, norm, require_settings, to_heads
from vit_jax.weights.transformers import label_names
from vit_jax.weights.transformers.family import activation

RULES = [
    Rule("embeddings.word_embeddings.weight", "embedding/tokens/embedding"),
    Rule("embeddings.position_embeddings.weight", "embedding/positions/embedding"),
    Rule("embeddings.token_type_embeddings.weight", "embedding/segments/embedding"),
    *norm("embeddings.LayerNorm", "embedding/norm"),
    *under(
        "encoder.layer.{n}.",
        "encoder/block_{n}/",
        [
            *to_heads("attention.self.{part}", "attention/{part}"),
            *linear("attention.output.dense", "attention/out", FROM_HEADS),
            *norm("attention.output.LayerNorm", "attention_norm"),
            *linear("intermediate.dense", "mlp/up"),
            *linear("output.dense", "mlp/down"),
            *norm("output.LayerNorm", "mlp_norm"),
        ],
    ),
    *linear("pooler.dense", "pooler"),
    *linear("cls.predictions.transform.dense", "token_head/dense"),
    *norm("cls.predictions.transform.LayerNorm", "token_head/norm"),
    Rule("cls.predictions.bias", "token_head/bias"),
    *linear("cls.seq_relationship", "next_head"),
    *linear("classifier", "head"),
]
# Our options, with transformers' field and its default.
FIELDS = dict(
    width=("hidden_size", 768),
    depth=("num_hidden_layers", 12),
    heads=("num_attention_heads", 12),
    mlp_dim=("intermediate_size", 3072),
    max_positions=("max_position_embeddings", 512),
    norm_eps=("layer_norm_eps", 1e-12),
    dropout=("hidden_dropout_prob", 0.1),
    attention_dropout=("attention_probs_dropout_prob", 0.1),
)
_TIED = ("decoder.weight", "decoder.bias", "position_ids")
_OTHER_HEADS = ("classifier.weight", "classifier.bias", "qa_outputs.weight", "qa_outputs.bias")


def read(repository: Repository) -> Stored:
    source, config = repository.name, read_json(repository.require("config.json"))
    if (kind := config.get("model_type")) != "bert":
        raise UserError(f"{source} has model_type {kind!r}, and seq2seq imports only 'bert'.")
    supported = dict(position_embedding_type="absolute", is_decoder=False, type_vocab_size=2)
    require_settings(config, source, **supported, tie_word_embeddings=True)
    vocabulary, notes = _read_tokenizer(repository), list[str]()
    options = {option: config.get(*field) for option, field in FIELDS.items()}
    options |= dict(activation=activation(config, source), pad_id=vocabulary.pad)
    model = named(registry.BERTS, options, "bert_base")
    options = registry.resolve_options(model, options)

    found = {_modern(name): array for name, array in repository.read_safetensors().items()}
    if "cls.predictions.decoder.bias" in found:
        found.setdefault("cls.predictions.bias", found["cls.predictions.decoder.bias"])
    found = ignore(found, _TIED if _names_one_class(config) else _TIED + _OTHER_HEADS, notes)
    arrays = rename(found, RULES, {"heads": options["heads"]}, source)

    size = len(required(arrays, "params/embedding/tokens/embedding", 2, source))
    if len(vocabulary) > size:
        raise UserError(f"{source} embeds {size} tokens, but its tokenizer has {len(vocabulary)}.")
    targets = None
    if "params/head/kernel" in arrays:
        count = required(arrays, "params/head/kernel", 2, source).shape[1]
        names = label_names(config, count) or tuple(map(str, range(count)))
        targets = Targets(names if count > 1 else ())
    longest, about = options["max_positions"], past.read(repository, config)
    description = Description(model, options, size, vocabulary, longest, targets, **about)
    return Stored(source, description, arrays, tuple(notes))


def _names_one_class(config: dict[str, Any]) -> bool:
    """A tagger's head has the same name and shape as a classifier's."""
    is_classifier = "BertForSequenceClassification" in (config.get("architectures") or ())
    return is_classifier and config.get("problem_type") != "multi_label_classification"


def _modern(name: str) -> str:
    """The first checkpoints have TensorFlow's names for a norm's arrays."""
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name.removeprefix("bert.")))


def _read_tokenizer(repository: Repository) -> WordPiece:
    if file := repository.find("tokenizer.json"):
        return WordPiece(read_bytes(file), str(file))
    if not (file := repository.find("vocab.txt")):
        raise UserError(
            f"{repository.name} has no tokenizer.json or vocab.txt. Save the tokenizer there too."
        )
    settings = read_json(path) if (path := repository.find("tokenizer_config.json")) else {}
    return WordPiece.of_pieces(
        read_lines(file),
        str(file),
        lowercase=settings.get("do_lower_case", True),
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    )
