"""Google's and big_vision's files against a NumPy statement of the paper, and adapting them."""

import re

import jax.numpy as jnp
import numpy as np
import numpy_backbones
import numpy_vit
import pytest
from helpers import assert_close, assert_trees_close, random_images
from numpy_vit import GOOGLE_POSITIONS, NEW, OLD, checkpoint

import vit_jax
from vit_jax import UserError
from vit_jax.layers.resize import resize_grid
from vit_jax.weights.rules import split_positions


@pytest.fixture
def save(tmp_path):
    def write(arrays):
        np.savez(tmp_path / "model.npz", **arrays)
        return tmp_path / "model.npz"

    return write


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(dict(names=OLD, tokens=17, pre_logits=7), id="google, old names"),
        pytest.param(dict(tokens=17), id="google, new names"),
        pytest.param(dict(tokens=16, pool="average"), id="google, averaged"),
        pytest.param(dict(positions="pos_embedding", tokens=16), id="big_vision, no class slot"),
        pytest.param(dict(positions="pos_embedding", tokens=17), id="big_vision, class slot"),
        pytest.param(dict(positions="Transformer/pos_embedding", tokens=17), id="big_vision, old"),
        pytest.param(dict(positions="pos_embedding", tokens=16, pool="attention"), id="pooled"),
        pytest.param(dict(positions=None, pool="average", pre_logits=16), id="sinusoids"),
        pytest.param(dict(positions=None), id="sinusoids and a class token"),
    ],
)
def test_matches_numpy_on_a_2x8_grid(save, layout):
    arrays, images = checkpoint(**layout), random_images(2, 8, 32, 3)
    net = vit_jax.load(save(arrays), source_grid=(2, 8))
    assert net.preprocess.resolution == (8, 32)
    expected = [numpy_vit.forward(arrays, image, layout.get("names", NEW)) for image in images]
    assert_close(net(images), expected)


@pytest.mark.parametrize(
    "layout",
    [dict(tokens=10), dict(positions="pos_embedding", tokens=9), dict(tokens=9, pool="average")],
)
def test_a_square_grid_needs_no_flag_and_is_reported(save, layout):
    arrays, image = checkpoint(**layout), random_images(12, 12, 3)
    net = vit_jax.load(save(arrays))
    assert_close(net(image[None])[0], numpy_vit.forward(arrays, image))
    assert "square grid, 3x3" in net.report[0]


@pytest.mark.slow
@pytest.mark.parametrize(("depths", "patch", "vector"), [((2, 1), 1, (1, 1, 1)), ((), 2, ())])
def test_a_hybrid_matches_numpy(save, depths, patch, vector):
    arrays = numpy_backbones.hybrid_checkpoint(depths, patch, 6, vector)
    net, images = vit_jax.load(save(arrays), source_grid=(2, 3)), random_images(2, 16, 24, 3)
    assert (net.preprocess.resolution, net.model.stem_depths) == ((16, 24), depths)
    assert_close(net(images), [numpy_backbones.hybrid_forward(arrays, x, depths) for x in images])
    larger = vit_jax.load(save(arrays), source_grid=(2, 3), resolution=32)
    assert "Resized the positions from 2x3 to 4x4 (bilinear)." in larger.report


def test_a_mixer_matches_numpy_and_keeps_its_resolution(save):
    arrays, images = numpy_backbones.mixer_checkpoint(16), random_images(2, 8, 32, 3)
    net = vit_jax.load(file := save(arrays), source_grid=(2, 8))
    assert_close(net(images), [numpy_backbones.mixer_forward(arrays, x) for x in images])
    assert vit_jax.load(file, resolution=16).preprocess.resolution == (16, 16)
    for resolution in (32, (8, 32)):  # The second has as many patches, in other places.
        with pytest.raises(UserError, match=r"only 16x16 px.*other families"):
            vit_jax.load(file, resolution=resolution)
    with pytest.raises(UserError, match=r"Expected floats \[N, 8, 32, 3\]"):
        net(random_images(1, 8, 8, 3))
    with pytest.raises(UserError, match="16 patches, which is no 3x3 grid"):
        vit_jax.load(file, source_grid=3)


def stacked(arrays):
    blocks = {name: x for name, x in arrays.items() if "encoderblock_0" in name}
    rest = {name: x for name, x in arrays.items() if "encoderblock" not in name}
    return rest | {
        name.replace("block_0", "block"): np.stack([x, arrays[name.replace("block_0", "block_1")]])
        for name, x in blocks.items()
    }


@pytest.mark.parametrize(
    "disguise",
    [
        lambda arrays: {f"params/{name}": x for name, x in arrays.items()},
        lambda arrays: {f"opt/target/{k}": x for k, x in arrays.items()} | {"opt/state/step": 3},
        lambda arrays: {name: x.astype(jnp.bfloat16) for name, x in arrays.items()},
        stacked,
    ],
)
def test_prefixes_bfloat16_and_stacked_layers_need_no_flag(save, disguise):
    arrays = {k: x.astype(jnp.bfloat16).astype(np.float32) for k, x in checkpoint().items()}
    plain = vit_jax.load(save(arrays)).variables
    loaded = vit_jax.load(save(disguise(arrays))).variables
    assert_trees_close(loaded, plain, 0)
    assert loaded["params"]["head"]["kernel"].dtype == np.float32


@pytest.mark.parametrize(
    ("options", "method"), [({}, "bilinear"), ({"position_resize": "bicubic"}, "bicubic")]
)
def test_a_new_resolution_resizes_the_grid_alone_and_keeps_the_head(save, options, method, capsys):
    arrays = checkpoint(tokens=197)
    net = vit_jax.load(save(arrays), resolution=(96, 80), **options)
    params, table = net.variables["params"], arrays[GOOGLE_POSITIONS][0]
    expected = resize_grid(table[1:].reshape(14, 14, 16), (24, 20), method)
    np.testing.assert_array_equal(params["positions"]["grid"], expected)
    np.testing.assert_array_equal(params["positions"]["prefix"], table[:1])
    np.testing.assert_array_equal(params["head"]["kernel"], arrays["head/kernel"])
    assert f"from 14x14 to 24x20 ({method})" in capsys.readouterr().err
    # A model that is given another size resizes its positions in the same way.
    images = random_images(1, 96, 80, 3)
    assert_close(vit_jax.load(save(arrays), **options)(images), net(images))


@pytest.mark.parametrize("prefix", [0, 1, 2])
def test_prefix_rows_are_kept_apart_from_the_grid(prefix):
    table = random_images(prefix + 196, 4)
    arrays = split_positions(table, (14, 14), prefix, "file")
    np.testing.assert_array_equal(arrays.get("params/positions/prefix", table[:0]), table[:prefix])
    np.testing.assert_array_equal(arrays["params/positions/grid"][1, 2], table[prefix + 16])


def test_new_classes_zero_the_head_and_drop_the_pre_logits(save):
    net = vit_jax.load(save(checkpoint(pre_logits=7)), num_classes=3)
    assert "pre_logits" not in net.variables["params"]
    assert net.report[-2:] == ("Dropped: pre_logits.", "Reset the head to zeros, for 3 classes.")
    with pytest.warns(UserWarning, match="needs fine-tuning"):
        assert_close(net(random_images(1, 12, 12, 3)), np.zeros((1, 3)), 0)


def test_a_classifier_loads_as_a_backbone(save):
    arrays, images = checkpoint(), random_images(2, 12, 12, 3)
    features = vit_jax.load(save(arrays), num_classes=0)(images)
    logits = [numpy_vit.forward(arrays, image) for image in images]
    assert_close(features @ arrays["head/kernel"] + arrays["head/bias"], logits)

    averaged = vit_jax.load(save(arrays), pool="average")
    assert "Dropped: class_token, positions/prefix." in averaged.report
    arrays[GOOGLE_POSITIONS] = arrays[GOOGLE_POSITIONS][:, 1:]
    del arrays["cls"]
    assert_close(averaged(images), [numpy_vit.forward(arrays, image) for image in images])


def test_a_part_that_the_source_lacks_is_initialised_and_reported(save):
    net = vit_jax.load(save(checkpoint()), pool="attention", num_classes=0)
    assert "Initialised afresh: pool." in net.report
    assert np.asarray(net(random_images(2, 12, 12, 3))).std() > 0.1


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, dict(width=32), "params/class_token has the shape (1, 16) in"),
        ({}, dict(width=32), "but the model needs (1, 32)"),
        ({}, dict(depth=1), "no place for: params/encoder/block_1"),
        ({}, dict(depth=3), "lacks arrays that the model needs: params/encoder/block_2"),
        ({}, dict(resolution=14), "4 does not divide the resolution 14x14"),
        ({}, dict(resolution="big"), "384 or 256x384"),
        ({}, dict(source_grid=(2, 8)), "10 positions, which is not 1 prefix token(s) and a 2x8"),
        ({"adapter/kernel": np.zeros(3)}, {}, "no place for: adapter/kernel"),
        ({"Transformer/encoder_norm/bias": None}, {}, "needs: params/norm/bias"),
        ({"head/bias": np.zeros(9, np.float32)}, {}, "params/head/bias has the shape (9,)"),
        ({"head/kernel": np.zeros(5, np.float32)}, {}, "has the shape (5,), not 2 axes"),
        ({"cls": np.zeros(16, np.float32)}, {}, "has the shape (16,), not [1 1 width]"),
        ({"cls": np.array([{}], object)}, {}, "is not a plain array of numbers"),
        ({GOOGLE_POSITIONS: np.zeros((1, 13, 16))}, {}, "12 patch positions, which is no square"),
        ({"embedding/kernel": None}, {}, "none of Google's"),
    ],
)
def test_weights_that_do_not_fit_are_refused(save, change, options, message):
    arrays = {name: x for name, x in (checkpoint() | change).items() if x is not None}
    with pytest.raises(UserError, match=re.escape(message)):
        vit_jax.load(save(arrays), **options)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"<html>404 Not Found</html>",
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:],
    ],
)
def test_a_broken_download_is_named_without_advice_to_unpickle(save, damage):
    path = save(checkpoint())
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=r"model\.npz is not a (plain array|checkpoint)") as error:
        vit_jax.load(path)
    assert "pickle" not in str(error.value).replace(str(path), "")


@pytest.mark.parametrize(
    ("prefix", "layout", "share"),
    [
        ("", dict(), 0),
        ("", dict(positions="pos_embedding", tokens=9), 0.875),
        ("opt/target/", dict(positions=None, pool="average"), 0.875),
        ("", dict(positions="pos_embedding", tokens=96**2), 384 / 448),
        ("params/img/", dict(positions="pos_embedding", tokens=9, pool="attention"), 0),
    ],
)
def test_big_visions_classifiers_get_their_central_crop(save, prefix, layout, share):
    arrays = {prefix + name: array for name, array in checkpoint(**layout).items()}
    assert vit_jax.load(save(arrays)).preprocess.crop_fraction == share


def test_a_missing_block_is_the_one_that_is_named(save):
    arrays = {name.replace("block_1", "block_2"): x for name, x in checkpoint().items()}
    with pytest.raises(UserError, match="no arrays for encoder/block_1,"):
        vit_jax.load(save(arrays))
