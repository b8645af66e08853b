"""The files of a BERT's export."""

import json
from typing import Any

import jax
import numpy as np

from seq2seq.bert import importing
from seq2seq.bert.description import FINETUNING, PRETRAINING, Description
from seq2seq.bert.encoder import TextEncoder
from seq2seq.bert.weights import part_of
from vit_jax.core.errors import UserError
from vit_jax.core.trees import Variables
from vit_jax.data.text.wordpiece import SPECIALS
from vit_jax.io.publishing import Content, json_bytes
from vit_jax.weights import native, past, stablehlo, tensors
from vit_jax.weights.exporting import finite_arrays
from vit_jax.weights.rules import rename_back
from vit_jax.weights.stored import Arrays
from vit_jax.weights.transformers.family import hidden_act, label_fields

_SPECIAL_NAMES = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")


def pack(net: TextEncoder, format: str) -> Content:
    known, arrays = net._description, finite_arrays(net.variables)
    # A head that loading had to start afresh must not pass for a trained one.
    arrays = {name: x for name, x in arrays.items() if part_of(name) not in net._untrained}
    if format == "native":
        return native.pack(
            known.to_json(), arrays, task=FINETUNING if known.targets else PRETRAINING
        )
    return _for_transformers(known, arrays) if format == "transformers" else _as_program(net)


def _as_program(net: TextEncoder) -> Content:
    """`ids` and `segments` [N, T] -> logits of classes or of tokens, or a regression's value."""
    known, model = net._description, net._description.create_model("float32")
    if not known.targets and "token_head" in net._untrained:
        raise UserError("This BERT has no trained head, so its program would give noise.")

    def forward(variables: Variables, ids: jax.Array, segments: jax.Array) -> jax.Array:
        output: Any = model.apply(variables, ids, segments)
        return output * known.targets.deviation + known.targets.mean if known.targets else output[0]

    shape = jax.export.symbolic_shape(
        "batch, tokens", constraints=[f"tokens <= {known.max_length}"]
    )
    about = dict(model=known.model, labels=net.labels, max_length=known.max_length)
    inputs = (jax.ShapeDtypeStruct(shape, np.int32),) * 2
    files = stablehlo.pack(forward, net.variables, inputs, about)
    return {"tokenizer.json": known.vocabulary.self_contained(), **files}


def _for_transformers(known: Description, arrays: Arrays) -> Content:
    config = {field: known.options[option] for option, (field, _) in importing.FIELDS.items()}
    config |= dict(
        model_type="bert", vocab_size=known.vocab_size, pad_token_id=known.vocabulary.pad
    )
    config |= dict(hidden_act=hidden_act(known.options), architectures=[_class_for(arrays)])
    if targets := known.targets:
        config |= label_fields(targets.classes or ("value",))
        # transformers has no place for a regression's scale, so it goes into the head.
        kernel, bias = (
            arrays[f"params/head/{name}"] * targets.deviation for name in ("kernel", "bias")
        )
        arrays = arrays | {"params/head/kernel": kernel, "params/head/bias": bias + targets.mean}
    named = rename_back(arrays, importing.RULES, "transformers")
    if config["architectures"] != ["BertModel"]:
        named = {
            n if n.startswith(("cls.", "classifier.")) else f"bert.{n}": x for n, x in named.items()
        }
    normalizer = json.loads(known.vocabulary.model).get("normalizer") or {}
    tokenizer = dict(
        zip(_SPECIAL_NAMES, SPECIALS, strict=True),
        tokenizer_class="BertTokenizer",
        model_max_length=known.max_length,
        do_lower_case=normalizer.get("lowercase", False),
        strip_accents=normalizer.get("strip_accents"),
        tokenize_chinese_chars=normalizer.get("handle_chinese_chars", True),
    )
    about = past.pack(
        known.memory,
        columns=known.columns,
        data_fingerprint=known.data_fingerprint,
        reading=known.reading,
    )
    return {
        **about,
        tensors.FILE: tensors.pack(named, format="pt"),
        "tokenizer.json": known.vocabulary.self_contained(),
        "tokenizer_config.json": json_bytes(tokenizer),
        "config.json": json_bytes(config | past.pointer(about)),
    }


def _class_for(arrays: Arrays) -> str:
    parts = set(map(part_of, arrays))
    if "head" in parts:
        return "BertForSequenceClassification"
    if "token_head" in parts:
        return "BertForPreTraining" if "next_head" in parts else "BertForMaskedLM"
    return "BertForNextSentencePrediction" if "next_head" in parts else "BertModel"
