"""`vit-jax doctor`, and that each of its checks can fail."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from helpers import needs_two_devices

from vit_jax.api import doctor
from vit_jax.api.doctor import computing, training
from vit_jax.layers.kernels import checking, choosing
from vit_jax.layers.kernels.plain import plain
from vit_jax.main import main
from vit_jax.runtime import hardware


@pytest.mark.long
def test_a_sound_machine_passes_and_its_workdir_is_left_as_it_was(tmp_path, capfd):
    (tmp_path / "mine.txt").write_text("mine")
    assert main(["doctor", f"--workdir={tmp_path}", "--json"]) == 0
    printed = capfd.readouterr()
    report = json.loads(printed.out)
    assert [each["ok"] for each in report["checks"]] == [True] * 5
    assert f"jax {jax.__version__}" in report["machine"]["Packages"]
    assert str(tmp_path) not in printed.out and "Training" not in printed.err
    assert [each.name for each in tmp_path.iterdir()] == ["mine.txt"]


def test_a_failed_check_stops_no_other_and_names_no_home(monkeypatch, capsys):
    def crash():
        raise RuntimeError(f"Cannot open {Path.home() / 'driver.so'}\nand so on")

    monkeypatch.setattr(hardware, "unseen_accelerator", lambda: "This machine has a TPU.")
    monkeypatch.setattr(computing, "attention", crash)
    monkeypatch.setattr(training, "sharded_step", lambda: "Fine")
    monkeypatch.setattr(training, "saving", lambda _: "Fine")
    assert main(["doctor"]) == 1
    lines = capsys.readouterr().out.splitlines()[-5:]
    assert ["FAILED" in line for line in lines] == [True, False, True, False, False]
    assert "has a TPU" in lines[0] and "RuntimeError: Cannot open ~/driver.so (" in lines[2]


def test_products_in_fewer_bits_are_found(monkeypatch):
    monkeypatch.setattr(jnp, "matmul", lambda a, b: jax.lax.reduce_precision(a, 8, 7) @ b)
    with pytest.raises(computing.Failed, match="fewer bits"):
        computing.precision()


def test_a_kernel_that_ignores_its_mask_is_found(monkeypatch):
    def careless(inputs, limits):
        return plain(inputs, limits._replace(mask=None))

    trials = {"nothing": checking.Trial(9, 9), "padding": checking.Trial(9, 9, mask=(True,) * 4)}
    monkeypatch.setattr(computing, "_ATTENTIONS", trials)
    monkeypatch.setattr(choosing, "best_kernel", lambda *_: careless)
    monkeypatch.setitem(choosing.NAMES, careless, "a careless kernel")
    with pytest.raises(computing.Failed, match=r"^With padding, a careless kernel fails"):
        computing.attention()


@pytest.mark.long
@needs_two_devices
def test_a_step_that_loses_a_part_of_its_batch_is_found(monkeypatch):
    real = training.Stepper._learn

    def forgetful(self, variables, optimizer, batch, step):
        if self.mesh.size > 1:
            batch = jax.tree.map(lambda x: jnp.tile(x[:4], (2, *[1] * (x.ndim - 1))), batch)
        return real(self, variables, optimizer, batch, step)

    monkeypatch.setattr(training.Stepper, "_learn", forgetful)
    with pytest.raises(computing.Failed, match="off by"):
        training.sharded_step()


def test_a_workdir_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    for module, check in ((computing, "attention"), (training, "sharded_step")):
        monkeypatch.setattr(module, check, lambda: "Fine")
    (file := tmp_path / "file").write_text("mine")
    *_, saving = doctor.examine(file)
    assert not saving.ok and str(file.name) in saving.detail and file.read_text() == "mine"
