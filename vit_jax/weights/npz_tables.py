"""The names in the `.npz` files of Google's vision_transformer and of big_vision."""

from vit_jax.weights.rules import Rule, under


def _mlp(source: str, target: str) -> list[Rule]:
    return [
        Rule(f"{source}/Dense_0/{{leaf}}", f"{target}/up/{{leaf}}"),
        Rule(f"{source}/Dense_1/{{leaf}}", f"{target}/down/{{leaf}}"),
    ]


def _attention_and_mlp(attention: int, norm: int, mlp: int) -> list[Rule]:
    return [
        Rule(
            f"MultiHeadDotProductAttention_{attention}/{{dense}}/{{leaf}}",
            "attention/{dense}/{leaf}",
        ),
        Rule(f"LayerNorm_{norm}/{{leaf}}", "mlp_norm/{leaf}"),
        *_mlp(f"MlpBlock_{mlp}", "mlp"),
    ]


VIT = [
    Rule("embedding/{leaf}", "embedding/{leaf}"),
    Rule("cls", "class_token", "1 1 width -> 1 width"),
    *(
        Rule(f"{place}pos_embedding", "positions/table", "1 tokens width -> tokens width")
        for place in ("Transformer/posembed_input/", "Transformer/", "")
    ),
    *under(
        "Transformer/encoderblock_{n}/",
        "encoder/block_{n}/",
        [
            Rule("LayerNorm_0/{leaf}", "attention_norm/{leaf}"),
            *_attention_and_mlp(attention=1, norm=2, mlp=3),  # Older files.
            *_attention_and_mlp(attention=0, norm=1, mlp=0),
        ],
    ),
    Rule("Transformer/encoder_norm/{leaf}", "norm/{leaf}"),
    Rule("MAPHead_0/probe", "pool/probe", "1 1 width -> 1 width"),
    *under("MAPHead_0/", "pool/", _attention_and_mlp(attention=0, norm=0, mlp=0)),
    Rule("pre_logits/{leaf}", "pre_logits/{leaf}"),
    Rule("head/{leaf}", "head/{leaf}"),
]

_VECTOR = "... c -> (... c)"  # Older files give a norm's vectors three more axes.
HYBRID = [
    *VIT,
    Rule("conv_root/kernel", "stem/embedding/kernel"),
    Rule("gn_root/{leaf}", "stem/embedding_norm/{leaf}", _VECTOR),
    *under(
        "block{stage+1}/unit{n+1}/",
        "stem/encoder/stage_{stage}_block_{n}/",
        [
            Rule("conv_proj/kernel", "shortcut/kernel"),
            Rule("gn_proj/{leaf}", "shortcut_norm/{leaf}", _VECTOR),
            Rule("conv{k}/kernel", "conv_{k}/kernel"),
            Rule("gn{k}/{leaf}", "norm_{k}/{leaf}", _VECTOR),
        ],
    ),
]

MIXER = [
    Rule("stem/{leaf}", "embedding/{leaf}"),
    *under(
        "MixerBlock_{n}/",
        "encoder/block_{n}/",
        [
            Rule("LayerNorm_0/{leaf}", "token_mlp_norm/{leaf}"),
            *_mlp("token_mixing", "token_mlp"),
            Rule("LayerNorm_1/{leaf}", "mlp_norm/{leaf}"),
            *_mlp("channel_mixing", "mlp"),
        ],
    ),
    Rule("pre_head_layer_norm/{leaf}", "norm/{leaf}"),
    Rule("head/{leaf}", "head/{leaf}"),
]
