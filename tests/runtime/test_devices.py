"""Other device counts than this process has, each in a process of its own."""

import json
import shutil

import pytest
from helpers import (
    assert_close,
    metrics,
    run_python,
    slow_but,
    tiny_command,
    train_tiny,
    write_image,
)

EVALUATE = """
import json, sys, jax, vit_jax
net = vit_jax.load(sys.argv[1])
results = [vit_jax.evaluate(net, sys.argv[2], include_seen=True, batch=n) for n in (4, 8, 512)]
print(json.dumps([jax.device_count(), results]))
"""


@pytest.fixture(scope="module")
def on_eight(tmp_path_factory, colours):
    workdir = tmp_path_factory.mktemp("eight")
    mesh = {"mesh.fsdp": 2, "mesh.model": 2}
    run_python("-m", "vit_jax.main", *tiny_command(workdir, colours, **mesh)[1:], devices=8)
    return workdir


@pytest.mark.long
def test_a_2x2x2_mesh_gives_the_same_losses(on_eight, trained):
    assert_close(metrics(on_eight, "train/loss"), metrics(trained, "train/loss"), 1e-6)


@pytest.mark.long
@pytest.mark.parametrize("devices", slow_but([1, 4], 1))
def test_saved_on_eight_it_counts_seven_of_ten_at_any_batch(on_eight, tmp_path, devices):
    for n in range(10):
        write_image(tmp_path / "test" / "red" / f"{n}.png", "green" if n in (0, 5, 8) else "red")
    count, results = json.loads(run_python("-c", EVALUATE, on_eight, tmp_path, devices=devices))
    assert count == devices
    assert [(each["accuracy"], each["count"]) for each in results] == [(0.7, 10)] * 3


@pytest.mark.long
def test_saved_on_eight_it_resumes_on_fewer(on_eight, trained, colours, tmp_path):
    workdir = shutil.copytree(on_eight, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints" / "12")
    train_tiny(workdir, colours)
    assert_close(metrics(workdir, "train/loss"), metrics(trained, "train/loss"), 1e-6)
