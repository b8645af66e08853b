import json

import numpy as np
import pytest
import torch_helpers
from helpers import assert_close, random_images, slow_but
from PIL import Image
from sklearn.datasets import load_sample_image
from torch_helpers import run, transformers

import vit_jax

pytestmark = pytest.mark.parity


def randomised(kind="ViTForImageClassification", **settings):
    sizes = dict(hidden_size=24, num_hidden_layers=2, num_attention_heads=3, intermediate_size=40)
    return torch_helpers.randomised(
        kind, **sizes | dict(image_size=(8, 32), patch_size=4) | settings
    )


@pytest.mark.parametrize(
    "settings",
    [{}, dict(hidden_act="gelu_new", layer_norm_eps=1e-2), dict(qkv_bias=False, num_channels=1)],
)
def test_random_models_match(tmp_path, settings):
    reference = randomised(**settings)
    reference.save_pretrained(tmp_path)
    images = random_images(3, 8, 32, settings.get("num_channels", 3))
    net = vit_jax.load(tmp_path)
    assert net.variables["params"]["positions"]["grid"].shape == (2, 8, 24)
    assert_close(net(images), run(reference, images).logits)


def test_the_comparison_would_notice_the_wrong_gelu(tmp_path):
    reference, images = randomised(), random_images(8, 8, 32, 3)
    reference.save_pretrained(tmp_path)
    wrong = vit_jax.load(tmp_path, activation="gelu_tanh")
    with pytest.raises(AssertionError):
        assert_close(wrong(images), run(reference, images).logits)


@pytest.mark.parametrize("resolution", [(28, 40), (8, 12)])
def test_interpolated_positions_match(tmp_path, resolution):
    reference, images = randomised(image_size=16), random_images(2, *resolution, 3)
    reference.save_pretrained(tmp_path)
    expected = run(reference, images, interpolate_pos_encoding=True).logits
    assert_close(vit_jax.load(tmp_path, resolution=resolution)(images), expected)


def test_a_headless_model_in_bfloat16_shards_matches(tmp_path):
    reference, images = randomised("ViTModel").bfloat16(), random_images(2, 8, 32, 3)
    reference.save_pretrained(tmp_path, max_shard_size="8KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_close(vit_jax.load(tmp_path)(images), run(reference.float(), images).pooler_output)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        dict(image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.1], resample=3),
        dict(do_normalize=False, rescale_factor=1 / 128),
    ],
)
def test_labels_and_preprocessing_travel(tmp_path, settings):
    randomised(id2label=dict(enumerate("vwxyz"))).save_pretrained(tmp_path)
    processor = transformers.ViTImageProcessorPil(size=dict(height=8, width=32), **settings)
    processor.save_pretrained(tmp_path)
    net, photo = vit_jax.load(tmp_path), Image.fromarray(load_sample_image("china.jpg"))
    assert net.labels == list("vwxyz")
    expected = np.asarray(processor(photo).pixel_values[0]).transpose(1, 2, 0)
    assert_close(net.preprocess(photo), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weights: weights.rename(weights.with_name("pytorch_model.bin")), "never opened"),
        (lambda weights: weights.write_bytes(weights.read_bytes()[:5000]), "Download it again"),
        (dict(model_type="beit"), "model_type 'beit'.*no import table.*deit, .*dinov2.*vit"),
        (dict(intermediate_size=48), r"mlp/down/kernel has the shape \(40, 24\).*\(48, 24\)"),
        (dict(image_size=32), "17 positions"),
    ],
)
def test_bad_folders_are_refused(tmp_path, damage, message):
    randomised().save_pretrained(tmp_path)
    if callable(damage):
        damage(tmp_path / "model.safetensors")
    else:
        config = tmp_path / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | damage))
    with pytest.raises(vit_jax.UserError, match=message):
        vit_jax.load(tmp_path)


@pytest.mark.long
@pytest.mark.hub
@pytest.mark.parametrize("side", slow_but([224, 384], 1))
def test_the_real_checkpoint_matches(real_vit, side):
    net = vit_jax.load(real_vit, resolution=side)
    reference = transformers.ViTForImageClassification.from_pretrained(real_vit).eval()
    images = net.preprocess(load_sample_image("flower.jpg"))[None]
    expected = run(reference, images, interpolate_pos_encoding=True).logits.numpy()
    assert np.abs(net(images) - expected).max() < 1e-4
