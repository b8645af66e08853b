import numpy as np
import pytest
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vit_jax import UserError
from vit_jax.data.image.augment import Augmentation, inception_crop
from vit_jax.data.image.decoding import decode
from vit_jax.data.image.preprocessing import Preprocessing

RAMP = np.arange(72, dtype=np.uint8).reshape(4, 6, 3)


def test_decoding_gives_what_a_viewer_shows(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Rotate clockwise to view.
    Image.fromarray(RAMP).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(decode(tmp_path / "turned.png"), np.rot90(RAMP, -1))
    Image.fromarray(np.full((2, 2), 0x8000, np.uint16)).save(tmp_path / "deep.png")
    assert decode(tmp_path / "deep.png").getpixel((0, 0)) == (128, 128, 128)
    assert decode(Image.new("RGBA", (1, 1), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)


def test_what_is_no_image_is_named(tmp_path):
    (tmp_path / "page.jpg").write_text("<html>")
    with pytest.raises(UserError, match=r"Cannot read the image .*page\.jpg"):
        decode(tmp_path / "page.jpg")
    with pytest.raises(UserError, match="must be uint8"):
        decode(RAMP / 255)


def test_normalisation():
    assert_close(Preprocessing((4, 6))(RAMP), RAMP / 127.5 - 1, 1e-6)
    custom = Preprocessing((4, 6), mean=(0, 0.5, 1), std=(1, 2, 4))
    assert_close(custom(RAMP), (RAMP / 255 - [0, 0.5, 1]) / [1, 2, 4], 1e-6)


def test_a_central_crop_keeps_the_aspect_ratio():
    image = np.arange(128, dtype=np.uint8).reshape(8, 16, 1)
    cropped = Preprocessing((4, 4), channels=1, crop_fraction=0.5).pixels(image)
    np.testing.assert_array_equal(cropped, image[2:6, 6:10])


@given(st.integers(1, 900), st.integers(1, 900), st.floats(0.05, 0.99), st.integers(0, 99))
def test_inception_crops_lie_inside_and_keep_their_bounds(width, height, min_area, seed):
    box = left, top, right, bottom = inception_crop(
        width, height, min_area, np.random.default_rng(seed)
    )
    assert 0 <= left < right <= width
    assert 0 <= top < bottom <= height
    assert (right - left) * (bottom - top) >= min_area * width * height - 1e-6
    assert box == (0, 0, width, height) or 0.749 < (right - left) / (bottom - top) < 1.334


def test_each_augmentation_gives_its_own_views():
    def views(**settings):
        augment, rng = Augmentation(**settings), np.random.default_rng(0)
        return {augment(RAMP, Preprocessing((4, 6)), rng).tobytes() for _ in range(100)}

    assert views() == {RAMP.tobytes()}
    assert views(flip=True) == {RAMP.tobytes(), RAMP[:, ::-1].tobytes()}
    assert len(views(shift=1)) == 9
    assert len(views(min_crop_area=0.1)) > 80
