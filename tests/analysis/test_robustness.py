import dataclasses
import shutil

import numpy as np
import pytest
from helpers import SMALL, random_net, random_pixels, write_image
from PIL import Image

import vit_jax
from vit_jax import UserError, analysis
from vit_jax.analysis.corruptions import CORRUPTIONS, add_noise, blur, compress, permute
from vit_jax.analysis.robustness import _ALEXNET
from vit_jax.data.image.preprocessing import Preprocessing


def test_each_corruption_does_what_it_says():
    grey, rng = np.full((64, 64, 3), 128, np.uint8), np.random.default_rng(0)
    assert add_noise(grey, 0.08, rng).std() == pytest.approx(0.08 * 255, rel=0.03)
    line = np.zeros((8, 41, 1), np.uint8)
    line[:, 20] = 255
    profile = blur(line, 3, rng)[0, :, 0] / 255
    assert np.sum(profile * (np.arange(41) - 20) ** 2) ** 0.5 == pytest.approx(3, rel=0.05)
    smooth = blur(random_pixels(32, 32, 1), 1, rng)
    errors = [abs(np.int32(compress(smooth, q, rng)) - smooth).mean() for q in (95, 25, 7)]
    assert errors == sorted(errors) and errors[0] < 2 < errors[2]


@pytest.mark.parametrize("side", [2, 4, 0])
def test_pixels_are_permuted_within_their_squares(side):
    numbers = np.arange(70, dtype=np.uint8).reshape(7, 10, 1)
    moved = permute(numbers, side, None)[..., 0]
    assert sorted(moved.ravel()) == list(range(70)) and (moved != numbers[..., 0]).mean() > 0.5
    squares = np.array(np.divmod(moved, 10)) // (side or 10)
    np.testing.assert_array_equal(squares, np.indices((7, 10)) // (side or 10))


def test_accuracy_is_that_of_evaluate_on_the_spoilt_images(trained, colours):
    net = vit_jax.load(trained)
    found = analysis.robustness(net, colours, batch=4)
    assert found.count == 7 and list(found.accuracy) == list(CORRUPTIONS)
    assert found.clean == pytest.approx(vit_jax.evaluate(net, colours)["accuracy"])

    net, images = random_net("vit", scale=1, **SMALL), random_pixels(21, 8, 12, 3)
    labels = np.argmax(net(net.preprocess.normalize(images)), 1)
    found = analysis.robustness(net, list(zip(images, labels, strict=True)), corruptions="blur")
    blurred = np.stack([blur(image, 2, None) for image in images])
    expected = np.mean(np.argmax(net(net.preprocess.normalize(blurred)), 1) == labels)
    assert found.clean == 1 > found.accuracy["blur"][1] == pytest.approx(expected)


def test_an_imagenet_c_folder(trained, colours, tmp_path):
    net = vit_jax.load(trained)
    shutil.copytree(colours / "test", tmp_path / "weather" / "fog" / "1")
    for n, tint in enumerate(["red", "blue", "blue", "blue"]):
        write_image(tmp_path / "pixelate" / "3" / "red" / f"{n}.JPEG", tint)
    found = analysis.imagenet_c(net, tmp_path).to_json()
    assert found["accuracy"] == dict(fog=[1, *[None] * 4], pixelate=[None, None, 0.25, None, None])
    assert (found["count"], found["mce"]) == (4, None)
    with pytest.raises(UserError, match="no folders like ImageNet-C's"):
        analysis.imagenet_c(net, colours)


def test_mce_is_relative_to_alexnet_and_nothing_is_cropped_twice(tmp_path):
    whole, image = random_net("vit", classes=1000, scale=1, **SMALL), random_pixels(8, 12, 3)
    view = Preprocessing((8, 12), crop_fraction=0.3)
    net = dataclasses.replace(
        whole, description=dataclasses.replace(whole.description, preprocessing=view)
    )
    label, if_cropped = (np.argmax(each(each.preprocess(image)[None])) for each in (whole, net))
    assert label != if_cropped
    for name in _ALEXNET:
        for severity in "12345":
            folder = tmp_path / name / severity / f"class {if_cropped if name == 'fog' else label}"
            folder.mkdir(parents=True)
            Image.fromarray(image).save(folder / "a.png")
    assert analysis.imagenet_c(net, tmp_path).mce == pytest.approx(1 / 0.819324 / 15)
