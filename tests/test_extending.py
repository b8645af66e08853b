"""Runs the manual's examples of extending as a user would: as files outside the package."""

import dataclasses
import json
import re
import runpy

import jax
import numpy as np
import optax
import pytest
from contract import check_contract
from helpers import (
    ROOT,
    assert_close,
    assert_trees_close,
    metrics,
    random_images,
    random_pixels,
    run_python,
)
from step_helpers import configure, one_step, planned

import vit_jax
from vit_jax.core.trees import named_leaves
from vit_jax.layers.roles import Roles
from vit_jax.main import main
from vit_jax.training.optim.optimizers import create_optimizer
from vit_jax.training.task import create_task


@pytest.fixture
def examples(tmp_path, monkeypatch):
    page = "".join((ROOT / "docs" / name).read_text() for name in ("extending.md", "tasks.md"))
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.long
@pytest.mark.parametrize("name", ["gan", "detector", "contrastive", "gated_vit"])
def test_a_users_system_keeps_the_contract(name, examples):
    runpy.run_path("detector.py", run_name="__main__")
    dataset = "squares_test.npz" if name == "detector" else "digits"
    inputs = ["1", "2"] if name == "gan" else ["square.png"]
    check_contract(f"{name}.py", {}, inputs, dataset, examples)


@pytest.mark.long
def test_the_detector_finds_the_square(examples):
    runpy.run_path("detector.py", run_name="__main__")
    vit_jax.train("detector.py", "run")
    (found,) = vit_jax.load("run").predict("square.png")
    np.testing.assert_allclose(found["box"], 32 * np.load("squares_test.npz")["boxes"][0], atol=2)


@pytest.mark.long
def test_a_contrastive_loss_is_the_same_in_parts_and_on_any_mesh(examples):
    losses = []
    for n, fields in enumerate([{}, dict(accum_steps=4), dict(mesh=dict(fsdp=2))]):
        vit_jax.train("contrastive.py", f"run{n}", total_steps=3, dtype="float32", **fields)
        losses.append(metrics(f"run{n}", "train/loss"))
    assert_close(losses[1], losses[0])
    assert_close(losses[2], losses[0])

    flags = ["--config.init=run0", "--config.dataset=digits", "--config.total_steps=1"]
    run_python("-m", "vit_jax.main", "--config=probe", "--workdir=probe", *flags)  # No --import.
    backbone = vit_jax.read_variables("run0")["params"]["backbone"]
    probed = vit_jax.load("probe")
    assert probed.description.model == "vit" and len(probed.labels) == 10
    assert_trees_close(
        {k: v for k, v in probed.variables["params"].items() if k != "head"}, backbone, 0
    )


def test_each_objective_moves_only_its_own_parameters_at_its_own_rate(examples):
    fields = dict(optimizer="adamw", base_lr=1e-4, warmup_steps=0, total_steps=1, train_size=9)
    stepper = planned(
        "gan.py", num_classes=10, resolution=8, preprocess=dict(channels=1), **fields
    ).stepper
    before = named_leaves(jax.device_get((state := stepper.create_state({})).variables["params"]))
    batch = dict(input=random_pixels(128, 8, 8, 1), label=np.zeros(128, np.int32))
    with jax.set_mesh(stepper.mesh):
        state, means = stepper.step(state, batch)
    for name, after in named_leaves(state.variables["params"]).items():
        rate = 2e-3 if name.startswith("critic") else 1e-4  # Adam's first step is its rate.
        assert np.abs(after - before[name]).max() == pytest.approx(rate, rel=0.01)
    parts = (means[f"{name}/loss"].compute() for name in ("critic", "generator"))
    assert means["loss"].compute() == pytest.approx(sum(parts))


def test_a_changed_loss_keeps_mixup_smoothing_and_the_metrics(examples):
    def step(config, **more):
        fields = dict(num_classes=3, train_size=99, resolution=8, total_steps=1, batch=8)
        fields |= dict(model=dict(depth=1), augment=dict(mixup=0.5))
        return one_step(planned(config, **fields, **more))[1]

    plain = step("pretrain:digits")
    assert step("focal_loss.py", gamma="0") == pytest.approx(plain, rel=1e-5)
    assert step("focal_loss.py")["loss"] < 0.95 * plain["loss"]
    with pytest.raises(vit_jax.UserError, match="gamma takes a number"):
        vit_jax.load_config("focal_loss.py", gamma="high")


def test_an_added_augmentation_follows_the_recipes(examples):
    task = create_task(vit_jax.load_config("negatives.py"))
    assert 0.3 < np.mean(task.batches()[0]["input"].mean((1, 2, 3)) > 128) < 0.7


def test_a_users_optimizer_updates_as_optax_does(examples):
    vit_jax.load_config("lion.py")
    config, params = (
        configure(optimizer="lion", base_lr=0.1, weight_decay=0.5),
        {"a/kernel": np.ones(3)},
    )
    grads = {"a/kernel": np.float32([1, -2, 3])}
    ours, theirs = (
        create_optimizer(config, params, params, Roles()),
        optax.lion(0.1, weight_decay=0.5),
    )
    assert_trees_close(*(x.update(grads, x.init(params), params)[0] for x in (ours, theirs)))


def test_pretrained_weights_load_into_a_model_with_new_parameters(examples, trained):
    vit_jax.load_config("gated_vit.py")
    with pytest.raises(vit_jax.UserError, match=re.escape("new_params='encoder/block_*/gate'")):
        vit_jax.load(trained, model="gated_vit")
    with pytest.raises(vit_jax.UserError, match="Unknown new_params pattern"):
        vit_jax.load(trained, model="gated_vit", new_params="*/gates")
    plain, gated = (
        vit_jax.load(trained),
        vit_jax.load(trained, model="gated_vit", new_params="*/gate"),
    )
    assert_close(gated(images := random_images(2, 8, 12, 3)), plain(images))
    with pytest.raises(vit_jax.UserError, match="cannot hold"):  # It would pass for a plain ViT.
        vit_jax.export(gated, "out", "transformers")


def test_init_takes_a_loaded_model_and_leaves_it_as_it_was(trained, colours, tmp_path):
    net = vit_jax.load(trained)
    net = dataclasses.replace(net, variables=jax.tree.map(lambda x: 2 * x, net.variables))
    before = jax.tree.map(np.array, net.variables)
    for _ in range(2):  # The second launch finds the same run.
        vit_jax.train("probe", tmp_path, init=net, dataset=colours)
    assert_trees_close(
        vit_jax.read_variables(tmp_path)["params"]["encoder"], before["params"]["encoder"], 0
    )
    assert_trees_close(net.variables, before, 0)
    with pytest.raises(vit_jax.UserError, match="holds another run"):
        vit_jax.train("probe", tmp_path, init=vit_jax.load(trained), dataset=colours)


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
        (lambda: vit_jax.register_model("r50", vit_jax.Head), "built-in"),  # As in r50_vit_b16.
        (lambda: vit_jax.register_model("my.module.Net", dict), "lower-case"),
        (lambda: vit_jax.register_model("net", lambda width: None), "must accept `num_classes`"),
        (lambda: vit_jax.register_task("mine", dict), "subclass of vit_jax.Task"),
        (lambda: vit_jax.register_task("classification", vit_jax.Task), "is taken"),
    ],
)
def test_bad_registrations_are_refused(register, message):
    import vit_jax.tasks.classification.task

    with pytest.raises(vit_jax.UserError, match=message):
        register()
