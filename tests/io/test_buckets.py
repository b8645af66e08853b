"""gs:// through the real clients, against a stand-in on loopback."""

import shutil

import pytest
from etils.epath import gpath
from helpers import (
    assert_trees_close,
    flip_weight_bit,
    metrics,
    saved_steps,
    train_tiny,
    write_class_folders,
)
from text_helpers import toy_pairs, write_split
from tfds_helpers import prepare_images

import vit_jax
from seq2seq.data.corpus import Corpus
from vit_jax.data import cache
from vit_jax.data.image.decoding import decode
from vit_jax.data.sources.layouts import open_dataset
from vit_jax.io import cloud
from vit_jax.io.files import any_path
from vit_jax.training.workdir import lock


@pytest.fixture(autouse=True)
def quick_lease(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)


@pytest.mark.slow
def test_a_run_with_data_and_workdir_in_a_bucket_equals_a_local_one(bucket, colours, trained):
    shutil.copytree(colours, bucket.folder / "data")
    workdir, data, stored = f"{bucket.url}/runs/a", f"{bucket.url}/data", bucket.folder / "runs/a"
    train_tiny(workdir, data, checkpoint_every=3)
    assert saved_steps(stored) == [6, 9, 12]
    assert not (stored / lock.LEASE_FILE).exists()

    # Step 12 is damaged, and the save of step 9 was cut short.
    flip_weight_bit(stored / "checkpoints/12")
    (stored / "checkpoints/9.partial").touch()
    assert train_tiny(workdir, data, checkpoint_every=3)["eval/accuracy"] == 1
    assert saved_steps(stored) == [6, 9, 12]
    assert (stored / "damaged/12/metadata/metadata").exists()
    assert metrics(stored, "train/loss") == metrics(trained, "train/loss")
    assert len(list(stored.glob("events.out.tfevents.*"))) == 2
    net = vit_jax.load(f"{workdir}/best")
    assert_trees_close(net.variables, vit_jax.read_variables(trained), 0)
    assert vit_jax.evaluate(net, data)["count"] == 7

    bucket.server.refused = ("checkpoints/12/variables",)
    with pytest.raises(vit_jax.UserError, match="Cannot read the checkpoint"):
        train_tiny(workdir, data, checkpoint_every=3)
    assert saved_steps(stored) == [6, 9, 12], "A refused request is no damage."


@pytest.mark.parametrize("kind", ["array_record", "tfrecord"])
def test_tfds_in_a_bucket(bucket, colours, kind):
    prepare_images(bucket.folder / "tfds", colours, kind=kind)
    there, here = (open_dataset("tfds:colours", f"{r}/tfds") for r in (bucket.url, bucket.folder))
    for remote, local in zip(there.split("train"), here.split("train"), strict=True):
        assert (remote[0].data, remote[1]) == (local[0].data, local[1])


def test_tensorflow_is_passed_by_where_it_is_installed(bucket, tmp_path, monkeypatch):
    (tmp_path / "tensorflow.py").write_text("raise RuntimeError('epath chose TensorFlow.')")
    (bucket.folder / "file").write_bytes(b"abc")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("EPATH_USE_TF", raising=False)
    for cached in (gpath._is_tf_installed, cloud.filesystem, cloud._check_bucket):
        cached.cache_clear()
    assert gpath._is_tf_installed()  # As after the user's own use of epath.
    with any_path(f"{bucket.url}/file").open("rb") as file:
        assert (file.seek(1), file.read()) == (1, b"bc")


def test_tables_and_text_in_a_bucket(bucket, colours):
    shutil.copytree(colours / "test", bucket.folder / "table/images")
    (bucket.folder / "table/labels.csv").write_text("file,label\nred/0.png,a\ngreen/1.png,b\n")
    image, label = open_dataset(f"{bucket.url}/table").split("all")[1]
    assert (decode(image).tobytes(), label) == (decode(colours / "test/green/1.png").tobytes(), 1)
    (bucket.folder / "text").mkdir()
    write_split(bucket.folder / "text", "train", toy_pairs(5, 0))
    pairs = Corpus(f"{bucket.url}/text", "en", "de").read("train")
    assert list(zip(pairs.sources, pairs.targets, strict=True)) == toy_pairs(5, 0)


def test_a_cache_in_a_bucket_spares_a_new_machine_the_listing(bucket, tmp_path, monkeypatch):
    write_class_folders(bucket.folder / "data", {"blue": 3, "red": 2})
    monkeypatch.setattr(cache, "LEAST_BYTES", 0)
    monkeypatch.setenv("VIT_JAX_CACHE", f"{bucket.url}/cache")
    seen = []

    def is_deep(request):
        return "prefix=data" in request and "delimiter=/" not in request

    for machine in "ab":
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / machine))
        bucket.server.requests.clear()
        files = list(open_dataset(f"{bucket.url}/data").split("all").images)
        seen.append((len(files), any(is_deep(path) for _, path in bucket.server.requests)))
    assert seen == [(5, True), (5, False)]
    write_class_folders(bucket.folder / "data", {"green": 1})
    assert open_dataset(f"{bucket.url}/data").classes == ("blue", "green", "red")
    (bucket.folder / "data/red/0.png").unlink()
    shutil.rmtree(bucket.folder / "cache")
    assert len(open_dataset(f"{bucket.url}/data").split("all")) == 5


def test_a_lease_keeps_a_second_trainer_out_but_not_an_heir(bucket):
    workdir = any_path(f"{bucket.url}/run")
    with lock.WorkdirLock(workdir) as first, lock.WorkdirLock(workdir) as second:
        first.acquire()
        with pytest.raises(vit_jax.UserError, match=r"Another trainer \(process \d+ on"):
            second.acquire()
        first.check()
        first._released.set()  # Its beat stops, as that of a killed or frozen process does.
        first._heart.join()
        second.acquire()
        with pytest.raises(vit_jax.UserError, match="over, so this one stops"):
            first.check()
        second.check()


def test_a_wrong_url_is_named(bucket, colours):
    with pytest.raises(vit_jax.UserError, match=r"Cannot open the bucket gs://absent \(not found"):
        train_tiny("gs://absent/run", colours)
    write_class_folders(bucket.folder / "photos", {"red": 1})
    with pytest.raises(vit_jax.UserError, match=f"Did you mean '{bucket.url}/photos'"):
        open_dataset(f"{bucket.url}/fotos")
    with pytest.raises(vit_jax.UserError, match="Only gs:// works"):
        train_tiny("s3://some/run", colours)
