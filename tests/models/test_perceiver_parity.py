"""transformers has Perceiver IO, whose parts are this model's."""

import jax
import numpy as np
import pytest
from helpers import assert_close, random_images, random_variables
from torch_helpers import torch, transformers

import vit_jax
from vit_jax.data.audio.preprocessing import log_mel

pytestmark = pytest.mark.parity

parts = pytest.importorskip("transformers.models.perceiver.modeling_perceiver")


@pytest.mark.parametrize(
    ("kind", "sides"), [("audio", (9,)), ("image", (5, 8)), ("video", (3, 4, 7))]
)
def test_fourier_features_match(kind, sides):
    options = {"inputs": kind, "bands": 6, f"{kind}_patch": (1,) * len(sides)}
    model = vit_jax.create_model("perceiver", **options)
    inputs = random_images(1, *sides, *[1] * (kind != "audio"))
    encoding = parts.PerceiverFourierPositionEncoding(6, max_resolution=sides)
    expected = encoding(sides, 1, device="cpu", dtype=torch.float32)
    assert_close(model.apply({}, inputs, method="tokens").values[..., 1:], expected)


def layer(params, name, heads, input_norm=None):
    """transformers' block with the weights of ours."""
    own, width = params[name], len(params["mlp_norm"]["scale"])
    inner = own["query"]["bias"].size
    block = parts.PerceiverLayer(
        transformers.PerceiverConfig(),
        is_cross_attention=input_norm is not None,
        qk_channels=inner,
        v_channels=inner,
        num_heads=heads,
        q_dim=width,
        kv_dim=len(own["key"]["kernel"]),
        widening_factor=2,
    )
    modules = {f"attention.self.{each}": own[each] for each in ("query", "key", "value")} | {
        "attention.self.layernorm1": params[f"{name}_norm"],
        "attention.output.dense": own["out"],
        "layernorm": params["mlp_norm"],
        "mlp.dense1": params["mlp"]["up"],
        "mlp.dense2": params["mlp"]["down"],
        **({"attention.self.layernorm2": input_norm} if input_norm else {}),
    }
    state = {}
    for key, arrays in modules.items():
        state[f"{key}.bias"] = bias = arrays["bias"].ravel()
        state[f"{key}.weight"] = (
            arrays["scale"] if "scale" in arrays else arrays["kernel"].reshape(-1, len(bias)).T
        )
    block.load_state_dict({key: torch.tensor(array) for key, array in state.items()})
    return block.eval()


@pytest.mark.parametrize("cross", [dict(), dict(cross_heads=2, cross_width=10)])
def test_the_model_equals_a_chain_of_transformers_blocks(cross):
    sizes = dict(latents=5, width=12, cross_attends=3, depth=2, heads=3, bands=3, mlp_ratio=2)
    model = vit_jax.create_model("perceiver", 4, dtype="float32", inputs="points", **sizes, **cross)
    points = random_images(2, 9, 3)
    points[1, 6:] = np.nan
    params = (variables := random_variables(model, points))["params"]

    with torch.no_grad():
        inputs = parts.generate_fourier_features(
            torch.tensor(points.reshape(1, 18, 3)), 3, [32] * 3
        )
        inputs = inputs.reshape(2, 9, -1).nan_to_num()
        mask = torch.tensor(np.float32(-1e9 * np.isnan(points[:, None, None, :, 0])))
        x = torch.tensor(params["latents"]).expand(2, -1, -1)
        for turn in (0, 1, 1):
            own, norm = params[f"cross_{turn}"], params[f"input_norm_{turn}"]
            reader = layer(own, "cross_attention", model.cross_heads, norm)
            x = reader(x, inputs=inputs, inputs_mask=mask)[0]
            for block in params["tower_0"].values():
                x = layer(block, "attention", 3)(x)[0]
        scale, bias = (torch.tensor(params["norm"][name]) for name in ("scale", "bias"))
        pooled = torch.nn.functional.layer_norm(x, [12], scale, bias).mean(1).numpy()
    expected = pooled @ params["head"]["kernel"] + params["head"]["bias"]
    assert_close(jax.jit(model.apply)(variables, points), expected)


def test_the_log_mel_spectrogram_matches():
    from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

    samples = random_images(4000)
    filters = mel_filter_bank(257, 40, 0, 8000, 16_000)
    settings = dict(fft_length=512, power=2.0, center=False, mel_filters=filters)
    power = spectrogram(samples, window_function(400), 400, 160, **settings)
    assert_close(log_mel(samples, 16_000, 40), np.log(power.T + 1e-3))
