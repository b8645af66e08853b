"""Any input gives each reader a result or a `UserError`. A table's form does not matter."""

import csv
import functools
import gzip
import io
import json
import struct
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from bert_helpers import PIECES
from fuzzing import EDITS, VALUES, edited, is_read, places
from helpers import SMALL, SMALL_FAMILIES, random_net, random_pixels, slow_but, write_image
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import vit_jax
from seq2seq.data.labelled import LabelledSet
from seq2seq.data.parallel import TextFiles
from seq2seq.data.plain_text import PlainText
from seq2seq.data.vectors import _read_file as read_vectors
from vit_jax import UserError
from vit_jax.data.audio.preprocessing import Sound
from vit_jax.data.image.decoding import decode
from vit_jax.data.masks.reading import read_mask
from vit_jax.data.media import VIDEOS
from vit_jax.data.points import decoding as point_files
from vit_jax.data.sources import idx, tfrecord
from vit_jax.data.sources.class_lists import read_classes
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.data.text.wordpiece import WordPiece
from vit_jax.data.video.preprocessing import Clips
from vit_jax.io.text_files import read_text, stream_lines
from vit_jax.models.formats.sources import read_source
from vit_jax.weights.checkpoints import seal


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def picture(format, mode="RGB"):
    return saved(lambda x: Image.fromarray(random_pixels(9, 7, 3)).convert(mode).save(x, format))


def recording(format, codec):
    import av

    with av.open(file := io.BytesIO(), "w", format) as container:
        if format == "wav":
            stream = container.add_stream(codec, 8000, layout="mono")
            frames = [av.AudioFrame.from_ndarray(np.int16(random_pixels(1, 600)), "s16", "mono")]
            frames[0].sample_rate = 8000
        else:
            stream = container.add_stream(codec, 10, width=16, height=16)
            frames = map(av.VideoFrame.from_ndarray, random_pixels(3, 16, 16, 3))
        for frame in (*frames, None):
            container.mux(stream.encode(frame))
    return file.getvalue()


def exported_npz():
    with tempfile.TemporaryDirectory() as folder:
        vit_jax.export(random_net("vit", **SMALL), file := Path(folder, "a.npz"), "npz")
        return file.read_bytes()


def workbook():
    book = openpyxl.Workbook()
    for row in (["file", "label"], ["0.png", 1]):
        book.active.append(row)
    return saved(book.save)


def archive(method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as opened:
        for name in ("a/0.png", "b/0.png"):
            opened.writestr(name, picture("png"))
    return file.getvalue()


def heic():
    import pillow_heif

    return saved(pillow_heif.from_pillow(Image.fromarray(random_pixels(9, 7, 3))).save)


def cloud(file):
    return point_files.read_cloud(file, 16)


def labelled(file):
    return LabelledSet(file).read("train")


POINTS = b"0 0 0\n1 0 0\n0 1 0\n0 0 1\n"
READERS = {
    **{
        f"a.{format}": (functools.partial(picture, format), decode)
        for format in ("jpeg", "png", "webp", "tiff", "bmp", "gif", "ppm")
    },
    "a.heic": (heic, decode),
    "mask.png": (lambda: picture("png", "P"), lambda file: read_mask(str(file), None).values),
    "a.wav": (lambda: recording("wav", "pcm_s16le"), Sound(8000, 0.05, 4)),
    "a.mp4": (lambda: recording("mp4", "mpeg4"), Clips((8, 8), frames=2)),
    "a.avi": (lambda: recording("avi", "mpeg4"), Clips((8, 8), frames=2)),
    "a.npy": (lambda: saved(lambda file: np.save(file, np.eye(4))), cloud),
    "a.xyz": (b"x y z\n" + POINTS, cloud),
    "a.off": (b"OFF\n4 2 0\n" + POINTS + b"3 0 1 2\n3 1 2 3\n", cloud),
    "clouds.npz": (
        lambda: saved(lambda x: np.savez(x, points=[np.eye(4)], labels=[0], class_names=["a"])),
        point_files.read_dataset,
    ),
    "weights.npz": (exported_npz, read_source),
    "a.tfrecord": (tfrecord.frame(b"one") * 2, lambda file: list(tfrecord.read_all(file))),
    "train-images-idx3-ubyte": (
        bytes([0, 0, 8, 3, *[0, 0, 0, 2] * 3, *range(8)]),
        lambda file: idx.read_folder(file.parent),
    ),
    "files.csv": (b'file,label,split\n0.png,1,train\n1.png,"2",test\n', open_dataset),
    "lists.csv": (b'file,labels\n0.png,"[\'a\', ""b""]"\n0.png,[]\n', open_dataset),
    "flags.tsv": (b"file\ta\tb\n0.png\t0\t1\n0.png\t1\t1\n", open_dataset),
    "videos.csv": (b"x.mp4 0\ny.mp4 1\n", lambda file: open_dataset(file, media=VIDEOS)),
    "kinetics.csv": (
        b"label,youtube_id,time_start,time_end\na,x,0,1\n",
        lambda file: open_dataset(file, media=VIDEOS),
    ),
    "book.xlsx": (workbook, open_dataset),
    "photos.zip": (archive, open_dataset),
    "memory.tmx": (
        b'<tmx><tu><tuv lang="en"><seg>a</seg></tuv><tuv lang="de"><seg>b</seg></tuv></tu></tmx>',
        lambda file: TextFiles(file, "en", "de").read("train"),
    ),
    "names.txt": (b"0 road 1 2 3\n1 sky #0000ff\n", read_classes),
    "pairs.tsv": (b"en\tde\na\tb\nc\td\n", lambda file: TextFiles(file, "en", "de").read("train")),
    "texts.tsv": (b"sentence\tlabel\na\t0\nb\t1\n", labelled),
    "texts.csv": (b'sentence,label\n"a, b",0\nb,1\n', labelled),
    "texts.jsonl": (b'{"text": "a", "label": 1}\n{"text": "b", "label": "x"}\n', labelled),
    "corpus.txt.gz": (
        gzip.compress(b"= A =\nOne. Two!\n\nThree.\n", mtime=0),
        lambda file: list(PlainText("", [file]).sentences()),
    ),
    "words.vec": (b"2 2\na 1 2\nb 3 4\n", lambda file: read_vectors(file, {"a", "b"}, 2)),
    "tokenizer.json": (
        lambda: WordPiece.of_pieces(PIECES, "").model,
        lambda file: WordPiece(file.read_bytes()).pieces,
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_image(tmp_path_factory.mktemp("readers") / "0.png").parent
    for name in ("x.mp4", "y.mp4", "1.png", "2.png", "3.png"):
        (folder / name).touch()
    (folder / "train-labels-idx1-ubyte").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 2, 0, 1]))
    return folder


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", READERS)
def test_a_damaged_file_is_read_or_clearly_refused(name, folder):
    (sound, read), file, outcomes = READERS[name], folder / name, set()
    file.write_bytes(sound := sound() if callable(sound) else sound)
    assert is_read(read, file)

    @given(EDITS)
    def check(edits):
        file.write_bytes(edited(sound, edits))
        outcomes.add(is_read(read, file))

    check()
    assert False in outcomes


@pytest.mark.parametrize(
    ("name", "sound", "mark", "offset"),
    [
        ("lzma.zip", lambda: archive(zipfile.ZIP_LZMA), b"a/0.png", 20),
        ("bzip2.zip", lambda: archive(zipfile.ZIP_BZIP2), b"a/0.png", 20),
        ("method.zip", archive, b"PK\1\2", 10),
        ("version.xlsx", workbook, b"PK\1\2", 6),
    ],
)
def test_a_zip_file_that_python_cannot_unpack_is_named(name, sound, mark, offset, tmp_path):
    data = bytearray(sound())
    data[data.index(mark) + offset] ^= 0xF0
    (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=f"Cannot (unpack|read the workbook) .*{name}"):
        open_dataset(tmp_path / name)


def test_a_workbook_that_claims_several_disks_is_named(tmp_path):
    locator = b"PK\6\7" + struct.pack("<LQL", 1, 0, 2)
    (tmp_path / "a.xlsx").write_bytes(bytes(60) + locator + b"PK\5\6" + bytes(18))
    with pytest.raises(UserError, match=r"Cannot read the workbook .*a\.xlsx"):
        open_dataset(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("family", "format", "name"),
    slow_but(
        [
            ("vit", "native", "vit_jax.json"),
            ("vit", "transformers", "preprocessor_config.json"),
            *(
                (x, "transformers", "config.json")
                for x in ("vit", "swin", "convnext", "resnet", "bit")
            ),
        ],
        0,
        1,
        2,
    ),
)
def test_any_value_in_a_models_settings_is_used_or_clearly_refused(family, format, name, tmp_path):
    options = SMALL_FAMILIES.get(family, SMALL) | ({"width": 8} if family == "bit" else {})
    vit_jax.export(random_net(family, **options), tmp_path, format)
    sound, outcomes = (tmp_path / name).read_text(), set()

    @settings(max_examples=20)
    @given(st.data(), VALUES)
    def check(data, value):
        content = json.loads(sound)
        chosen = list(places(content["meaning"] if format == "native" else content))
        holder, key = chosen[data.draw(st.sampled_from(range(len(chosen))))]
        holder[key] = value
        (tmp_path / name).write_text(json.dumps(seal(content) if format == "native" else content))
        outcomes.add(is_read(vit_jax.load, tmp_path))

    check()
    assert False in outcomes


ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
WORDS = st.text("abé東 ,;'", min_size=1).map(lambda x: f"x{' '.join(x.split())}y")


@given(
    st.text(st.characters(codec="utf-8", min_codepoint=1, exclude_characters="\ufeff")),
    ENCODINGS,
    st.booleans(),
)
def test_text_comes_back_as_it_was_written(folder, text, encoding, packed):
    data, file = text.encode(encoding), folder / "text"
    file.write_bytes(gzip.compress(data) if packed else data)
    assert read_text(file) == text
    assert "".join(stream_lines(file)) == text.replace("\r\n", "\n").replace("\r", "\n")


def files_and_labels(file):
    data = open_dataset(file)
    return [(Path(file).name, data.classes[label]) for file, label in data.split("all")]


def texts_and_labels(file):
    return list(zip(labelled(file).texts.sources, labelled(file).labels, strict=True))


def sources_and_targets(file):
    pairs = TextFiles(file, "en", "de").read("train")
    return list(zip(pairs.sources, pairs.targets, strict=True))


@pytest.mark.parametrize(
    ("header", "read"),
    [
        ("file label", files_and_labels),
        ("text label", texts_and_labels),
        ("en de", sources_and_targets),
    ],
)
@given(
    rows=st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=4),
    encoding=ENCODINGS,
    separator=st.sampled_from(",;\t"),
    end=st.sampled_from(["\n", "\r\n"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    title=st.sampled_from([[], [["Export of May"]], [["Export; May, 2020", ""], []]]),
    empty=st.sampled_from([[], [[]], [["", ""]]]),
)
def test_a_dressed_up_table_reads_as_the_clean_one(
    folder, header, read, rows, encoding, separator, end, case, title, empty
):
    if read is files_and_labels:
        rows = [(f"{n}.png", f"{label}{n}") for n, (_, label) in enumerate(rows)]
    file = folder / ("dressed.tsv" if separator == "\t" else "dressed.csv")
    with file.open("w", encoding=encoding, newline="") as text:
        lines = [*title, case(header).split(), *empty, *rows, *empty]
        csv.writer(text, delimiter=separator, lineterminator=end).writerows(lines)
    assert read(file) == rows


@pytest.mark.parametrize(
    "text",
    [
        "road\n\nsky\n",
        "Name\r\nroad\r\nsky",
        'Our classes;\n;\nID;Class name\n1;sky\n0;"road"',
        "Our classes\n0 road\n1 sky",
        "May 2020\nname,r,g,b\nroad,1,2,3\nsky,4,5,6",
    ],
)
def test_a_list_of_classes_may_have_a_header(text, tmp_path):
    (tmp_path / "classes.txt").write_text(text)
    assert read_classes(tmp_path / "classes.txt")[0] == ["road", "sky"]


def test_colours_are_found_by_their_columns(tmp_path):
    (file := tmp_path / "classes.txt").write_text("B;G;R;Name;Remarks\n3.0;2;1;road;checked")
    assert read_classes(file)[:2] == (["road"], [(1, 2, 3)])
    file.write_text("name,r,g,b\nroad,1,2,\n")
    with pytest.raises(UserError, match="line 2 needs a name, and r, g and b"):
        read_classes(file)
