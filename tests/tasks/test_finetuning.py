import json
import shutil

import numpy as np
import pytest
from helpers import (
    ROOT,
    SMALL,
    SMALL_FAMILIES,
    assert_close,
    assert_trees_close,
    metrics,
    random_net,
    saved_steps,
    write_class_folders,
)
from numpy_vit import checkpoint

import vit_jax
from vit_jax.core.trees import named_leaves
from vit_jax.data.dataset import can_choose_by
from vit_jax.data.image.augment import Augmentation
from vit_jax.data.image.preprocessing import Preprocessing
from vit_jax.tasks.classification import budget, rates
from vit_jax.training.task import create_task
from vit_jax.weights import checkpoints


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    vit_jax.export(
        random_net("vit", **SMALL | dict(depth=1)), out := tmp_path_factory.mktemp("vit")
    )
    return out


def task(**fields):
    return create_task(vit_jax.load_config("finetune", **fields))


def test_training_that_does_harm_leaves_the_probe_as_the_model(backbone, colours, tmp_path, capsys):
    # Decay at this rate wipes out the weights in the first step.
    fields = dict(init=backbone, dataset=colours, total_steps=6, keep_checkpoints=1)
    fields |= dict(base_lr=1.0, weight_decay=1.0, layer_decay=1.0, checkpoint_every=3)
    result = vit_jax.train("finetune", run := tmp_path / "run", **fields)
    assert metrics(run, "eval/accuracy")[-1][1] < result["probe/accuracy"] == 1
    assert (result["step"], result["best_step"], result["eval/accuracy"]) == (6, 0, 1)
    assert "No step did as well as the probe" in capsys.readouterr().err
    assert saved_steps(run) == [0, 6]
    assert result["eval/count"] == 6  # The holdout, and not the 7 of test/.

    net, start = vit_jax.load(run), vit_jax.load(backbone).variables["params"]
    assert vit_jax.evaluate(net, colours)["accuracy"] == 1
    assert_trees_close(net.variables["params"]["encoder"], start["encoder"], 0)
    assert_trees_close(vit_jax.read_variables(run), net.variables, 0)

    # From the checkpoint of step 0 it comes to the same end, and logs nothing twice.
    losses, scores = metrics(run, "train/loss"), metrics(run, "eval/loss")
    shutil.rmtree(run / "checkpoints/6")
    again = vit_jax.train("finetune", run, **fields)
    assert "Fitting" not in capsys.readouterr().err
    assert (metrics(run, "train/loss"), metrics(run, "eval/loss")) == (losses, scores)
    assert again.keys() == result.keys() and again["best_step"] == 0


def test_nothing_is_chosen_by_a_test_split(backbone, colours):
    assert task(init=backbone, dataset=colours).config.eval_split == "holdout"
    assert not task(init=backbone, dataset=colours, eval_split="Testing").config.use_best
    assert all(map(can_choose_by, ("val", "holdout", "train[90%:]", "validation[:100]")))
    assert not any(map(can_choose_by, ("test", "test[:50%]", "val+test", "train", "all")))


def test_a_validation_split_is_preferred_to_a_holdout(backbone, tmp_path):
    for seed, split in enumerate(("train", "valid", "test")):
        write_class_folders(tmp_path / split, {"red": 3, "blue": 3}, seed)
    config = task(init=backbone, dataset=tmp_path).config
    assert (config.eval_split, config.use_best, config.train_size) == ("val", True, 6)


def test_the_rate_follows_the_size_of_the_weights(colours, tmp_path):
    def rate(scale, **fields):
        if not (out := tmp_path / str(scale)).exists():
            vit_jax.export(random_net("vit", scale=scale, **SMALL), out)
        return task(init=out, dataset=colours, **fields).config.base_lr

    assert rate(0.3) == pytest.approx(15 * rate(0.02), rel=0.01)
    assert rate(0.3, optimizer="sgd") == rate(0.02, optimizer="sgd") == 0.03 / 8
    assert rate(0.3, base_lr=1e-4) == 1e-4
    usual = rates.relative_rate(22_000_000, 16, 100)
    assert rates.relative_rate(88_000_000, 16, 100) == pytest.approx(usual / 2)
    assert rates.relative_rate(22_000_000, 64, 3200) == pytest.approx(usual)
    assert rates.layer_decay(24) ** 25 == pytest.approx(rates.layer_decay(12) ** 13, rel=0.02)


def test_the_default_augmentation_neither_mirrors_nor_loses_the_middle():
    augment = Augmentation(**vit_jax.load_config("finetune").augment)
    ramp = np.tile(np.arange(0, 250, 5, dtype=np.uint8)[:, None], (30, 1, 3))
    for view in (Preprocessing((20, 20)), Preprocessing((20, 20), crop_fraction=0.875)):
        left, right = view.pixels(ramp)[0, [0, -1], 0].astype(int)
        rng = np.random.default_rng(0)
        ends = np.array([augment(ramp, view, rng)[0, [0, -1], 0] for _ in range(100)], int)
        assert 0.05 < np.abs(ends - (left, right)).max() / (right - left) < 0.115


def test_the_papers_recipes_keep_their_own_settings():
    config = vit_jax.load_config("finetune:cifar10")
    assert (config.optimizer, config.base_lr, config.layer_decay) == ("sgd", 0.03, 1)
    assert (config.head_lr_scale, config.label_smoothing, config.augment.flip) == (1, 0, True)
    assert not (config.probe or config.use_best or config.freeze_batch_norm)
    assert (config.augment.min_crop_area, config.augment.crop_jitter) == (0.05, 0)


@pytest.mark.long
@pytest.mark.parametrize("by_name", [True, False])
def test_a_run_begun_under_the_former_defaults_resumes_with_them(by_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = ROOT / "tests/stored/former_finetune"
    run = shutil.copytree(stored / "run", tmp_path / "run")
    expected = json.loads((stored / "expected.json").read_text())
    if by_name:
        result = vit_jax.train("finetune", run, **expected["fields"])
    else:
        result = vit_jax.train(vit_jax.load_config("finetune", **expected["fields"]), run)
    assert_close(metrics(run, "train/loss"), expected["losses"], 1e-4)
    assert result["eval/count"] == 359 and "best_step" not in result
    with pytest.raises(vit_jax.UserError, match="optimizer is 'sgd' there"):
        vit_jax.train("finetune", run, optimizer="adamw", **expected["fields"])


@pytest.mark.long
@pytest.mark.parametrize("fields", [dict(frozen="backbone", freeze_batch_norm=False), {}])
def test_a_resnets_statistics_stay_as_they_are(fields, colours, tmp_path):
    vit_jax.export(
        net := random_net("resnet", (16, 24), **SMALL_FAMILIES["resnet"]), tmp_path / "a"
    )
    fields |= dict(init=tmp_path / "a", dataset=colours, total_steps=2, ema_decay=0.5)
    vit_jax.train("finetune", tmp_path / "run", **fields)
    before, after = map(
        named_leaves, (net.variables, vit_jax.read_variables(tmp_path / "run/checkpoints/2"))
    )
    changed = {
        name.split("/")[1] for name in before if not np.array_equal(before[name], after[name])
    }
    assert changed == ({"head"} if "frozen" in fields else net.variables["params"].keys())
    assert_trees_close(
        vit_jax.read_variables(tmp_path / "run/checkpoints/2")["batch_stats"],
        net.variables["batch_stats"],
        0,
    )


@pytest.mark.slow
def test_the_same_classes_at_a_new_resolution_start_from_the_loaded_model(
    trained, colours, tmp_path, capsys
):
    init = shutil.copytree(trained, tmp_path / "init")
    fields = dict(init=init, dataset=colours, resolution=16, total_steps=2, checkpoint_every=1)
    fields |= dict(base_lr=1e-3, use_best=False)
    vit_jax.train("finetune", tmp_path / "run", frozen="head,positions", **fields)
    log = capsys.readouterr().err
    assert "from 2x3 to 4x4 (bilinear)" in log
    assert "Kept the head" in log
    before = vit_jax.load(trained, resolution=16).variables["params"]
    after = vit_jax.load(tmp_path / "run").variables["params"]
    for part in ("head", "positions"):
        assert_trees_close(after[part], before[part], 0)
    assert not np.array_equal(after["embedding"]["kernel"], before["embedding"]["kernel"])
    assert_close(after["embedding"]["kernel"], before["embedding"]["kernel"], 0.02)

    # A resume does not need `init` again.
    shutil.rmtree(init)
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "2")
    vit_jax.train("finetune", tmp_path / "run", frozen="head,positions", **fields)
    assert_trees_close(vit_jax.load(tmp_path / "run").variables["params"], after, 0)


@pytest.mark.long
def test_finetune_needs_only_init_dataset_and_resolution(tmp_path):
    np.savez(tmp_path / "google.npz", **checkpoint(pre_logits=7))
    data = write_class_folders(tmp_path / "data", {"green": 15, "red": 15})
    result = vit_jax.train(
        "finetune", tmp_path / "run", init=tmp_path / "google.npz", dataset=data, resolution=16
    )
    assert (result["eval/accuracy"], result["eval/count"]) == (1, 6)
    net = vit_jax.load(tmp_path / "run")
    assert (net.labels, net.preprocess.resolution) == (["green", "red"], (16, 16))
    assert json.loads((tmp_path / "run" / "config.json").read_text())["model"]["pre_logits"] == 0


def test_how_a_checkpoint_was_regularised_is_not_inherited(trained, colours, tmp_path):
    init = shutil.copytree(trained / "checkpoints" / "12", tmp_path / "init")
    metadata = json.loads((init / "metadata" / "metadata").read_text())
    metadata["meaning"]["options"] |= dict(dropout=0.3, norm_eps=1e-3)
    (init / "metadata" / "metadata").write_text(json.dumps(checkpoints.seal(metadata)))
    model = create_task(vit_jax.load_config("finetune", init=init, dataset=colours)).model
    assert (model.dropout, model.norm_eps) == (0, 1e-3)


def test_defaults_follow_the_data_and_the_machine():
    assert budget.choose_batch(1_281_167, devices=8, cpu_macs=None) == 512
    assert budget.choose_batch(500, devices=1, cpu_macs=None) == 16
    assert budget.choose_batch(500, devices=32, cpu_macs=None) == 32
    on_cpu = [budget.choose_batch(50_000, 1, macs) for macs in (55e9, 1.1e9, 7e6)]
    assert on_cpu == [8, 16, 128]
    assert [budget.accelerator_steps(n) for n in (500, 50_000, 1_281_167)] == [500, 10_000, 20_000]
    assert budget.cpu_examples(500, 5, affordable=290) == 290
    assert budget.cpu_examples(500, 5, affordable=9000) == 5000
    assert budget.cpu_examples(50_000, 100, affordable=290) == 1600


def test_a_better_probe_lowers_the_rate(backbone, colours, tmp_path):
    fields = dict(init=backbone, dataset=colours, total_steps=0)
    vit_jax.train("finetune", tmp_path, **fields)
    stored = json.loads((tmp_path / "config.json").read_text())["base_lr"]
    config = task(**fields).config
    assert stored == pytest.approx(config.base_lr / 2, rel=0.01)
    rates.follow_probe(config, error=0.4)
    assert config.base_lr == pytest.approx(5 * stored, rel=0.02)


def test_on_a_cpu_the_probe_and_the_evaluations_come_out_of_the_budget(monkeypatch):
    monkeypatch.setattr(budget, "usable_cores", lambda: 2)
    monkeypatch.setattr(budget.hardware, "platform", lambda: "cpu")

    def derived(train_size, held_out, macs):
        config = vit_jax.load_config("finetune", train_size=train_size, num_classes=5, probe=True)
        budget.derive(config, lambda: macs, held_out)
        return config.probe_examples, config.eval_examples, config.total_steps * config.batch

    assert derived(400, 100, 54e9) == (400, 100, 104)  # Of 1,000 forward passes.
    assert derived(40_000, 10_000, 5.4e9) == (5000, 500, 1168)
