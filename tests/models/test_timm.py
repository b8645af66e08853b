"""timm's folders. It does not import beside the tests' torch, so the reference is transformers with
its arrays renamed; `benchmarks/backbones.py timm` compares with timm itself."""

import json
import re

import numpy as np
import pytest
from helpers import assert_close, random_images
from safetensors.numpy import load_file, save_file
from torch_helpers import randomised, run

import vit_jax

pytestmark = pytest.mark.parity

VIT_NAMES = {
    r"^(vit|deit)\.(embeddings\.)?": "",
    "patch_embeddings.projection": "patch_embed.proj",
    "position_embeddings": "pos_embed",
    "distillation_token": "dist_token",
    "encoder.layer": "blocks",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "layernorm": "norm",
    "attention.output.dense": "attn.proj",
    "attention.attention": "attn",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "distillation_classifier": "head_dist",
    "(cls_)?classifier": "head",
}
RESNET_NAMES = {
    r"resnet\.embedder\.embedder": "layer.0",
    r"resnet\.encoder\.stages\.(\d)\.layers": lambda m: f"layer{int(m[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda m: f"conv{int(m[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda m: f"bn{int(m[1]) + 1}",
    "shortcut.convolution": "downsample.0",
    "shortcut.normalization": "downsample.1",
    "classifier.1": "fc",
}


def save_as_timm(folder, reference, names, **config):
    reference.save_pretrained(folder)
    arrays = load_file(folder / "model.safetensors")
    for old, new in names.items():
        arrays = {re.sub(old, new, name): array for name, array in arrays.items()}
    for name in [name for name in arrays if "query" in name]:
        parts = [arrays.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        arrays[name.replace("query", "qkv")] = np.concatenate(parts)
    save_file(arrays, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("architecture", "kind"),
    [
        ("vit_small_patch16_224", "ViTForImageClassification"),
        ("deit_tiny_distilled_patch16_224", "DeiTForImageClassificationWithTeacher"),
    ],
)
def test_a_vit_matches(tmp_path, architecture, kind):
    sizes = dict(hidden_size=12, num_hidden_layers=2, num_attention_heads=2, intermediate_size=48)
    reference = randomised(kind, **sizes, image_size=(32, 48), layer_norm_eps=1e-6)
    view = dict(input_size=[3, 32, 48], mean=[0.1, 0.2, 0.3], std=[0.5] * 3, crop_pct=0.9)
    config = dict(
        model_args=dict(embed_dim=12, depth=2, num_heads=2, global_pool="token"),
        label_names=list("vwxyz"),
    )
    save_as_timm(
        tmp_path, reference, VIT_NAMES, architecture=architecture, pretrained_cfg=view, **config
    )
    net, images = vit_jax.load(tmp_path), random_images(2, 32, 48, 3)
    assert_close(net(images), run(reference, images).logits)
    assert (net.labels, net.preprocess.mean) == (list("vwxyz"), (0.1, 0.2, 0.3))


def test_a_resnet_matches(tmp_path):
    sizes = dict(layer_type="basic", hidden_sizes=[64, 128, 256, 512], depths=[2] * 4)
    reference, images = (
        randomised("ResNetForImageClassification", **sizes),
        random_images(1, 32, 40, 3),
    )
    save_as_timm(tmp_path, reference, RESNET_NAMES, architecture="resnet18")
    assert_close(vit_jax.load(tmp_path)(images), run(reference, images).logits)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (dict(architecture="efficientnet_b0"), "no import table(?=.*vit_SIZE)(?=.*resnet50)"),
        (dict(architecture="resnet50d"), "no import table"),
        (dict(architecture="vit_base_patch16_clip_224"), "no import table"),
        (dict(architecture="vit_base_patch16_224", global_pool="avg"), "global_pool='avg'"),
        (dict(architecture="resnet50", model_args=dict(global_pool="max")), "global_pool='max'"),
        (dict(architecture="resnet50", model_args=dict(output_stride=8)), "output_stride"),
    ],
)
def test_other_architectures_are_refused_before_the_weights(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(vit_jax.UserError, match=message):
        vit_jax.load(tmp_path)


@pytest.mark.hub
def test_the_real_resnet_gives_timms_logits(from_hub):
    net = vit_jax.load(from_hub("timm/resnet50.a1_in1k"))
    assert (net.preprocess.interpolation, net.preprocess.crop_fraction) == ("bicubic", 0.95)
    image = np.sin(0.01 * np.arange(224 * 224 * 3)).reshape(1, 224, 224, 3).astype(np.float32)
    from_timm = [-7.442963, -9.838317, -10.298959]  # Of timm 1.0.32.
    np.testing.assert_allclose(net(image)[0, :3], from_timm, atol=1e-4)
