import json
import math
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import (
    TINY_RUN,
    assert_close,
    assert_trees_close,
    metrics,
    saved_steps,
    snapshot,
    tiny_command,
    train_tiny,
    write_class_folders,
)

import vit_jax
from vit_jax.runtime import hardware
from vit_jax.tasks.classification.task import Classification
from vit_jax.training import loop, run
from vit_jax.training.evaluation import Evaluator
from vit_jax.training.task import create_task


def test_a_run_learns_and_leaves_its_records(trained):
    losses = metrics(trained, "train/loss")
    assert [step for step, _ in losses] == list(range(1, 13))
    assert losses[0][1] == pytest.approx(math.log(3))
    assert metrics(trained, "eval/accuracy") == [(12, 1.0)]
    assert metrics(trained, "eval/count") == [(12, 7)]
    config = json.loads((trained / "config.json").read_text())
    assert (config["num_classes"], config["train_size"], config["resolution"]) == (3, 24, [8, 12])
    assert "encoder/block_0/mlp/up/kernel" in (trained / "parameters.txt").read_text()
    (events,) = trained.glob("events.out.tfevents.*")
    assert events.read_bytes().count(b"train/loss") == 12


def test_loading_gives_the_trainers_own_logits(trained, colours):
    net = vit_jax.load(trained)
    assert net.labels == ["blue", "green", "red"]
    files = sorted(colours.glob("test/*/*"))
    log_p = np.asarray(jax.nn.log_softmax(net(np.stack([net.preprocess(f) for f in files]))))
    losses = [-row[net.labels.index(f.parent.name)] for f, row in zip(files, log_p, strict=True)]
    assert_close(np.mean(losses), metrics(trained, "eval/loss")[0][1], 1e-6)
    earlier = vit_jax.load(trained / "checkpoints" / "6").variables["params"]["head"]["kernel"]
    assert not np.array_equal(earlier, net.variables["params"]["head"]["kernel"])


@pytest.mark.slow
def test_intervals_and_a_relative_workdir_are_honoured(tmp_path, colours, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    intervals = dict(checkpoint_every=3, eval_every=5, log_every=100, keep_checkpoints=2)
    result = train_tiny("runs/a", colours, **intervals)
    assert saved_steps("runs/a") == [9, 12]
    assert [step for step, _ in metrics("runs/a", "eval/accuracy")] == [5, 10, 12]
    assert re.search(r"left, loss [\d.]+, [\d.]+ images/s", capsys.readouterr().err)

    before = snapshot(tmp_path)
    assert train_tiny("runs/a", colours, **intervals) == result
    assert "Nothing to do" in capsys.readouterr().err
    assert snapshot(tmp_path) == before


def test_the_host_reads_the_device_only_at_log_steps(tmp_path, colours, monkeypatch):
    reads, read_back = [], loop._read_back
    monkeypatch.setattr(loop, "_read_back", lambda *args: reads.append(args[1]) or read_back(*args))
    values = []
    array_type = type(jax.numpy.zeros(1))
    original = array_type._value
    spy = property(lambda array: values.append(len(reads)) or original.fget(array))
    monkeypatch.setattr(array_type, "_value", spy)
    train_tiny(tmp_path, colours, log_every=12, checkpoint_every=12)
    assert reads == [12]
    assert values.count(0) <= 1 < len(values), "Only the starting step is read before step 12."


def test_sigmoid_loss_starts_from_the_head_bias():
    config = vit_jax.load_config(
        "pretrain:imagenet", resolution=16, model=dict(name="vit_ti16", depth=1)
    )
    task = create_task(config, planning=True)
    batch = {"input": np.zeros((2, 16, 16, 3), np.uint8), "label": np.array([0, 999])}
    key = jax.random.key(0)
    total = jax.jit(lambda: task.loss(task.init(key), batch, key).total)()
    assert total / 2 == pytest.approx(10.0454, abs=1e-4)


def test_label_smoothing_spreads_its_share_over_all_classes(trained):
    config = vit_jax.load_config(trained / "config.json", label_smoothing=0.3)
    task, net = create_task(config), vit_jax.load(trained)
    batch = task.batches()[0]
    log_p = np.asarray(jax.nn.log_softmax(net(net.preprocess.normalize(batch["input"]))))
    expected = -(0.7 * log_p[range(8), batch["label"]] + 0.1 * log_p.sum(1)).sum()
    assert_close(
        jax.jit(lambda: task.loss(net.variables, batch, jax.random.key(0)).total)(), expected
    )


@pytest.mark.long
def test_a_killed_run_continues_bit_for_bit(tmp_path, colours):
    noisy = {"model.dropout": 0.1, "total_steps": 6, "checkpoint_every": 3}
    train_tiny(tmp_path / "whole", colours, **noisy)

    # The process stalls when it is about to log step 5, and is killed once step 3 is saved.
    script = (
        "import sys, time; from vit_jax.main import main; from vit_jax.training import loop\n"
        "read = loop._read_back\n"
        "loop._read_back = lambda m, step: time.sleep(600) if step == 5 else read(m, step)\n"
        "main(sys.argv[1:])"
    )
    cut = tmp_path / "cut"
    with subprocess.Popen(
        [sys.executable, "-c", script, *tiny_command(cut, colours, **noisy)]
    ) as job:
        try:
            while not ((cut / "checkpoints/3").exists() and len(metrics(cut, "train/loss")) == 4):
                assert job.poll() is None
                time.sleep(0.1)
        finally:
            job.kill()
    with open(cut / "metrics.jsonl", "a") as file:
        file.write('{"step": 5, "tra')
    (cut / "checkpoints" / "6.orbax-checkpoint-tmp").mkdir()
    (cut / "checkpoints" / "6.partial").touch()

    train_tiny(cut, colours, **noisy)
    assert_trees_close(vit_jax.read_variables(cut), vit_jax.read_variables(tmp_path / "whole"), 0)
    assert metrics(cut, "train/loss") == metrics(tmp_path / "whole", "train/loss")


@pytest.fixture
def halfway(trained, tmp_path):
    """The workdir of `trained` as it was at step 6."""
    workdir = shutil.copytree(trained, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints" / "12")
    return workdir


@pytest.mark.long
def test_mesh_accumulation_and_logging_may_change(halfway, trained, colours):
    changed = {"accum_steps": 2, "log_every": 3, "model.scan": True, "model.remat": True}
    train_tiny(halfway, colours, **changed, **{"mesh.fsdp": min(jax.device_count(), 2)})
    assert [step for step, _ in metrics(halfway, "train/loss")] == [1, 2, 3, 4, 5, 6, 9, 12]
    assert_close(metrics(halfway, "eval/loss"), metrics(trained, "eval/loss"), 1e-6)
    assert (halfway / "config.json").read_text() == (trained / "config.json").read_text()


def test_a_resume_reads_the_stored_config_and_not_todays_defaults(
    halfway, trained, colours, monkeypatch
):
    from vit_jax.configs import pretrain

    def later_release(recipe=pretrain.digits):
        return vit_jax.load_config(recipe(), weight_decay=0.9, seed=5)

    monkeypatch.setitem(pretrain.RECIPES, "digits", later_release)
    train_tiny(halfway, colours)
    assert_trees_close(vit_jax.read_variables(halfway), vit_jax.read_variables(trained), 0)


def test_config_json_is_a_config(halfway, trained):
    vit_jax.train(halfway / "config.json", halfway)
    assert_trees_close(vit_jax.read_variables(halfway), vit_jax.read_variables(trained), 0)


def test_a_fault_in_the_last_evaluation_costs_no_training(tmp_path, colours, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "__call__", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train_tiny(tmp_path, colours)
    assert saved_steps(tmp_path) == [6, 12]
    assert train_tiny(tmp_path, colours)["eval/count"] == 7


def test_a_non_finite_loss_names_its_step_and_keeps_the_last_sound_checkpoint(
    tmp_path, colours, monkeypatch
):
    batches, loss = Classification.batches, Classification.loss

    def poisoned(task):
        return batches(task).map_with_index(
            lambda index, batch: batch | {"factor": np.full(8, np.nan if index == 7 else 1)}
        )

    def scaled(task, variables, batch, key):
        return vit_jax.Loss(loss(task, variables, batch, key).total * batch["factor"].mean(), 8)

    monkeypatch.setattr(Classification, "batches", poisoned)
    monkeypatch.setattr(Classification, "loss", scaled)
    with pytest.raises(vit_jax.TrainingDiverged, match=r"not finite at step 8\..*checkpoints/6"):
        train_tiny(tmp_path, colours, log_every=100)
    assert saved_steps(tmp_path) == [6]
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(vit_jax.load(tmp_path).variables))


@pytest.mark.slow
def test_weights_that_overflow_are_not_saved(tmp_path, colours):
    with pytest.raises(vit_jax.TrainingDiverged, match=r"after step 1\. No checkpoint"):
        train_tiny(tmp_path, colours, base_lr=1e30, weight_decay=1e30, checkpoint_every=1)
    assert saved_steps(tmp_path) == []


@pytest.mark.slow
def test_a_run_survives_a_lost_file_but_not_other_classes(tmp_path, capsys):
    data = write_class_folders(tmp_path / "data", {"blue": 10, "green": 10, "red": 10})
    train_tiny(tmp_path / "run", data)
    net = vit_jax.load(tmp_path / "run")
    assert vit_jax.evaluate(net, data)["count"] == 6, "Only what training held out."
    assert vit_jax.evaluate(net, data, split="all", include_seen=True)["count"] == 30

    shutil.rmtree(tmp_path / "run" / "checkpoints" / "12")
    (data / "red").rename(data / "pink")
    with pytest.raises(vit_jax.UserError, match="not among the checkpoint's 3"):
        train_tiny(tmp_path / "run", data)
    (data / "pink").rename(data / "red")
    (data / "red" / "0.png").unlink()
    assert train_tiny(tmp_path / "run", data)["step"] == 12
    assert "has changed since the checkpoint" in capsys.readouterr().err
    scores = vit_jax.evaluate(net, data, split="all")
    assert scores["count"] + scores["seen"] == 29 and scores["count"] in (5, 6)


def test_a_run_resumes_from_another_folder_and_after_its_data_moved(tmp_path, colours, monkeypatch):
    shutil.copytree(colours, tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    first = train_tiny("run", "data")
    monkeypatch.chdir(tmp_path / "run")
    assert train_tiny(".", "../data") == vit_jax.train("config.json", ".") == first
    with pytest.raises(vit_jax.UserError, match="holds another run: dataset"):
        train_tiny(".", colours)
    (tmp_path / "data").rename(tmp_path / "moved")
    assert train_tiny(".", tmp_path / "moved") == first


def test_the_first_command_still_works_after_an_early_relaunch(tmp_path, colours, monkeypatch):
    monkeypatch.setattr(run, "_train", lambda *_: None)
    train_tiny(tmp_path, colours)
    before = (tmp_path / "config.json").read_text()
    vit_jax.train(tmp_path / "config.json", tmp_path)
    assert json.loads((tmp_path / "config.json").read_text()) == json.loads(before)
    train_tiny(tmp_path, colours)


def test_a_run_that_failed_on_a_file_before_any_checkpoint_starts_again_without_it(tmp_path):
    data = write_class_folders(tmp_path / "data", {"blue": 10, "green": 10, "red": 10})
    fields = dict(dataset=data, **TINY_RUN)
    task = create_task(vit_jax.load_config("pretrain:digits", **fields))
    order = vit_jax.training_batches(task.train.images, lambda f, _: {"f": f}, batch=8, seed=0)
    second_batch = Path(order[1]["f"][0])
    second_batch.write_text("")
    with pytest.raises(vit_jax.UserError, match=re.escape(str(second_batch))):
        train_tiny(tmp_path / "run", data, max_unreadable=0)
    second_batch.unlink()
    assert train_tiny(tmp_path / "run", data)["step"] == 12


@pytest.mark.slow
def test_bfloat16_training_keeps_float32_weights(tmp_path, colours):
    assert train_tiny(tmp_path, colours, dtype="bfloat16")["eval/accuracy"] == 1
    leaves = jax.tree.leaves(vit_jax.read_variables(tmp_path))
    assert {leaf.dtype.name for leaf in leaves} == {"float32"}


def test_accumulation_is_derived_from_the_devices_memory(tmp_path, colours, monkeypatch):
    monkeypatch.setattr(run, "_train", lambda *_: None)

    def derived(memory):
        monkeypatch.setattr(hardware, "device_memory", lambda: memory)
        train_tiny(tmp_path / str(memory), colours, accum_steps=None, batch=64)
        return json.loads((tmp_path / str(memory) / "config.json").read_text())["accum_steps"]

    assert 1 == derived(10**9) < derived(300_000) < derived(1) == 64 // jax.device_count()


@pytest.mark.parametrize("name", ["parameters.txt", "best"])
def test_a_workdir_never_replaces_a_file_of_the_users(tmp_path, colours, name):
    (tmp_path / name).write_text("my notes")
    with pytest.raises(vit_jax.UserError, match=f"holds {name} from another"):
        train_tiny(tmp_path, colours)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["my notes"]
