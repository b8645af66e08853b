import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict
from helpers import assert_close
from safetensors.numpy import load_file
from text_helpers import SOURCE, TARGET, VOCAB, tiny

from vit_jax.weights.rules import Rule, rename, under
from vit_jax.weights.torch_layers import FROM_HEADS, linear, norm, to_heads

torch = pytest.importorskip("torch", reason="needs the parity extra")
transformers = pytest.importorskip("transformers", reason="needs the parity extra")
pytestmark = pytest.mark.parity


def attention(source, target):
    return [
        *to_heads(f"{source}.q_proj", f"{target}/query"),
        *to_heads(f"{source}.k_proj", f"{target}/key"),
        *to_heads(f"{source}.v_proj", f"{target}/value"),
        *linear(f"{source}.out_proj", f"{target}/out", FROM_HEADS),
        *norm(f"{source}_layer_norm", f"{target}_norm"),
    ]


BLOCK = [
    *attention("self_attn", "attention"),
    *attention("encoder_attn", "cross_attention"),
    *linear("fc1", "mlp/up"),
    *linear("fc2", "mlp/down"),
    *norm("final_layer_norm", "mlp_norm"),
]
RULES = [
    Rule("model.shared.weight", "embedding/shared/embedding"),
    *under("model.{side}.layers.{n}.", "{side}/block_{n}/", BLOCK),
    *norm("model.{side}.layer_norm", "{side}_norm"),
]


def gap(folder, family, **options):
    """Ours and the reference's logits. Pegasus is Marian with pre-norm."""
    sizes = dict(attention_heads=2, ffn_dim=24, layers=2)
    config = getattr(transformers, f"{family}Config")(
        **{f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sizes.items()},
        vocab_size=VOCAB,
        d_model=16,
        activation_function="relu",
        scale_embedding=True,
        pad_token_id=0,
        decoder_start_token_id=2,
    )
    torch.manual_seed(0)
    reference = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    for name, parameter in reference.named_parameters():
        if "embed_positions" not in name:
            parameter.data.normal_(1 if "norm.weight" in name else 0, 0.3)
    reference.save_pretrained(folder)
    with torch.no_grad():
        expected = reference(*map(torch.tensor, (SOURCE, SOURCE != 0, TARGET))).logits

    found = load_file(folder / "model.safetensors")
    assert not found.pop("final_logits_bias").any()
    found = {name: x for name, x in found.items() if "embed_positions" not in name}
    variables = unflatten_dict(rename(found, RULES, {"heads": 2}, family), sep="/")
    options = dict(encoder_depth=2, positions="sinusoid_halves", norm_eps=1e-5) | options
    actual = jax.jit(tiny("transformer_small", **options).apply)(variables, SOURCE, TARGET)
    print(f"{family} {options}: {np.abs(actual - expected.numpy()).max():.1e}")
    return actual, expected


@pytest.mark.parametrize(("family", "pre_norm"), [("Marian", False), ("Pegasus", True)])
def test_random_models_match(tmp_path, family, pre_norm):
    assert_close(*gap(tmp_path, family, pre_norm=pre_norm))


def test_the_comparison_would_notice_the_other_sinusoids(tmp_path):
    actual, expected = gap(tmp_path, "Marian", positions="sinusoid")
    with pytest.raises(AssertionError):
        assert_close(actual, expected)
