"""Prepares small data sets with TFDS itself, which needs no TensorFlow for encoded images."""

import json

from array_record.python.array_record_module import ArrayRecordReader

from vit_jax.data.sources import tfrecord


def prepare(data_dir, name, features, splits, *, kind="array_record", config=None, version="1.0.0"):
    """`splits` has a list of examples for each name. Gives the version's folder."""
    import tensorflow_datasets as tfds

    class Toy(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version(version)
        BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=config)] if config else []

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=features(tfds.features))

        def _split_generators(self, _):
            return {split: enumerate(examples) for split, examples in splits.items()}

        def _generate_examples(self):
            raise AssertionError

    Toy.name = name
    builder = Toy(data_dir=str(data_dir), file_format="array_record")
    shards = min(2, *map(len, splits.values()))
    options = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    with tfds.core.utils.temporary_assignment(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True):
        builder.download_and_prepare(download_config=options)
    folder = data_dir / name / (config or "") / version
    if kind == "tfrecord":
        _convert(folder)
    return folder


def _convert(folder):
    """TFDS writes TFRecord only through TensorFlow."""
    for file in folder.glob("*.array_record-*"):
        records = ArrayRecordReader(str(file)).read_all()
        converted = file.with_name(file.name.replace("array_record", "tfrecord"))
        converted.write_bytes(b"".join(map(tfrecord.frame, records)))
        file.unlink()
    info = json.loads((folder / "dataset_info.json").read_text())
    (folder / "dataset_info.json").write_text(json.dumps(info | {"fileFormat": "tfrecord"}))


def prepare_images(data_dir, source, *, name="colours", **options):
    """From the `colours` fixture: its test/ becomes "validation", and "test" has no labels."""

    def examples(folder, secret=False):
        files = sorted(source.glob(f"{folder}/*/*"))
        return [{"picture": str(f), "kind": -1 if secret else f.parent.name} for f in files]

    def features(kinds):
        label = kinds.ClassLabel(names=["blue", "green", "red"])
        return kinds.FeaturesDict({"picture": kinds.Image(), "kind": label})

    splits = dict(train=examples("train"), validation=examples("test"), test=examples("test", True))
    return prepare(data_dir, name, features, splits, **options)


def prepare_text(data_dir, splits, **options):
    examples = {k: [dict(en=en, de=de) for en, de in pairs] for k, pairs in splits.items()}
    return prepare(
        data_dir, "wmt_toy", lambda kinds: kinds.Translation(("de", "en")), examples, **options
    )
