"""Photos with captions, and images without labels, in every layout."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from bert_helpers import write_table
from helpers import random_pixels, write_class_folders, write_image
from tfds_helpers import prepare

from vit_jax import UserError
from vit_jax.data.captions.reading import open_captions
from vit_jax.data.columns import Columns
from vit_jax.data.identities import of_files
from vit_jax.data.image.decoding import decode
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.data.sources.partly_labelled import open_partly_labelled

CAPTIONS = {f"{n}.png": [f'A café, "number" {n}.', f"Photo {n}"] for n in range(10)}
ROWS = [(name, text) for name, texts in CAPTIONS.items() for text in texts]


@pytest.fixture
def photos(tmp_path):
    return {
        x: write_image(tmp_path / "loose" / x, seed=n).read_bytes() for n, x in enumerate(CAPTIONS)
    }


def place(folder, photos):
    folder.mkdir(parents=True)
    for name, content in photos.items():
        (folder / name).write_bytes(content)


def as_table(root, photos, name="captions.csv", header=("image", "caption"), encoding="utf-8-sig"):
    place(root / "Images", photos)
    rows = (f'{file},"{text.replace(chr(34), 2 * chr(34))}"' for file, text in ROWS)
    (root / name).write_text("\r\n".join([",".join(header), *rows]), encoding)


def as_flickr(root, photos):
    place(root / "Flicker8k_Dataset", photos)
    lines = (f"{file}#{n % 2}\t{text}\n" for n, (file, text) in enumerate(ROWS))
    (root / "Flickr8k.token.txt").write_text("".join(lines))


def as_json_lines(root, photos):
    place(root, photos)
    lines = (json.dumps(dict(file_name=file, text=texts)) for file, texts in CAPTIONS.items())
    (root / "metadata.jsonl").write_text("\n".join(lines))


def as_coco(root, photos):
    place(root / "val2017", photos)
    (root / "annotations").mkdir()
    images = [dict(id=7 * n, file_name=name) for n, name in enumerate(CAPTIONS)]
    texts = [dict(image_id=7 * (n // 2), caption=f"{text}\n") for n, (_, text) in enumerate(ROWS)]
    (root / "annotations/captions_val2017.json").write_text(
        json.dumps(dict(images=images, annotations=texts))
    )
    (root / "annotations/instances_val2017.json").write_text("{}")


def as_parquet(root, photos, **columns):
    root.mkdir()
    columns = columns or dict(TEXT=[text for _, text in ROWS])
    images = [dict(bytes=photos[name], path=name) for name, _ in ROWS]
    pa.parquet.write_table(pa.table(dict(image=images, **columns)), root / "0.parquet")


def as_tar(root, photos, with_text=True):
    root.mkdir()
    with tarfile.open(root / "0.tar", "w") as archive:
        for name, content in photos.items():
            texts = {name.replace("png", "txt"): "\n".join(CAPTIONS[name]).encode()}
            for member, data in ({name: content} | (texts if with_text else {})).items():
                (info := tarfile.TarInfo(member)).size = len(data)
                archive.addfile(info, io.BytesIO(data))


def by_photo(examples):
    return {int(x): examples[n][1] for n, x in enumerate(examples.manifest.identities)}


@pytest.mark.parametrize(
    "write",
    [
        *(as_table, as_flickr, as_json_lines, as_coco, as_parquet, as_tar),
        lambda *given: as_table(*given, "captions.txt", encoding="utf-16"),
        lambda *given: as_table(*given, "mine.csv", ("File name", "Description"), "cp1252"),
    ],
)
def test_every_layout_gives_each_photo_once_with_all_its_captions(write, photos, tmp_path):
    write(tmp_path / "data", photos)
    data = open_captions(tmp_path / "data", Columns())
    identities = of_files([str(tmp_path / "loose" / name) for name in CAPTIONS]).tolist()
    expected = dict(zip(identities, CAPTIONS.values(), strict=True))
    assert by_photo(data.splits["all"]) == expected
    train, held = map(by_photo, data.for_training("holdout"))
    assert len(held) == 2 and train | held == expected and not train.keys() & held.keys()


def test_a_photo_that_a_table_puts_into_two_splits_stays_in_training(photos, tmp_path):
    place(root := tmp_path / "data", photos | {"copy.png": photos["0.png"]})
    rows = [("0.png", "a", "train"), ("copy.png", "b", "test"), ("1.png", "c", "test")]
    rows += [("2.png", "d", "test"), ("2.png", "e", "train"), ("3.png", "", "test")]
    write_table(root / "all.tsv", ("file", "caption", "split"), rows)
    splits = open_captions(root, Columns()).splits
    assert [*by_photo(splits["train"]).values()] == [["a", "b"], ["e", "d"]]
    assert [*by_photo(splits["test"]).values()] == [["c"]]


def test_lists_beside_the_table_name_the_splits(photos, tmp_path):
    as_table(root := tmp_path / "data", photos, "captions.txt")
    (root / "Flickr_8k.devImages.txt").write_text("8.png\n9.png\n")
    assert open_captions(root, Columns()).summary().sizes == dict(train=8, val=2)
    (root / "Flickr_8k.trainImages.txt").write_text("0.png\r\n1.png\r\n9.png")
    assert open_captions(root, Columns()).summary().sizes == dict(train=3, val=1)


def test_a_line_that_lacks_flickrs_number_is_not_skipped(photos, tmp_path):
    (file := tmp_path / "loose/a.token").write_text("0.png#0\ta cat\n\n1.png a dog\n")
    with pytest.raises(UserError, match="line 3 needs a file"):
        open_captions(file, Columns())


def test_what_has_no_captions_is_refused(photos, tmp_path):
    as_parquet(tmp_path / "numbers", photos, caption=range(20))
    as_table(tmp_path / "other", photos, "a.csv", ("image", "words"))
    as_table(tmp_path / "twice", photos)
    (tmp_path / "twice/more.csv").write_text("image,caption\n0.png,a\n")
    for name, message in {
        "loose": "Found no captions",
        "numbers": "and no text",
        "other/a.csv": "Choose with columns.caption",
        "twice": "several files of captions",
    }.items():
        with pytest.raises(UserError, match=message):
            open_captions(tmp_path / name, Columns())
    assert len(open_captions(tmp_path / "other", Columns({"caption": "words"})).splits["all"]) == 10


def test_images_alone_are_read_from_every_source(photos, tmp_path):
    as_tar(tmp_path / "tar", photos, with_text=False)
    write_image(tmp_path / "tar/preview.png")
    as_parquet(tmp_path / "parquet", photos)
    write_table(tmp_path / "some.tsv", ("file", "size"), [(f"loose/{n}.png", n) for n in range(3)])
    np.savez(tmp_path / "a.npz", pixels := random_pixels(6, 4, 4, 3))
    files = sorted((tmp_path / "loose").iterdir())
    sizes = {"loose": 10, "tar": 10, "parquet": 20, "some.tsv": 3, "a.npz": 6}
    for source, size in [*((tmp_path / k, x) for k, x in sizes.items()), (pixels, 6), (files, 10)]:
        data = open_dataset(source, columns=Columns(target=None))
        assert not data.classes and len(examples := data.whole_train()) == size
        assert decode(examples[size - 1][0]).width in (4, 20)
    with pytest.raises(UserError, match="images alone"):
        open_dataset(pixels)


def test_images_beside_the_classes_are_trained_on_and_those_of_a_test_split_are_not(tmp_path):
    write_class_folders(tmp_path / "train", dict(red=5, blue=5))
    write_class_folders(tmp_path / "test", dict(red=2, blue=2), seed=1)
    write_class_folders(tmp_path, dict(unlabeled=7), seed=2)
    opened = open_partly_labelled(tmp_path, None, Columns())
    train, held = opened.data.for_training("holdout")
    files = set(opened.with_unlabelled(train).images)
    assert len(files) == 8 + 7 and not files & {*held.images, *opened.data.splits["test"].images}


def test_a_tfds_set_needs_no_label(tmp_path):
    def features(kinds):
        return kinds.FeaturesDict(dict(image=kinds.Image(shape=(4, 4, 3))))

    files = [write_image(tmp_path / f"{n}.png", size=(4, 4), seed=n) for n in range(5)]
    prepare(tmp_path, "bare", features, {"train": [dict(image=str(file)) for file in files]})
    train, held = open_partly_labelled("tfds:bare", tmp_path, Columns()).data.for_training(
        "holdout"
    )
    assert (len(train), len(held), decode(held[0][0]).size) == (4, 1, (4, 4))
