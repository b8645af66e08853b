import io
import json
import re
import sys

import pytest
from helpers import ROOT, run_python, tiny_command, train_tiny
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData

import vit_jax
from vit_jax.core import progress
from vit_jax.data.sources import tfrecord
from vit_jax.training.workdir import loggers


def test_a_logger_gets_every_line_and_a_broken_one_costs_nothing(
    colours, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(loggers, "LOGGERS", {})
    calls = []

    class Keeper:
        def __init__(self, workdir, fields):
            calls.append((workdir, fields["model.depth"]))

        def log(self, step, values):
            calls.append({"step": step, **values})

        def close(self):
            calls.append("closed")

    vit_jax.register_logger("broken", lambda *_: object())
    vit_jax.register_logger("keeper", Keeper)
    train_tiny(tmp_path, colours)
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert calls == [(str(tmp_path), 1), *lines, "closed"]
    assert capsys.readouterr().err.count("The logger 'broken' failed") == 1


def test_tensorboard_gets_the_hyperparameters(trained):
    (file,) = trained.glob("events.*")
    values = (
        x for record in tfrecord.read_all(file) for x in Event.FromString(record).summary.value
    )
    (start,) = (x for x in values if x.metadata.plugin_data.plugin_name == "hparams")
    fields = HParamsPluginData.FromString(start.metadata.plugin_data.content).session_start_info
    assert fields.hparams["base_lr"].number_value == 0.02
    assert fields.hparams["optimizer"].string_value == "adamw"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_only_a_terminal_gets_a_bar(is_terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    stream.isatty = lambda: is_terminal
    shown = progress.Progress("Counting", 4)
    shown.reach(1)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    shown.reach(2, "so far")
    shown.close()
    assert ("\r" in stream.getvalue()) == is_terminal
    assert is_terminal or re.fullmatch(r"Counting: 2 of 4 in .* left, so far\n", stream.getvalue())


@pytest.mark.long
def test_the_manuals_logger_for_weights_and_biases(colours, tmp_path, monkeypatch):
    page = (ROOT / "docs/experiments.md").read_text()
    (tmp_path / "tracking.py").write_text(re.search(r"# tracking.py\n(.*?)```", page, re.S)[1])
    for name, value in dict(MODE="offline", ERROR_REPORTING="false").items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    for name in ("WANDB_BASE_URL", "HTTPS_PROXY"):  # So that nothing can leave this machine.
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    command = tiny_command(tmp_path / "run", colours)
    run_python("-m", "vit_jax.main", *command, "--import=tracking.py", devices=2, cwd=tmp_path)
    (stored,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(word in stored.read_bytes() for word in (b"eval/accuracy", b"base_lr"))
