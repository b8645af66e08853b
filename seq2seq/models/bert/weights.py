"""Reads and writes a BERT, or one of its kin, and its tokenizer as transformers saves them."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from seq2seq.data.targets import Targets
from seq2seq.models.bert import convbert
from seq2seq.models.bert.dialects import BERT, DIALECTS
from seq2seq.models.bert.extras import BertExtras
from seq2seq.models.bert.model import Bert
from vit_jax.core.errors import UserError
from vit_jax.data.text.wordpiece import WordPiece
from vit_jax.io.files import read_json
from vit_jax.io.publishing import Content, json_bytes
from vit_jax.io.text_files import read_bytes, read_lines
from vit_jax.models.common.registry import find_model
from vit_jax.models.common.spec import named
from vit_jax.models.formats.converting import WRITERS, cannot_hold
from vit_jax.models.formats.transformers import family
from vit_jax.weights import past, tensors
from vit_jax.weights.description import Arrays, Description, Stored
from vit_jax.weights.hub import Repository
from vit_jax.weights.rules import ignore, rename, rename_back, required, under
from vit_jax.weights.torch_layers import require_settings

_TIED: tuple[str, ...] = (
    "decoder.weight",
    "decoder.bias",
    "position_ids",
    "vocab_projector.weight",
    "generator_lm_head.weight",
)
_POSITIONS = "params/embedding/positions/embedding"
_SPECIAL_NAMES = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
_OTHER_HEADS = tuple(
    f"{layer}.{part}"
    for layer in ("classifier", "out_proj", "qa_outputs")
    for part in ("weight", "bias")
)


def read(repository: Repository, config: family.Config) -> Stored:
    source, dialect = repository.name, DIALECTS[config["model_type"]]
    supported = dict(position_embedding_type="absolute", is_decoder=False, tie_word_embeddings=True)
    options = {option: config.get(*field) for option, field in dialect.fields.items()}
    require_settings(
        config, source, **supported, **dialect.supported, embedding_size=options["width"]
    )
    vocabulary, notes = _read_tokenizer(repository), list[str]()
    activation = family.activation({"hidden_act": options["activation"]}, source)
    options |= dict(dialect.fixed, activation=activation, pad_id=vocabulary.pad)
    options["max_positions"] -= dialect.skipped
    model = named(dialect.models, options, dialect.usual_model)
    options = find_model(model).resolve(options)

    stored = repository.read_safetensors().items()
    found = {_modern(name.removeprefix(dialect.scope)): array for name, array in stored}
    for name in [x for x in found if x.endswith(".decoder.bias")]:
        found.setdefault(name.replace(".decoder", ""), found[name])
    spare = _OTHER_HEADS
    if _is_classifier(config):  # RoBERTa's has a pooler of its own.
        spare = ("pooler.dense.weight", "pooler.dense.bias") * ("classifier.dense.bias" in found)
    rules = [*dialect.body, *dialect.token_head, *dialect.classifier]
    sizes = {"heads": options["heads"] // dialect.supported.get("head_ratio", 1)}
    arrays = rename(ignore(found, _TIED + spare, notes), rules, sizes, source)
    arrays[_POSITIONS] = required(arrays, _POSITIONS, 2, source)[dialect.skipped :]

    size = len(required(arrays, "params/embedding/tokens/embedding", 2, source))
    if len(vocabulary) > size:
        raise UserError(f"{source} embeds {size} tokens, but its tokenizer has {len(vocabulary)}.")
    targets = None
    if "params/head/kernel" in arrays:
        count = required(arrays, "params/head/kernel", 2, source).shape[1]
        names = family.label_names(config, count) or tuple(map(str, range(count)))
        targets = Targets(names if count > 1 else ())
    about = past.read(repository, config)
    text = BertExtras(size, vocabulary, options["max_positions"], targets, about.pop("reading", {}))
    description = Description(model, options, extras=text.to_json(), **about)
    return Stored(source, description, arrays, tuple(notes))


def _is_classifier(config: family.Config) -> bool:
    """Whether it gives a text one label. The arrays cannot tell that from a tagger's head."""
    is_classifier = any("ForSequenceClassification" in x for x in config.get("architectures") or ())
    return is_classifier and config.get("problem_type") != "multi_label_classification"


def _modern(name: str) -> str:
    """The first checkpoints have TensorFlow's names for a norm's arrays."""
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))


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


def pack(description: Description, arrays: Arrays, approximate: bool) -> Content:
    text = BertExtras.of(description)
    options = find_model(description.model).resolve(description.options)
    dialect = DIALECTS[kind := _model_type(description.model, options, text.vocabulary)]
    fixed = {**dialect.fixed, "kept_heads": (), "int8": False}
    if odd := [name for name, value in fixed.items() if options[name] != value]:
        raise cannot_hold("transformers", f"{description.model} with its {odd[0]}")
    options |= dict(
        activation=family.hidden_act(options),
        max_positions=options["max_positions"] + dialect.skipped,
    )
    config = {field: options[option] for option, (field, _) in dialect.fields.items()}
    config |= dict(model_type=kind, vocab_size=text.vocab_size, pad_token_id=text.vocabulary.pad)
    config |= dict.fromkeys(dialect.widths, options["width"])
    if dialect is not BERT and not text.targets:  # No other has the head for the next sentence.
        arrays = {k: x for k, x in arrays.items() if k.split("/")[1] not in ("pooler", "next_head")}
    arrays = arrays | {_POSITIONS: np.pad(arrays[_POSITIONS], [(dialect.skipped, 0), (0, 0)])}
    config["architectures"] = [dialect.name + (head := _head_of(arrays))]
    if targets := text.targets:
        config |= family.label_fields(targets.classes or ("value",))
        # transformers has no place for a regression's scale, so it goes into the head.
        kernel = arrays["params/head/kernel"] * targets.deviation
        bias = arrays["params/head/bias"] * targets.deviation + targets.mean
        arrays = arrays | {"params/head/kernel": kernel, "params/head/bias": bias}
    scope = dialect.scope * (head != "Model")
    rules = [*dialect.classifier, *dialect.token_head, *under(scope, "", dialect.body)]
    named = rename_back(arrays, rules, "transformers")
    vocabulary = text.vocabulary
    tokenizer: dict[str, Any] = dict(
        zip(_SPECIAL_NAMES, vocabulary.special_names, strict=True), model_max_length=text.max_length
    )
    normalizer = json.loads(vocabulary.model).get("normalizer") or {}
    if vocabulary.is_berts:
        tokenizer |= dict(
            tokenizer_class="BertTokenizer",
            do_lower_case=normalizer.get("lowercase", False),
            strip_accents=normalizer.get("strip_accents"),
            tokenize_chinese_chars=normalizer.get("handle_chinese_chars", True),
        )
    else:
        tokenizer["tokenizer_class"] = "PreTrainedTokenizerFast"
    about = past.pack(
        description.memory,
        columns=description.columns,
        data_fingerprint=description.data_fingerprint,
        reading=text.reading,
    )
    return {
        **about,
        tensors.FILE: tensors.pack(named, format="pt"),
        "tokenizer.json": text.vocabulary.self_contained(),
        "tokenizer_config.json": json_bytes(tokenizer),
        "config.json": json_bytes(config | past.pointer(about)),
    }


def _model_type(model: str, options: Mapping[str, Any], vocabulary: WordPiece) -> str:
    if find_model(model).kind is convbert.ConvBert:
        return "convbert"
    if options["segment_count"] == 1 and vocabulary.pad == 1:
        is_unigram = json.loads(vocabulary.model)["model"].get("type") == "Unigram"
        return "xlm-roberta" if is_unigram else "roberta"
    return "bert" if options["segment_count"] else "distilbert"


def _head_of(arrays: Arrays) -> str:
    """The end of the class's name."""
    parts = {name.split("/")[1] for name in arrays}
    if "head" in parts:
        return "ForSequenceClassification"
    if "token_head" in parts:
        return "ForPreTraining" if "next_head" in parts else "ForMaskedLM"
    return "ForNextSentencePrediction" if "next_head" in parts else "Model"


family.READERS.added |= {kind: family.Reader(read, x.example) for kind, x in DIALECTS.items()}
WRITERS["transformers"] |= {Bert: pack, convbert.ConvBert: pack}
