import json
import math
import re
import shlex

import jax
import numpy as np
import pytest
from helpers import run_python, snapshot, tiny_command, write_class_folders, write_image
from numpy_vit import checkpoint

import vit_jax
from vit_jax.main import main


def output(capsys, *argv):
    assert main([str(each) for each in argv]) == 0
    return capsys.readouterr().out


@pytest.mark.slow
def test_predict_names_every_image_of_a_folder(trained, colours, capsys):
    lines = output(capsys, "predict", trained, colours / "train", "--json", "--top-k=2")
    results = [json.loads(line) for line in lines.splitlines()]
    assert [each["file"] for each in results] == list(map(str, sorted(colours.glob("train/*/*"))))
    for each in results:
        best, second = each["top"]
        assert f"/{best['label']}/" in each["file"]
        assert ["blue", "green", "red"][best["index"]] == best["label"]
        assert best["probability"] > second["probability"]
    assert re.search(
        r"0\.png\n +[\d.]+%  red\n", output(capsys, "predict", trained, results[16]["file"])
    )


def test_predict_and_evaluate_see_the_same_tensor(trained, tmp_path, capsys):
    photo = write_image(tmp_path / "test" / "green" / "wide.jpg", "grey", size=(90, 31))
    common = (trained, "--resolution=12x16", "--json")
    top = json.loads(output(capsys, "predict", *common, photo))["top"]
    result = json.loads(output(capsys, "evaluate", *common, f"--dataset={tmp_path}"))
    (probability,) = (each["probability"] for each in top if each["label"] == "green")
    assert result["loss"] == pytest.approx(-math.log(probability), abs=2e-6)
    assert result["count"] == 1


def test_evaluate_reads_a_table_of_indices(trained, tmp_path, capsys):
    for seed, name in enumerate(("red", "green", "green 2"), 50):
        write_image(tmp_path / f"{name}.png", name.split()[0], seed=seed)
    (tmp_path / "list.tsv").write_text("file\tlabel\nred.png\t2\ngreen.png\t1\ngreen 2.png\t2\n")
    assert "(2 of 3)" in output(capsys, "evaluate", trained, f"--dataset={tmp_path / 'list.tsv'}")


@pytest.mark.filterwarnings("default")
def test_predicting_with_a_zero_head_warns(tmp_path, colours, capsys):
    np.savez(tmp_path / "i21k.npz", **checkpoint() | {"head/kernel": np.zeros((16, 5))})
    assert main(["predict", str(tmp_path / "i21k.npz"), str(colours / "test")]) == 0
    assert re.search("Warning: .*needs fine-tuning", capsys.readouterr().err)


def test_a_files_name_cannot_steer_the_terminal(trained, tmp_path, capsys):
    printed = output(capsys, "predict", trained, write_image(tmp_path / "\x1b[2J.png"))
    assert "/\\x1b[2J.png\n" in printed


def test_models_and_configs(capsys):
    (tiny,) = json.loads(output(capsys, "models", "ViT-Ti/16", "--json"))
    assert tiny == {"name": "vit_ti16", "params": 5_717_416, "macs": 1_253_683_200}
    names = [line.split()[0] for line in output(capsys, "configs").splitlines()]
    assert {"finetune", "finetune:pets", "pretrain:digits", "segment", "translate:rnn"} < set(names)
    assert "model.name = 'vit_b16'" in output(capsys, "configs", "pretrain:imagenet")


@pytest.mark.parametrize("package", ["vit_jax", "seq2seq"])
def test_help_does_not_import_jax(package):
    script = f"import sys, {package}.main\ntry: {package}.main.main(['train', '--help'])\n"
    printed = run_python("-c", script + "finally: print('jax' in sys.modules)")
    assert "--config.FIELD=VALUE" in printed
    assert printed.endswith("False\n")


def test_overrides_are_read_as_their_fields_types():
    overrides = {
        "dataset": "007",
        "total_steps": "1e4",
        "base_lr": "1",
        "augment.flip": "False",
        "frozen": "embedding,encoder/block_[0-5]",
        "preprocess.mean": "0.1,0.2,0.3",
        "model.scan": "true",
        "model.pool": "average",
        "epochs": "None",
    }
    config = vit_jax.load_config("pretrain:imagenet", **overrides)
    expected = ["007", 10_000, 1.0, False, ("embedding", "encoder/block_[0-5]"), (0.1, 0.2, 0.3)]
    assert repr([config[field] for field in overrides]) == repr([*expected, True, "average", None])
    with pytest.raises(AttributeError):
        config.no_such_field = 1


def test_an_override_is_never_silently_outranked(trained):
    config = vit_jax.load_config("pretrain:digits", model=dict(name="vit_s8", depth=2))
    assert config.model.to_dict() == dict(name="vit_s8", depth=2)
    assert vit_jax.load_config(trained / "config.json", epochs=3).total_steps is None
    config.model.remat = True
    assert vit_jax.load_config(config).model.remat


SLIP = """
import vit_jax

def get_config(lock):
    config = vit_jax.load_config("pretrain:digits")
    config.batch = "many" if lock == "type" else 8
    (config if lock == "locked" else config.unlock()).base_rl = 0.1
    return config
"""
DIGITS = "train --config=pretrain:digits --workdir=run"
FINETUNE = "train --config=finetune --workdir=run --config.dataset=data"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train --config=pretrain:digit --workdir=run", "Did you mean 'pretrain:digits'"),
        ("train --config=lost.py --workdir=run", "no Python file lost.py"),
        ("train --config=blank.py --workdir=run", "must define a function get_config"),
        ("train --config=pretrain:digits --workdir=s3://bucket/run", "Only gs:// works"),
        ("train --config=pretrain:digits --workdir=page.npz", "is a file"),
        ("train --config=pretrain:digits --workdir=foreign", "from another run or program"),
        ("train --config=pretrain:imagenet --workdir=run", "--config.dataset=FOLDER"),
        (f"{DIGITS} --config.base_rl=1", "Did you mean 'base_lr'"),
        (f"{DIGITS} --config.model=vit_b16", "model.mlp_dim, model.name"),
        (f"{DIGITS} --config.batch", "needs a value"),
        (f"{DIGITS} --config.batch=many", "batch takes a whole number, not 'many'"),
        (f"{DIGITS} --config.batch=0", "batch must be at least 1"),
        (f"{DIGITS} --config.batch=10 --config.accum_steps=4", "batch (10) must be a multiple of"),
        (f"{DIGITS} --config.mesh.fsdp=3", "does not divide the"),
        (f"{DIGITS} --config.model.name=vit_b6l", "Did you mean 'vit_b"),
        (f"{DIGITS} --config.model.widht=8", "Did you mean 'width'"),
        (f"{DIGITS} --config.model.num_classes=3", "Unknown option of vit 'num_classes'"),
        ("train --config=slip.py:locked --workdir=run", "slip.py sets an unknown config field"),
        ("train --config=slip.py:open --workdir=run", "Did you mean 'base_lr'"),
        ("train --config=slip.py:type --workdir=run", "gives a config field the wrong type"),
        ("predict runs/lr--3 data", "no valid Hugging Face name"),
        ("predict vit.npz data --import=./mine", "--import takes a .py file"),
        ("train --config=slip.py --workdir=run", "needs an argument"),
        (f"{DIGITS} --config.task=clasification", "Did you mean 'classification'"),
        (f"{DIGITS} --config.optimizer=adam", "Did you mean 'adamw'"),
        (f"{DIGITS} --config.resolution=11", "does not divide the resolution 11x11"),
        (f"{DIGITS} --config.frozen=encodr", "Did you mean 'encoder'"),
        (f"{DIGITS} --config.frozen=*", "leaves no parameter"),
        (f"{DIGITS} --config.num_classes=7", "says num_classes = 7, but digits gives 10"),
        (f"{DIGITS} --config.total_steps=5 --config.warmup_steps=9", "exceeds total_steps"),
        (f"{DIGITS} --config.eval_split=tset", "Did you mean 'test'"),
        (f"{DIGITS} --config.dataset=dta", "Did you mean 'data'"),
        (f"{DIGITS} --config.dataset=empty", "Found no labelled images in empty"),
        (f"{DIGITS} --config.dataset=typo", "have no training example: rde"),
        (f"{DIGITS} --config.dataset=broken", "Cannot read the image broken/"),
        (FINETUNE, "--config.init=SOURCE"),
        (f"{FINETUNE} --config.init=page.npz", "page.npz is not a checkpoint"),
        (f"{FINETUNE} --config.init=vit.npz --config.resolution=30", "resolution 30x30"),
        (
            f"{FINETUNE} --config.init=vit.npz --config.model.name=vit_ti4",
            "has the shape (1, 16) in vit.npz, but the model needs (1, 192)",
        ),
        ("predict vit.nzp data", "Did you mean 'vit.npz'"),
        ("predict data/reed data", "Did you mean 'data/red'"),
        ("predict empty data", "empty holds no checkpoint"),
        ("predict data/red/0.png data", "0.png is not a checkpoint"),
        ("predict vit.npz lost.jpg", "no file or folder lost.jpg"),
        ("predict vit.npz empty", "holds no images"),
        ("predict vit.npz data --import=no_such_module", "Cannot import no_such_module"),
        ("evaluate vit.npz --dataset=data", "does not name its 5 classes"),
        ("evaluate vit.npz --dataset=data --resolution=12by8", "384 or 256x384"),
    ],
)
def test_a_mistake_is_named_before_anything_is_compiled_or_written(
    command, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    write_class_folders(tmp_path / "data", {"green": 2, "red": 2})
    write_class_folders(tmp_path / "typo", {"train/green": 1, "train/red": 1, "test/rde": 1})
    for image in write_class_folders(tmp_path / "broken", {"a": 2, "b": 2}).glob("*/*"):
        image.write_text("")
    (tmp_path / "empty").mkdir()
    (tmp_path / "foreign" / "checkpoints").mkdir(parents=True)
    (tmp_path / "blank.py").touch()
    (tmp_path / "slip.py").write_text(SLIP)
    (tmp_path / "page.npz").write_text("<html>")
    np.savez("vit.npz", **checkpoint())
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    before, compiled = snapshot(tmp_path), []

    def listen(event, *_, **__):
        compiled.append("backend_compile" in event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        status = main(shlex.split(command))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    printed = capsys.readouterr()
    assert (status, printed.out) == (2, "")
    assert message in printed.err.splitlines()[-1]
    assert not any(compiled)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--config.seed=1"], "seed is 0 there and 1 here"),
        (["--config.total_steps=8"], "total_steps is 12 there and 8 here"),
        (["--config.model.pool=average"], "model.pool is 'token' there and 'average' here"),
        (["--config=pretrain:imagenet"], "holds another run"),
    ],
)
def test_a_workdir_of_another_run_is_left_alone(trained, colours, change, message, capsys):
    before = snapshot(trained)
    assert main([*tiny_command(trained, colours), *change]) == 2
    assert message in capsys.readouterr().err
    assert snapshot(trained) == before
