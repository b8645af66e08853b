"""Images and folders as people have them. pypng and FFmpeg are the independent codecs."""

import io
import itertools
import shutil
import unicodedata

import av
import numpy as np
import png
import pytest
from helpers import random_pixels, write_class_folders, write_image
from PIL import Image, ImageCms
from sklearn.datasets import load_sample_image

from vit_jax import UserError
from vit_jax.data.image.decoding import Encoded, decode, upright_size
from vit_jax.data.sources.layouts import open_dataset

SCENE = np.asarray(Image.fromarray(load_sample_image("china.jpg")).resize((48, 32), Image.BOX))
# How a camera stores the upright scene, by EXIF's orientation.
STORED = {
    1: SCENE,
    2: SCENE[:, ::-1],
    3: SCENE[::-1, ::-1],
    4: SCENE[::-1],
    5: SCENE.swapaxes(0, 1),
    6: np.rot90(SCENE),
    7: SCENE[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(SCENE, -1),
}


def encoded(picture, format, **options):
    picture.save(data := io.BytesIO(), format, **options)
    return Encoded(data.getvalue(), "it")


def gap(image, expected):
    return abs(np.asarray(decode(image), float) - expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_orientation_gives_the_upright_scene(format):
    for orientation, pixels in STORED.items():
        (exif := Image.Exif())[0x0112] = orientation
        quality = dict(JPEG=dict(quality=100, subsampling=0), WEBP=dict(lossless=True))
        image = encoded(Image.fromarray(pixels), format, exif=exif, **quality.get(format, {}))
        assert upright_size(image) == (48, 32) and gap(image, SCENE).max() <= 4
        assert gap(decode(image), SCENE).max() <= 4


def test_broken_tags_do_not_hide_a_photo():
    for exif in (b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\xff\xff"):
        assert gap(encoded(Image.fromarray(SCENE), "PNG", exif=exif), SCENE).max() == 0


@pytest.mark.parametrize(
    ("planes", "depth"),
    [(1, 1), (1, 2), (1, 4), *itertools.product((1, 2, 3, 4), (8, 16))],
)
@pytest.mark.parametrize("interlace", [False, True])
def test_every_kind_of_png(planes, depth, interlace):
    """Without alpha, the first pixel's colour is the transparent one."""
    white, has_alpha = 2**depth - 1, planes % 2 == 0
    values = np.random.default_rng(0).integers(white + 1, size=(9, 11, planes))
    values[0, 0] = white // 2
    form = dict(greyscale=planes < 3, alpha=has_alpha, bitdepth=depth, interlace=interlace)
    key = {} if has_alpha else {"transparent": tuple(values[0, 0].tolist())}
    png.Writer(11, 9, **form, **key).write(data := io.BytesIO(), values.reshape(9, -1).tolist())
    colour = values[..., : planes - has_alpha] / white
    alpha = values[..., -1:] / white if has_alpha else (values != values[0, 0]).any(-1)[..., None]
    assert gap(Encoded(data.getvalue(), "it"), 255 * (alpha * colour + 1 - alpha)).max() < 2


def test_a_palette_with_transparency():
    palette = [(200, 0, 0, 0), (0, 200, 0, 51), (0, 0, 200, 255)]
    png.Writer(3, 1, palette=palette, bitdepth=2).write(data := io.BytesIO(), [[0, 1, 2]])
    expected = [[(255, 255, 255), (204, 244, 204), (0, 0, 200)]]
    assert gap(Encoded(data.getvalue(), "it"), expected).max() == 0


@pytest.mark.parametrize(
    ("mode", "options"), [("RGB", {}), ("RGB", {"progressive": True}), ("L", {}), ("CMYK", {})]
)
def test_jpegs_match_ffmpeg(mode, options):
    image = encoded(Image.fromarray(SCENE).convert(mode), "JPEG", subsampling=0, **options)
    with av.open(io.BytesIO(image.data)) as container:
        assert gap(image, next(container.decode()).to_ndarray(format="rgb24")).max() <= 4


def test_inks_go_through_their_profile_unless_it_is_broken(monkeypatch):
    inks = Image.fromarray(SCENE).convert("CMYK")
    assert gap(encoded(inks, "TIFF", icc_profile=b"nonsense"), SCENE).max() == 0
    monkeypatch.setattr(ImageCms, "profileToProfile", lambda x, *_, **__: Image.new("RGB", x.size))
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert gap(encoded(inks, "TIFF", icc_profile=profile), 0).max() == 0


def test_deep_grey_is_scaled_or_refused():
    grey = SCENE[..., :1]
    for values in (grey[..., 0] * np.uint16(257), np.float32(grey[..., 0] / 255)):
        assert gap(encoded(Image.fromarray(values), "TIFF"), grey).max() == 0
    with pytest.raises(UserError, match=r"it: its values go from -1 to 3000"):
        decode(encoded(Image.fromarray(np.float32([[-1, 3000]])), "TIFF"))


def test_an_iphones_heic_is_read():
    import pillow_heif  # Unlike pi-heif, it can write.

    pillow_heif.from_pillow(Image.fromarray(SCENE)).save(file := io.BytesIO(), quality=-1)
    assert gap(Encoded(file.getvalue(), "IMG_1.HEIC"), SCENE).mean() < 4


@pytest.mark.parametrize("format", ["BMP", "TIFF", "PNG", "PPM"])
def test_the_content_counts_and_not_the_name(format, tmp_path):
    Image.fromarray(SCENE).save(tmp_path / "a.JpG", format)
    assert gap(tmp_path / "a.JpG", SCENE).max() == 0


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "it is damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "it is damaged, or no JPEG"),
        (encoded(Image.fromarray(random_pixels(64, 64, 3)), "JPEG").data[:1500], "truncated"),
    ],
    ids=["empty", "heic", "postscript", "cut"],
)
def test_what_cannot_be_shown_is_named(data, cause, tmp_path):
    (tmp_path / "a.jpg").write_bytes(data)
    with pytest.raises(UserError, match=rf"Cannot read the image .*a\.jpg: .*{cause}"):
        decode(tmp_path / "a.jpg")


def test_a_folder_as_it_comes_from_a_mac_through_windows(tmp_path):
    root, café = tmp_path / "my photos" / "archive", unicodedata.normalize("NFD", "café au lait")
    write_class_folders(root / "Train", {café: 2, "tea": 1})
    write_class_folders(root / "Validation", {"café au lait": 1})
    write_image(root / "Train" / "tea" / "2019" / "May 1st" / "A.JPEG")
    (root / "Train" / "tea" / "more").symlink_to(write_image(tmp_path / "else" / "b.WebP").parent)
    (root / "Train" / "tea" / "up").symlink_to(root / "Train")
    (root / "Train" / "loop").symlink_to(root)
    for folder in (root.parent, root, root / "Train", root / "Train" / "tea"):
        for junk in (".DS_Store", "._x.jpg", "Thumbs.db", "desktop.ini"):
            (folder / junk).write_bytes(b"\0\5\x16\7")
        for junk in ("__MACOSX", ".ipynb_checkpoints", "@eaDir"):
            write_image(folder / junk / "tea" / "x.jpg")
    data = open_dataset(root.parent)
    assert data.classes == ("café au lait", "tea")
    labels = {split: examples.labels.tolist() for split, examples in data.splits.items()}
    assert labels == {"train": [0, 0, 1, 1, 1], "val": [0]}

    table = shutil.copytree(root / "Train" / café, tmp_path / "listed" / café).parent / "labels.csv"
    table.write_text("file,label\ncafé au lait\\0.png,a\ncafé au lait/1.png,b\n", "utf-8")
    assert len(open_dataset(table).split("all")) == 2
