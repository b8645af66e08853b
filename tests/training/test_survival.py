"""Damage, kills, signals, a full disk and a second trainer."""

import errno
import os
import random
import shutil
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    assert_trees_close,
    flip_weight_bit,
    metrics,
    saved_steps,
    slow_but,
    snapshot,
    start_command,
    tiny_command,
    train_tiny,
    wait_for_step,
)
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec

import vit_jax
from vit_jax.data.image.decoding import decode
from vit_jax.runtime import meshes
from vit_jax.tasks.classification.task import Classification
from vit_jax.training import loop
from vit_jax.training.evaluation import Evaluator
from vit_jax.training.workdir.lock import WorkdirLock
from vit_jax.weights import checkpoints, checksums

METADATA = "metadata/metadata"


@pytest.fixture
def workdir(trained, tmp_path):
    """A copy of the finished run, with the checkpoints 6 and 12."""
    return shutil.copytree(trained, tmp_path / "run")


def assert_same_run(workdir, undisturbed):
    assert_trees_close(vit_jax.read_variables(workdir), vit_jax.read_variables(undisturbed), 0)
    for name in ("train/loss", "eval/loss"):
        assert metrics(workdir, name) == metrics(undisturbed, name)


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def data_file(checkpoint):
    return max((checkpoint / "variables").rglob("d/*"), key=lambda file: file.stat().st_size)


DAMAGE = {
    "flipped weight": flip_weight_bit,
    "flipped momentum": lambda folder: flip_weight_bit(folder, "optimizer"),
    "flipped label": lambda folder: edit(folder / METADATA, "green", "greeo"),
    "flipped version": lambda folder: edit(folder / METADATA, 'version": 1', 'version": 0'),
    "truncated": lambda folder: os.truncate(data_file(folder), 100),
    "missing data": lambda folder: data_file(folder).unlink(),
    "missing metadata": lambda folder: (folder / METADATA).unlink(),
    "empty": lambda folder: (shutil.rmtree(folder), folder.mkdir()),
}


@pytest.mark.parametrize("kind", slow_but(DAMAGE, 0, 2, 4))
def test_a_damaged_checkpoint_is_named_and_set_aside(workdir, trained, colours, kind, capsys):
    newest = workdir / "checkpoints/12"
    DAMAGE[kind](newest)
    damaged = list(snapshot(newest).values())
    if "momentum" not in kind:
        before = vit_jax.read_variables(trained / "checkpoints/6")
        assert_trees_close(vit_jax.load(workdir).variables, before, 0)
        with pytest.raises(vit_jax.UserError, match="checkpoints/12 is damaged"):
            vit_jax.load(newest)
    capsys.readouterr()
    train_tiny(workdir, colours)
    assert f"{newest} is damaged" in capsys.readouterr().err
    assert sorted(map(str, snapshot(workdir / "damaged/12").values())) == sorted(map(str, damaged))
    assert_same_run(workdir, trained)


def test_with_no_sound_checkpoint_only_a_young_run_starts_again(workdir, trained, colours):
    for step in (6, 12):
        flip_weight_bit(workdir / f"checkpoints/{step}")
    before = snapshot(workdir)
    with pytest.raises(vit_jax.UserError, match=r"12 is damaged.*6 is damaged.*No sound one"):
        train_tiny(workdir, colours)
    assert snapshot(workdir) == before
    shutil.rmtree(workdir / "checkpoints/12")
    (workdir / "damaged/6").mkdir(parents=True)
    train_tiny(workdir, colours)
    assert (workdir / "damaged/6.1" / METADATA).exists()
    assert_same_run(workdir, trained)


@pytest.mark.parametrize("version", [2, 99])
def test_a_newer_format_is_refused_and_left_alone(workdir, colours, version):
    edit(workdir / "checkpoints/12" / METADATA, 'version": 1', f'version": {version}')
    before = snapshot(workdir)
    for attempt in (lambda: vit_jax.load(workdir), lambda: train_tiny(workdir, colours)):
        with pytest.raises(vit_jax.UserError, match=rf"format version {version}.*Upgrade"):
            attempt()
    assert snapshot(workdir) == before


def test_a_fault_of_the_file_system_is_no_damage(workdir, colours, monkeypatch):
    def fail(*_, **__):
        raise ValueError(f"Error reading local file: {os.strerror(errno.EIO)}")

    monkeypatch.setattr(checkpoints.ocp.PyTreeCheckpointHandler, "restore", fail)
    with pytest.raises(vit_jax.UserError, match="Cannot read the checkpoint"):
        train_tiny(workdir, colours)
    assert saved_steps(workdir) == [6, 12]


def test_an_old_damaged_checkpoint_is_not_deleted_with_its_age(workdir, colours):
    (workdir / "checkpoints/6" / METADATA).unlink()
    train_tiny(workdir, colours, keep_checkpoints=1)
    assert (saved_steps(workdir), (workdir / "damaged/6/variables").exists()) == ([12], True)


def test_an_unreadable_image_costs_no_steps(tmp_path, colours, monkeypatch):
    batches = Classification.batches

    def spoil(index, batch):
        return decode("absent.png") if index == 8 else batch

    monkeypatch.setattr(Classification, "batches", lambda t: batches(t).map_with_index(spoil))
    with pytest.raises(vit_jax.UserError, match=r"absent\.png"):
        train_tiny(tmp_path, colours)
    assert saved_steps(tmp_path) == [6, 8]


def test_changed_code_is_no_damage(workdir, colours, monkeypatch):
    init = Classification.init
    monkeypatch.setattr(Classification, "init", lambda *args: init(*args) | {"new": jnp.zeros(1)})
    with pytest.raises(vit_jax.UserError, match=r"another model.*differ in new"):
        train_tiny(workdir, colours)
    assert saved_steps(workdir) == [6, 12]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "bool"])
def test_checksums_do_not_depend_on_the_sharding(dtype):
    values = np.random.default_rng(0).normal(0, 2, (4, 300, 256)).astype(jnp.dtype(dtype))
    mesh = meshes.create_mesh()
    for spec in ((), ("data",), (None, None, "data")):
        array = jax.device_put(values, NamedSharding(mesh, PartitionSpec(*spec)))
        assert checksums.summarise({"x": array})["x"] == (checksums.of_numpy(values), True)


@given(st.integers(0, 70_000 - 1), st.integers(0, 31))
def test_a_checksum_sees_any_flipped_bit_and_a_swap(index, bit):
    words = np.arange(70_000, dtype=np.uint32)
    flipped, swapped = words.copy(), words.copy()
    flipped[index] ^= np.uint32(1 << bit)
    swapped[[index, index - 1]] = words[[index - 1, index]]
    assert len({checksums.of_numpy(each) for each in (words, flipped, swapped)}) == 3


def test_the_checksum_of_the_format_stays():
    assert checksums.of_numpy(np.float32([[1, -2], [0.5, 0]])) == 1328623598


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "best"), [("accuracy", 4), ("-accuracy", 10), ("", None)])
def test_the_best_is_kept_beside_the_newest_and_outlives_a_resume(
    tmp_path, colours, monkeypatch, metric, best
):
    scores = iter([0.5, 0.9, 0.6, ZeroDivisionError, 0.7, 0.1, float("nan")])

    def evaluate(*_):
        if (score := next(scores)) is ZeroDivisionError:
            raise score
        return {"accuracy": score}

    monkeypatch.setattr(Evaluator, "__call__", evaluate)
    fields = dict(eval_every=2, checkpoint_every=4, keep_checkpoints=1, best_metric=metric)
    with pytest.raises(ZeroDivisionError):
        train_tiny(tmp_path, colours, **fields)
    train_tiny(tmp_path, colours, **fields)
    assert saved_steps(tmp_path) == ([best, 12] if best else [12])
    if best:
        chosen = vit_jax.read_variables(tmp_path / f"checkpoints/{best}")
        assert_trees_close(vit_jax.load(tmp_path / "best").variables, chosen, 0)


@pytest.mark.parametrize(
    ("number", "raised"),
    slow_but([(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)], 0),
)
@pytest.mark.parametrize("during", slow_but(["training", "evaluation"], 0))
def test_a_signal_saves_first(tmp_path, colours, trained, monkeypatch, number, raised, during):
    read, call, before = loop._read_back, Evaluator.__call__, signal.getsignal(number)
    with monkeypatch.context() as patch, pytest.raises(raised):
        if during == "training":
            patch.setattr(
                loop,
                "_read_back",
                lambda m, s: (s == 4 and signal.raise_signal(number)) or read(m, s),
            )
        else:
            patch.setattr(Evaluator, "__call__", lambda *a: signal.raise_signal(number) or call(*a))
        train_tiny(tmp_path, colours, eval_every=4 if during == "evaluation" else 12)
    assert (saved_steps(tmp_path), metrics(tmp_path, "eval/loss")) == ([4], [])
    assert signal.getsignal(number) == before
    train_tiny(tmp_path, colours)
    assert_same_run(tmp_path, trained)


def test_training_works_outside_the_main_thread(workdir, colours):
    results = []
    thread = threading.Thread(target=lambda: results.append(train_tiny(workdir, colours)))
    thread.start()
    thread.join()
    assert results[0]["step"] == 12


@pytest.mark.slow
def test_kills_at_random_moments_lose_nothing_and_a_second_trainer_is_refused(tmp_path, colours):
    fields = {"total_steps": 60, "checkpoint_every": 2, "eval_every": 7, "log_every": 1}
    train_tiny(tmp_path / "whole", colours, **fields)
    rng, cut = random.Random(0), tmp_path / "cut"
    for step in (5, 15, 30):
        with start_command(tiny_command(cut, colours, **fields)) as job:
            wait_for_step(job, cut, step)
            job.send_signal(signal.SIGSTOP)
            with pytest.raises(vit_jax.UserError, match="Another trainer is running"):
                train_tiny(cut, colours, **fields)
            job.send_signal(signal.SIGCONT)
            time.sleep(rng.uniform(0, 0.5))
    train_tiny(cut, colours, **fields)
    assert_same_run(cut, tmp_path / "whole")
    assert saved_steps(cut) == saved_steps(tmp_path / "whole")


def test_a_second_trainer_harms_nothing(workdir, colours):
    shutil.rmtree(workdir / "checkpoints/12")
    with WorkdirLock(workdir) as lock:
        lock.acquire()
        before = snapshot(workdir)
        with pytest.raises(vit_jax.UserError, match="Another trainer is running"):
            train_tiny(workdir, colours)
        assert snapshot(workdir) == before


@pytest.mark.parametrize("largest", slow_but([3_000, 9_000], 0))
def test_a_failing_write_is_named_and_harms_nothing(workdir, trained, colours, largest, caplog):
    """A limit on the size of files stands in for a full disk: the logs fail, or the checkpoint."""
    resource = pytest.importorskip("resource")
    shutil.rmtree(workdir / "checkpoints/12")
    before, limits = snapshot(workdir / "checkpoints"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest, limits[1]))
    try:
        with pytest.raises(vit_jax.UserError, match=f"Cannot write.*{os.strerror(errno.EFBIG)}"):
            train_tiny(workdir, colours)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not [record for record in caplog.records if record.exc_info]
    assert snapshot(workdir / "checkpoints") == before
    train_tiny(workdir, colours)
    assert_same_run(workdir, trained)
