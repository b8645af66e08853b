"""Runs the examples of docs/extending.md as a user would: as files outside the package."""

import json
import re

import numpy as np
import pytest
from helpers import ROOT, run_python

import vit_jax
from vit_jax.main import main


@pytest.fixture
def examples(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "extending.md").read_text()
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_a_users_model_with_batch_norm(examples):
    flags = ["--config.total_steps=150", "--config.accum_steps=2"]
    assert main(["train", "--config=my_model.py", "--workdir=run", *flags]) == 0
    stats = vit_jax.load("run").variables["batch_stats"]["norm"]
    assert np.abs(stats["mean"]).max() > 0.01
    stored = (examples / "run/checkpoints/150/metadata/metadata").read_text()
    assert json.loads(stored)["meaning"]["model"] == "small_cnn"
    assert "my_model" not in stored

    script = (
        "from vit_jax.main import main\n"
        "command = ['evaluate', 'run', '--dataset=digits', '--json']\n"
        "assert main(command) == 2, 'The checkpoint alone imports nothing.'\n"
        "main([*command, '--import=my_model.py'])"
    )
    assert json.loads(run_python("-c", script))["accuracy"] > 0.85


def test_a_users_task(examples, capsys):
    assert main(["train", "--config=my_task.py", "--workdir=run"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["eval/count"] == 25
    assert result["eval/error"] < 0.01
    weights = vit_jax.read_variables("run")["params"]["kernel"]
    np.testing.assert_allclose(weights[:, 0], [1, -2, 3], atol=0.01)
    with pytest.raises(vit_jax.UserError, match="of the task 'regression'"):
        vit_jax.load("run")


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: vit_jax.register_model("vit_b16", dict), "built-in"),
        (lambda: vit_jax.register_model("my.module.Net", dict), "lower-case"),
        (lambda: vit_jax.register_model("net", lambda width: None), "must accept `num_classes`"),
        (lambda: vit_jax.register_task("mine", dict), "subclass of vit_jax.Task"),
        (lambda: vit_jax.register_task("classification", vit_jax.Task), "is taken"),
    ],
)
def test_bad_registrations_are_refused(register, message):
    import vit_jax.tasks

    with pytest.raises(vit_jax.UserError, match=message):
        register()


def test_every_public_name_exists_and_is_documented():
    reference = (ROOT / "docs" / "reference.md").read_text()
    for name in vit_jax.__all__:
        assert getattr(vit_jax, name).__doc__
        assert f"`{name}" in reference
