"""What transformers calls the arrays and the settings of BERT and of each of its kin."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from seq2seq.models.bert import convbert, model
from vit_jax.weights.rules import Rule, under
from vit_jax.weights.torch_layers import FROM_HEADS, linear, norm, to_heads


class Dialect(NamedTuple):
    """
    Attributes:
      name: starts the names of its classes.
      scope: in a model with a head, starts the names of the `body`'s arrays.
      token_head, classifier: the rules for the arrays of those heads.
      fields: our options, each with transformers' field and its default.
      fixed: the options that have no field.
      supported: the only values of other fields that can be imported.
      skipped: the first rows of the positions, which no token gets.
      widths: other fields that must equal the width.
      models, usual_model: the sizes that have names, and the name for any other.
    """

    name: str
    example: str
    scope: str
    body: Sequence[Rule]
    token_head: Sequence[Rule]
    classifier: Sequence[Rule]
    fields: Mapping[str, tuple[str, Any]]
    fixed: Mapping[str, Any] = {}
    supported: Mapping[str, Any] = {}
    skipped: int = 0
    widths: Sequence[str] = ()
    models: Mapping[str, Any] = model.MODELS
    usual_model: str = "bert_base"


def _token_head(dense: str, its_norm: str, bias: str) -> list[Rule]:
    return [
        *linear(dense, "token_head/dense"),
        *norm(its_norm, "token_head/norm"),
        Rule(bias, "token_head/bias"),
    ]


_EMBEDDINGS = [
    Rule("embeddings.word_embeddings.weight", "embedding/tokens/embedding"),
    Rule("embeddings.position_embeddings.weight", "embedding/positions/embedding"),
    Rule("embeddings.token_type_embeddings.weight", "embedding/segments/embedding"),
    *norm("embeddings.LayerNorm", "embedding/norm"),
]
_AFTER_ATTENTION = [
    *norm("attention.output.LayerNorm", "attention_norm"),
    *linear("intermediate.dense", "mlp/up"),
    *linear("output.dense", "mlp/down"),
    *norm("output.LayerNorm", "mlp_norm"),
]
_QUERIES = to_heads("attention.self.{part}", "attention/{part}")
_BLOCK = [
    *_QUERIES,
    *linear("attention.output.dense", "attention/out", FROM_HEADS),
    *_AFTER_ATTENTION,
]
_BODY = [
    *_EMBEDDINGS,
    *under("encoder.layer.{n}.", "encoder/block_{n}/", _BLOCK),
    *linear("pooler.dense", "pooler"),
]
_TWO_LAYERS = [*linear("classifier.dense", "pooler"), *linear("classifier.out_proj", "head")]
_FIELDS: dict[str, tuple[str, Any]] = dict(
    width=("hidden_size", 768),
    depth=("num_hidden_layers", 12),
    heads=("num_attention_heads", 12),
    mlp_dim=("intermediate_size", 3072),
    max_positions=("max_position_embeddings", 512),
    norm_eps=("layer_norm_eps", 1e-12),
    dropout=("hidden_dropout_prob", 0.1),
    attention_dropout=("attention_probs_dropout_prob", 0.1),
    activation=("hidden_act", "gelu"),
    segment_count=("type_vocab_size", 2),
)

BERT = Dialect(
    "Bert",
    "google-bert/bert-base-uncased",
    "bert.",
    _BODY,
    [
        *_token_head(
            "cls.predictions.transform.dense",
            "cls.predictions.transform.LayerNorm",
            "cls.predictions.bias",
        ),
        *linear("cls.seq_relationship", "next_head"),
    ],
    linear("classifier", "head"),
    _FIELDS,
    dict(pooler_activation="tanh"),
)
_ROBERTA = BERT._replace(
    name="Roberta",
    example="FacebookAI/roberta-base",
    scope="roberta.",
    token_head=_token_head("lm_head.dense", "lm_head.layer_norm", "lm_head.bias"),
    classifier=_TWO_LAYERS,
    supported=dict(pad_token_id=1),
    skipped=2,
)
_DISTILLED_BLOCK = [
    *(
        rule
        for x in ("query", "key", "value")
        for rule in to_heads(f"attention.{x[0]}_lin", f"attention/{x}")
    ),
    *linear("attention.out_lin", "attention/out", FROM_HEADS),
    *norm("sa_layer_norm", "attention_norm"),
    *linear("ffn.lin1", "mlp/up"),
    *linear("ffn.lin2", "mlp/down"),
    *norm("output_layer_norm", "mlp_norm"),
]
_DISTILBERT = Dialect(
    "DistilBert",
    "distilbert/distilbert-base-uncased",
    "distilbert.",
    [*_EMBEDDINGS, *under("transformer.layer.{n}.", "encoder/block_{n}/", _DISTILLED_BLOCK)],
    _token_head("vocab_transform", "vocab_layer_norm", "vocab_projector.bias"),
    [*linear("pre_classifier", "pooler"), *linear("classifier", "head")],
    dict(
        width=("dim", 768),
        depth=("n_layers", 6),
        heads=("n_heads", 12),
        mlp_dim=("hidden_dim", 3072),
        max_positions=_FIELDS["max_positions"],
        dropout=("dropout", 0.1),
        attention_dropout=("attention_dropout", 0.1),
        activation=("activation", "gelu"),
    ),
    dict(segment_count=0, norm_eps=1e-12, pooler_activation="relu"),
)
_MIXED_BLOCK = [
    *_QUERIES,
    Rule(
        "attention.output.dense.weight",
        "(attention/out|span_out)/kernel",
        "out (two heads d) -> two heads d out",
    ),
    Rule("attention.output.dense.bias", "attention/out/bias"),
    *under(
        "attention.self.",
        "span_",
        [
            Rule("key_conv_attn_layer.depthwise.weight", "filter", "width 1 taps -> taps width"),
            Rule(
                "key_conv_attn_layer.pointwise.weight", "key/kernel", "out inputs 1 -> inputs out"
            ),
            Rule("key_conv_attn_layer.bias", "key/bias", "out 1 -> out"),
            *to_heads("conv_kernel_layer", "taps"),
            *to_heads("conv_out_layer", "value"),
        ],
    ),
    *_AFTER_ATTENTION,
]
_CONVBERT = Dialect(
    "ConvBert",
    "YituTech/conv-bert-base",
    "convbert.",
    [*_EMBEDDINGS, *under("encoder.layer.{n}.", "encoder/block_{n}/", _MIXED_BLOCK)],
    _token_head(
        "generator_predictions.dense", "generator_predictions.LayerNorm", "generator_lm_head.bias"
    ),
    _TWO_LAYERS,
    _FIELDS | dict(taps=("conv_kernel_size", 9)),
    dict(pooler_activation="gelu_exact"),
    dict(head_ratio=2, num_groups=1, hidden_act="gelu"),
    widths=["embedding_size"],
    models=convbert.MODELS,
    usual_model="convbert_base",
)
DIALECTS = {  # By their `model_type`.
    "bert": BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA._replace(name="XLMRoberta", example="FacebookAI/xlm-roberta-base"),
    "distilbert": _DISTILBERT,
    "convbert": _CONVBERT,
}
