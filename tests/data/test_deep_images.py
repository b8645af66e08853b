"""Images of over 8 bits keep their contrast."""

import numpy as np
import png
import pytest
from helpers import train_tiny
from PIL import Image

import vit_jax
from vit_jax import UserError
from vit_jax.data.image.decoding import decode, range_of

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    if values.ndim == 3:
        png.from_array(np.uint16(values).reshape(16, -1), "RGB;16").save(path)
    else:
        Image.fromarray(values).save(path)
    return path


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("12_bit.png", np.uint16(4095 * RAMP)),
        ("scan.png", np.uint16(32608 + 510 * RAMP)),
        ("signed.tif", np.int32(2000 * RAMP - 1000)),
        ("floats.tif", np.float32(80 * RAMP)),
        ("colour.png", np.dstack([4095 * RAMP] * 3)),
    ],
)
def test_a_data_sets_range_keeps_every_level(tmp_path, name, values):
    file = save(tmp_path / name, values)
    assert np.abs(np.asarray(decode(file, 1, range_of([file]))) - 255 * RAMP).max() <= 1
    with pytest.raises(UserError, match=f"{name}.*--value-range"):
        decode(file)


def test_a_stuck_pixel_does_not_flatten_the_rest(tmp_path):
    values = np.uint16(1000 * np.tile(RAMP, (2, 2)))
    values[0, 0] = 65535
    assert range_of([save(tmp_path / "a.png", values)])[1] == pytest.approx(1000, abs=5)


@pytest.mark.long
def test_the_range_is_stored_with_the_model(tmp_path):
    for n in range(5):
        save(tmp_path / f"data/dim/{n}.png", np.uint16(1000 + n + 200 * RAMP))
        bright = save(tmp_path / f"data/bright/{n}.png", np.uint16(1200 + n + 200 * RAMP))
    train_tiny(tmp_path / "run", tmp_path / "data", total_steps=1)
    vit_jax.export(vit_jax.load(tmp_path / "run"), tmp_path / "export", "transformers")
    view = vit_jax.load(tmp_path / "export").preprocess
    assert 1000 <= view.value_range[0] < 1005 and 1400 <= view.value_range[1] < 1405
    assert 120 < view.pixels(bright).min() < 150 and view.pixels(bright).max() > 240
    other = save(tmp_path / "other.png", np.uint16(900 * RAMP))
    with pytest.raises(UserError, match="outside of the model's"):
        view(other)
    assert (
        np.ptp(vit_jax.load(tmp_path / "run", value_range="0,900").preprocess.pixels(other)) > 200
    )
