"""The formats that need no torch, and how any export reaches the disk."""

import dataclasses
import json
import os
import shutil
import zipfile

import jax
import numpy as np
import pytest
from helpers import (
    ROOT,
    SMALL,
    SMALL_FAMILIES,
    assert_close,
    assert_trees_close,
    random_inputs,
    random_net,
    run_python,
    snapshot,
)

import vit_jax
from vit_jax import UserError
from vit_jax.data.audio.preprocessing import Sound
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.data.points.preprocessing import Cloud
from vit_jax.data.video.audiovisual import Audiovisual
from vit_jax.data.video.preprocessing import Clips
from vit_jax.io import publishing
from vit_jax.main import main

PERCEIVER = dict(latents=4, width=8, cross_attends=2, depth=1, heads=2, bands=2)
CLIPS, BOTH = Clips((8, 8), frames=4), Audiovisual((8, 8), frames=2, sound=Sound(8000, 0.05, 4))
WITHOUT_THIS_PACKAGE = """
import sys, jax, numpy as np
sys.modules["vit_jax"] = sys.modules["flax"] = None
program = jax.export.deserialize(open(sys.argv[1], "rb").read())
print([program.call(np.load(sys.argv[2])[:count]).tolist() for count in (1, 3)])
"""


@pytest.mark.slow
def test_a_run_goes_out_and_comes_back_in_every_format(trained, colours, tmp_path):
    net = vit_jax.load(trained, resolution=(12, 16))
    images = random_inputs(net, 3)
    for format, name in dict(native="a", npz="b.npz", transformers="c", stablehlo="d").items():
        words = [str(trained), str(tmp_path / name), f"--format={format}", "--resolution=12x16"]
        assert main(["export", *words]) == 0
    for name in ("a", "b.npz", "c"):
        again = vit_jax.load(tmp_path / name)
        assert_close(again(images), net(images), 1e-6)
        assert again.labels == ["blue", "green", "red"]
        photo = colours / "test" / "red" / "0.png"
        assert_close(again.preprocess(photo), net.preprocess(photo), 1e-6)
    np.save(tmp_path / "images.npy", images)
    files = tmp_path / "d" / "model.stablehlo", tmp_path / "images.npy"
    one, three = json.loads(run_python("-c", WITHOUT_THIS_PACKAGE, *files))
    assert_close(three, net(images))
    assert_close(one, three[:1])
    assert json.loads((tmp_path / "d" / "model.json").read_text())["labels"] == net.labels


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(slow(name, options) for name, options in SMALL_FAMILIES.items() if name != "tnt"),
        slow("tnt", SMALL_FAMILIES["tnt"] | dict(size=(8, 16))),  # Whole patches of 8 px.
        slow("setr_mla_vit", SMALL | dict(decoder_width=4)),
        slow("upernet_swin", SMALL_FAMILIES["swin"] | dict(decoder_width=4)),
        slow("timesformer", SMALL | dict(view=CLIPS)),
        slow("timesformer_sparse", SMALL | dict(view=CLIPS)),
        slow("timesformer_space", SMALL | dict(view=CLIPS)),
        slow("vivit_factorised_encoder", SMALL | dict(view=CLIPS)),
        slow("perceiver", PERCEIVER | dict(view=Cloud(9), inputs=("points",))),
        ("perceiver", PERCEIVER | dict(view=BOTH, inputs=BOTH.modalities)),
    ],
)
def test_every_family_goes_native_and_to_stablehlo(name, options, tmp_path):
    net = random_net(name, **options)
    for format in ("native", "stablehlo"):
        vit_jax.export(net, tmp_path / format, format)
    assert_trees_close(vit_jax.load(tmp_path / "native").variables, net.variables, 0)
    program = jax.export.deserialize((tmp_path / "stablehlo" / "model.stablehlo").read_bytes())
    assert_close(program.call(inputs := random_inputs(net, 3)), net(inputs))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit", SMALL | dict(pre_logits=5, activation="gelu_exact", norm_eps=0.1)),
        ("vit", SMALL | dict(pool="average", positions="sincos2d")),
        slow("vit", SMALL | dict(pool="attention", classes=0)),
        slow("hybrid", SMALL_FAMILIES["hybrid"] | dict(stem_width=32, groups=32)),
        slow("mixer", SMALL_FAMILIES["mixer"]),
    ],
)
def test_an_npz_keeps_the_logits(name, options, tmp_path):
    net = random_net(name, **options)
    vit_jax.export(net, tmp_path / "a.npz", "npz", approximate="norm_eps" in options)
    assert_close(vit_jax.load(tmp_path / "a.npz")(images := random_inputs(net)), net(images))


def test_an_npz_has_googles_names_and_nothing_else(tmp_path):
    net = random_net("vit", (8, 8), **SMALL)
    vit_jax.export(net, tmp_path / "a.npz", "npz")
    shapes = {name: array.shape for name, array in np.load(tmp_path / "a.npz").items()}
    block = "Transformer/encoderblock_1/"
    assert len(shapes) == 8 + 2 * 16
    assert shapes.items() >= {
        ("cls", (1, 1, 16)),
        ("Transformer/posembed_input/pos_embedding", (1, 5, 16)),
        (block + "MultiHeadDotProductAttention_1/out/kernel", (2, 8, 16)),
        (block + "LayerNorm_2/scale", (16,)),
        (block + "MlpBlock_3/Dense_0/kernel", (16, 24)),
    }
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.comment = b""
    assert_close(vit_jax.load(tmp_path / "a.npz")(images := random_inputs(net)), net(images))


@pytest.mark.parametrize(
    ("name", "options", "format", "message"),
    [
        ("resnet", SMALL_FAMILIES["resnet"], "npz", "cannot hold this resnet"),
        ("deit", SMALL_FAMILIES["deit"], "npz", "has no place for params/"),
        ("vit", SMALL | dict(activation="gelu_exact"), "npz", "gelu_exact.*--approximate"),
        ("vit", SMALL | dict(norm_eps=1e-12), "npz", "norm_eps=1e-12.*--approximate"),
        ("vit", SMALL | dict(qkv_bias=False), "npz", "qkv_bias=False"),
        ("vit", SMALL | dict(pool="token_and_average"), "npz", "pool='token_and_average'"),
        ("mixer", SMALL_FAMILIES["mixer"], "transformers", "cannot hold this mixer"),
        ("vit", SMALL | dict(pool="average"), "transformers", "not square"),
        ("vit", SMALL | dict(pre_logits=4), "transformers", "pre_logits"),
        ("vit", SMALL | dict(layer_scale=0.1, size=8), "transformers", "mlp_dim=24"),
        ("swin", SMALL_FAMILIES["swin"] | dict(always_shift=True), "transformers", "always_shift"),
        ("timesformer_axial", SMALL | dict(view=CLIPS), "transformers", "attention='axial'"),
        ("vit", SMALL, "onnx", "Unknown format 'onnx'"),
    ],
)
def test_what_a_format_would_change_is_refused(name, options, format, message, tmp_path):
    with pytest.raises(UserError, match=message):
        vit_jax.export(random_net(name, **options), tmp_path / f"a.{format}", format)
    assert not snapshot(tmp_path)


@pytest.mark.parametrize(("format", "name"), [("native", "out"), ("npz", "out.npz")])
def test_nothing_is_overwritten_unasked_or_left_half_written(format, name, tmp_path, monkeypatch):
    net, out = random_net("vit", **SMALL), tmp_path / name
    other = dataclasses.replace(net, variables=jax.tree.map(np.negative, net.variables))
    vit_jax.export(net, out, format)
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match="add --overwrite"):
        vit_jax.export(other, out, format)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    for holder, function in ((os, "fsync"), (publishing.os, "replace")):
        with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
            patch.setattr(holder, function, full_disk)
            vit_jax.export(other, out, format, overwrite=True)
        assert snapshot(tmp_path) == before
    vit_jax.export(other, out, format, overwrite=True)
    assert_trees_close(vit_jax.load(out).variables, other.variables, 0)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_overwrite_spares_what_is_no_export(trained, capsys):
    before = snapshot(trained)
    assert main(["export", str(trained), str(trained), "--overwrite"]) == 2
    assert "is not an export as" in capsys.readouterr().err and snapshot(trained) == before


def test_overwrite_spares_files_that_only_have_an_exports_names(tmp_path):
    net = random_net("vit", **SMALL)
    (tmp_path / "app").mkdir()
    (tmp_path / "app/config.json").write_text("{}")
    np.savez(tmp_path / "mine.npz", a=[1])
    vit_jax.export(net, tmp_path / "edited", "transformers")
    (tmp_path / "edited/config.json").write_text('{"mine": 1}')
    before = snapshot(tmp_path)
    for name, format in {"app": "native", "mine.npz": "npz", "edited": "transformers"}.items():
        with pytest.raises(UserError, match="is not an export as"):
            vit_jax.export(net, tmp_path / name, format, overwrite=True)
    assert snapshot(tmp_path) == before
    released = shutil.copytree(ROOT / "tests/stored/1/vit_export", tmp_path / "released")
    vit_jax.export(net, released, overwrite=True)
    assert_trees_close(vit_jax.load(released).variables, net.variables, 0)


def test_a_bucket_takes_exports(bucket):
    net = random_net("vit", view=Preprocessing((8, 12), crop_fraction=0.5), **SMALL)
    for format, name in dict(native="a", npz="b.npz", transformers="c").items():
        vit_jax.export(net, f"{bucket.url}/{name}", format)
        again = vit_jax.load(f"{bucket.url}/{name}")
        assert_trees_close(again.variables, net.variables, 0)
        assert again.preprocess.crop_fraction == 0.5
