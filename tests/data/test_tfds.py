import json
import shutil
import sys

import numpy as np
import pytest
from helpers import metrics, train_tiny
from PIL import Image
from text_helpers import toy_pairs
from tfds_helpers import prepare, prepare_images, prepare_text

import vit_jax
from seq2seq.data.corpus import Corpus
from vit_jax.data.image.decoding import decode
from vit_jax.data.sources import tfrecord
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.main import main

KINDS = ["array_record", "tfrecord"]


@pytest.fixture(scope="module")
def data_dirs(tmp_path_factory, colours):
    folders = {kind: tmp_path_factory.mktemp(kind) for kind in KINDS}
    for kind, folder in folders.items():
        prepare_images(folder, colours, kind=kind)
    return folders


def contents(examples):
    return [(image.data, int(label)) for image, label in examples]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "split", ["train", "train[:50%]", "train[5:19]", "train[-3:]", "train[20:]+validation[:2]"]
)
def test_slices_are_those_of_tfds_itself(data_dirs, kind, split):
    import tensorflow_datasets as tfds

    builder = tfds.builder_from_directory(data_dirs["array_record"] / "colours/1.0.0")
    source = builder.as_data_source(split, decoders={"picture": tfds.decode.SkipDecoding()})
    expected = [(each["picture"], each["kind"]) for each in source]
    assert contents(open_dataset("tfds:colours", data_dirs[kind]).split(split)) == expected
    assert "tensorflow" not in sys.modules


def test_a_tfrecord_is_framed_as_tensorboardx_frames_it(tmp_path):
    from tensorboardX.record_writer import RecordWriter

    writer = RecordWriter(str(tmp_path / "file"))
    for record in (records := [b"", b"abc", bytes(range(256))]):
        writer.write(record)
    writer.close()
    assert list(tfrecord.read_all(tmp_path / "file")) == records
    assert (tmp_path / "file").read_bytes() == b"".join(map(tfrecord.frame, records))


@pytest.mark.slow
def test_train_on_a_slice_and_evaluate_where_there_are_labels(data_dirs, tmp_path, capsys):
    folder = data_dirs["tfrecord"]
    slices = dict(train_split="train[:75%]", eval_split="train[75%:]")
    train_tiny(tmp_path, "tfds:colours", tfds_data_dir=folder, **slices)
    assert "are trained on" not in capsys.readouterr().err
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["dataset"], config["train_size"]) == ("tfds:colours", 18)
    assert metrics(tmp_path, "eval/count") == [(12, 6)]

    command = ["evaluate", str(tmp_path), "--dataset=tfds:colours", f"--tfds-data-dir={folder}"]
    assert main([*command, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["accuracy"], result["count"]) == (1, 7)
    assert main([*command, "--split=test"]) == 2
    assert "has no label" in capsys.readouterr().err


def test_the_holdout_is_not_trained_on_and_an_overlap_is_left_out(data_dirs):
    data = open_dataset(data_dirs["array_record"] / "colours/1.0.0")
    rest, held = data.for_training("holdout")
    assert (contents(rest) + contents(held), len(held)) == (contents(data.split("train")), 4)
    assert contents(data.split("val[:3]")) == contents(data.split("validation"))[:3]
    memory = data.split("train[:3]+train[7:-2]").remembered()
    every = contents(data.split("train"))
    assert contents(data.split("train[1:]").unseen(memory)) == every[3:7] + every[-2:]
    assert contents(data.knowing(memory).split("holdout")) == every[-2:]
    assert len(data.split("val").unseen(memory)) == len(data.split("val"))


def test_images_go_through_the_one_decoder(tmp_path):
    palette = Image.fromarray(np.uint8([[0, 1], [1, 0]]), "P")
    palette.putpalette([250, 0, 0, 0, 0, 250])
    palette.save(tmp_path / "palette.png")

    def features(kinds):
        image = kinds.Image(shape=(2, 2, 3))
        return kinds.FeaturesDict({"image": image, "label": kinds.ClassLabel(num_classes=2)})

    prepare(
        tmp_path, "odd", features, {"train": [dict(image=str(tmp_path / "palette.png"), label=1)]}
    )
    data = open_dataset("tfds:odd", tmp_path)
    assert np.asarray(decode(data.split("train")[0][0]))[0].tolist() == [[250, 0, 0], [0, 0, 250]]
    assert (data.classes, data.split("train").fixed_shape()) == (("0", "1"), (2, 2, 3))


@pytest.mark.parametrize("kind", KINDS)
def test_wmt(tmp_path, kind, monkeypatch):
    splits = {"train": toy_pairs(40, 0), "validation": toy_pairs(5, 1)}
    prepare_text(tmp_path, splits, config="de-en", kind=kind)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    train, held = map(Corpus("tfds:wmt_toy/de-en", "en", "de").read, ("train", "val"))
    for pairs, expected in ((train, splits["train"]), (held, splits["validation"])):
        assert sorted(zip(pairs.sources, pairs.targets, strict=True)) == sorted(expected)
    backwards = Corpus("tfds:wmt_toy", "de", "en").read("train[15:25]")
    assert backwards.sources == train.targets[15:25]
    with pytest.raises(vit_jax.UserError, match="no text in 'fr', only: de, en"):
        Corpus("tfds:wmt_toy", "en", "fr")
    with pytest.raises(vit_jax.UserError, match="needs one Image feature"):
        open_dataset("tfds:wmt_toy")


def test_versions_and_configs(tmp_path, colours):
    for config, version in (("a", "1.9.0"), ("a", "1.10.0"), ("b", "1.0.0")):
        prepare_text(tmp_path, {"train": [(config, version)]}, config=config, version=version)

    def first(name):
        return list(Corpus(name, "en", "de", tmp_path).read("train").interleaved())

    assert first("tfds:wmt_toy/a") == ["a", "1.10.0"]
    assert first("tfds:wmt_toy/a:1.9.*") == ["a", "1.9.0"]
    shutil.rmtree(tmp_path / "wmt_toy/.config")
    with pytest.raises(vit_jax.UserError, match="Name one: tfds:wmt_toy/a, tfds:wmt_toy/b"):
        first("tfds:wmt_toy")
    with pytest.raises(vit_jax.UserError, match=r"only version 1\.0\.0"):
        first("tfds:wmt_toy/b:2.0.0")


def test_an_unprepared_set_gets_its_command(tmp_path):
    with pytest.raises(vit_jax.UserError) as raised:
        open_dataset("tfds:imagenet2012", tmp_path / "my data")
    flags = f"'--data_dir={tmp_path}/my data' --file_format=array_record"
    assert f"\n  tfds build imagenet2012 {flags} --manual_dir=FOLDER\n" in str(raised.value)
    assert not list(tmp_path.iterdir())
    with pytest.raises(vit_jax.UserError, match="must look like"):
        open_dataset("tfds:../x; ls")


@pytest.mark.parametrize("split", ["nope", "train[", "train[:200%]"])
def test_a_wrong_split_is_named(data_dirs, split):
    with pytest.raises(vit_jax.UserError, match=r"has no split.*train\[:90%\]"):
        open_dataset("tfds:colours", data_dirs["tfrecord"]).split(split)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fault", ["missing", "cut", "flipped"])
def test_a_damaged_shard_is_named(data_dirs, tmp_path, kind, fault):
    folder = shutil.copytree(data_dirs[kind], tmp_path / "copy")
    shard = max(folder.rglob("colours-train.*"))
    data = bytearray(shard.read_bytes())
    data[600] ^= 1
    shard.write_bytes(data[:700] if fault == "cut" else data)
    if fault == "missing":
        shard.unlink()
    with pytest.raises(vit_jax.UserError, match=shard.name):
        contents(open_dataset("tfds:colours", folder).split("train"))


def test_tfrecords_are_indexed_once(data_dirs, monkeypatch):
    first = contents(open_dataset("tfds:colours", data_dirs["tfrecord"]).split("train"))
    monkeypatch.setattr(tfrecord, "find_bounds", None)
    assert contents(open_dataset("tfds:colours", data_dirs["tfrecord"]).split("train")) == first
