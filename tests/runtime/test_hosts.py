"""Two real processes on loopback."""

import contextlib
import json
import shutil
import signal
import socket

import pyarrow.parquet
import pytest
from helpers import (
    assert_close,
    assert_trees_close,
    flip_weight_bit,
    metrics,
    saved_steps,
    start_command,
    tiny_command,
    train_tiny,
    wait_for_step,
    write_image,
)
from mask_helpers import TINY_SEGMENTER, write_data_set

import vit_jax
from vit_jax.runtime import hosts


@contextlib.contextmanager
def two_hosts(arguments, second=(), **options):
    """`second` holds more arguments for host 1."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        flags = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num-hosts=2"]
    with (
        start_command([*arguments, *flags, "--host-id=0"], **options) as first,
        start_command([*arguments, *flags, "--host-id=1", *second], **options) as other,
    ):
        yield first, other


def finish(jobs, status=0):
    """What the hosts printed, without gloo's greeting."""
    printed = [job.communicate(timeout=300)[0] for job in jobs]
    assert [job.returncode for job in jobs] == [status] * 2, [job.errors()[-2500:] for job in jobs]
    return [[json.loads(line) for line in text.splitlines() if line[:1] == "{"] for text in printed]


@pytest.mark.long
def test_a_signal_to_one_host_saves_on_both_and_one_host_goes_on(tmp_path, colours):
    fields = dict(total_steps=400, checkpoint_every=400, eval_every=3, log_every=1, best_metric="")
    fields |= {"base_lr": 1e-4}
    workdir = tmp_path / "run"
    with two_hosts(tiny_command(workdir, colours, **fields, **{"mesh.fsdp": 4})) as jobs:
        wait_for_step(jobs[0], workdir, 4)
        jobs[1].send_signal(signal.SIGTERM)
        finish(jobs, 143)
        assert "on 2 hosts" in jobs[0].errors()
        assert "Training" not in jobs[1].errors()
    (stopped,) = saved_steps(workdir)
    assert stopped == metrics(workdir, "train/loss")[-1][0] < 400
    assert metrics(workdir, "eval/count")[0] == (3, 7)
    assert len(list(workdir.glob("events.out.*"))) == 1

    for folder in (workdir, tmp_path / "alone"):
        train_tiny(folder, colours, **fields | {"eval_every": 400})
    losses = [[loss for _, loss in metrics(f, "train/loss")] for f in (workdir, tmp_path / "alone")]
    assert_close(*losses, 1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    "mesh", [{"mesh.fsdp": 2}, pytest.param({"mesh.model": 2}, marks=pytest.mark.slow)]
)
def test_two_hosts_go_on_from_one_past_a_damaged_checkpoint(tmp_path, colours, trained, mesh):
    workdir = shutil.copytree(trained, tmp_path / "run")
    flip_weight_bit(workdir / "checkpoints/12")
    with two_hosts(tiny_command(workdir, colours, **mesh), devices=1) as jobs:
        (result,), nothing = finish(jobs)
    assert (result["eval/count"], nothing) == (7, [])
    assert (workdir / "damaged/12").exists()
    losses = [[loss for _, loss in metrics(each, "train/loss")] for each in (workdir, trained)]
    assert_close(*losses, 1e-5)


@pytest.mark.long
def test_two_hosts_share_a_bucket_and_ctrl_c_saves(bucket, colours):
    command = tiny_command(f"{bucket.url}/run", colours, total_steps=10**5, **{"mesh.fsdp": 2})
    with two_hosts([*command, "--config.log_every=1"], devices=1) as jobs:
        wait_for_step(jobs[0], bucket.folder / "run", 7)
        for job in jobs:
            job.send_signal(signal.SIGINT)
        finish(jobs, 130)
    last = metrics(bucket.folder / "run", "train/loss")[-1][0]
    assert saved_steps(bucket.folder / "run")[-1] == last
    assert (
        vit_jax.evaluate(vit_jax.load(f"{bucket.url}/run/checkpoints/{last}"), colours)["count"]
        == 7
    )


@pytest.mark.long
@pytest.mark.parametrize("batch", [4, pytest.param(512, marks=pytest.mark.slow)])
def test_two_hosts_count_seven_of_ten(tmp_path, trained, batch):
    for n in range(10):
        tint = "green" if n in (0, 5, 8) else "red"
        write_image(tmp_path / "test" / "red" / f"{n}.png", tint, seed=50 + n)
    command = ["evaluate", trained, f"--dataset={tmp_path}", f"--batch={batch}", "--json"]
    with two_hosts(command) as jobs:
        (result,), nothing = finish(jobs)
    assert (result["accuracy"], result["count"], nothing) == (0.7, 10, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.dataset=absent", "On host 1: Unknown data set 'absent'"),
        ("--config.seed=1", "Hosts 0 and 1 differ in seed"),
        ("--workdir=elsewhere", "On host 1: Cannot see what host 0 wrote"),
    ],
)
def test_a_mistake_on_one_host_stops_both(tmp_path, colours, flag, message):
    with two_hosts(tiny_command(tmp_path, colours), [flag]) as jobs:
        finish(jobs, 2)
        assert all(message in job.errors() for job in jobs)


@pytest.mark.long
@pytest.mark.parametrize(
    "fault", ["fewer test images", pytest.param("unreadable images", marks=pytest.mark.slow)]
)
def test_a_bad_copy_of_the_data_on_one_host_ends_both(tmp_path, colours, fault):
    copy = shutil.copytree(colours, tmp_path / "copy")
    if "fewer" in fault:
        (copy / "test/red/3.png").unlink()
    for file in copy.glob("test/*/*") if "unreadable" in fault else ():
        file.write_text("")
    command = tiny_command(tmp_path / "run", colours)
    with two_hosts(command, [f"--config.dataset={copy}"], devices=1) as jobs:
        statuses = [job.wait(200) for job in jobs]
        message = "differ in the evaluation data" if "fewer" in fault else "Cannot read the image"
        assert message in jobs[1].errors()
        assert statuses == [2, 2] if "fewer" in fault else all(statuses)


SLURM = dict(SLURM_NTASKS="2", SLURM_STEP_NUM_TASKS="2", SLURM_STEP_NUM_NODES="2")


@pytest.mark.parametrize(
    ("environment", "chips", "expected"),
    [
        ({}, 0, None),
        ({"SLURM_NTASKS": "8", "SLURM_JOB_ID": "1"}, 0, None),
        (SLURM, 0, dict(cluster_detection_method="slurm")),
        (
            SLURM | {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_LOCALID": "0"},
            0,
            dict(cluster_detection_method="slurm", local_device_ids=[0, 1]),
        ),
        ({}, 4, {}),
        ({"JAX_PLATFORMS": "cpu"}, 4, None),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, 4, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "TPU_SKIP_MDS_QUERY": "1"}, 4, {}),
        ({"TPU_SKIP_MDS_QUERY": "1"}, 1, None),
    ],
)
def test_only_a_slice_or_srun_counts_as_a_cluster(environment, chips, expected):
    assert hosts.detect(environment, chips) == expected


@pytest.mark.parametrize(
    ("tasks", "visible", "others", "expected"),
    [
        (8, 1, dict(SLURM_GPUS_PER_TASK="1"), [0]),
        (2, 4, dict(SLURM_GPUS_PER_TASK="a100:4"), [0, 1, 2, 3]),
        (2, 4, dict(SLURM_GPUS_ON_NODE="8"), [0, 1, 2, 3]),
        (2, 8, dict(SLURM_GPUS_ON_NODE="8"), [4, 5, 6, 7]),
        (2, 8, dict(SLURM_GPUS_PER_TASK="4"), [4, 5, 6, 7]),
        (8, 8, {}, [1]),
        (2, 8, dict(JAX_LOCAL_DEVICE_IDS="3"), None),
    ],
)
def test_the_second_task_of_a_node_takes_its_share_of_gpus(tasks, visible, others, expected):
    environment = SLURM | others | dict(SLURM_STEP_NUM_TASKS=str(2 * tasks), SLURM_LOCALID="1")
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(visible)))
    assert hosts.detect(environment, 0).get("local_device_ids") == expected


def test_gpus_that_do_not_divide_among_the_tasks_are_refused():
    with pytest.raises(vit_jax.UserError, match="4 GPUs of a node do not divide among its 3"):
        hosts.detect(SLURM | dict(SLURM_STEP_NUM_TASKS="6", CUDA_VISIBLE_DEVICES="0,1,2,3"), 0)


@pytest.mark.long
def test_under_slurm_no_flag_is_needed(tmp_path, colours):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    common = SLURM | dict(SLURM_JOB_ID="1", SLURM_STEP_NODELIST="127.0.0.1", SLURM_LOCALID="0")
    common |= dict(JAX_COORDINATOR_PORT=str(port), JAX_COORDINATOR_BIND_ADDRESS=f"127.0.0.1:{port}")
    command = tiny_command(tmp_path, colours)
    with (
        start_command(command, environment=common | {"SLURM_PROCID": "0"}) as first,
        start_command(command, environment=common | {"SLURM_PROCID": "1"}) as second,
    ):
        finish([first, second])
        assert "on 2 hosts" in first.errors()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("a:1", None, 0), "go together"), (("a", 2, 0), "HOST:PORT"), (("a:1", 2, 2), "0 to 1")],
)
def test_wrong_flags_are_named(arguments, message):
    with pytest.raises(vit_jax.UserError, match=message):
        hosts.connect(*arguments)


@pytest.mark.long
def test_two_hosts_score_masks_as_one_does(tmp_path):
    """Three images on four devices, so that one host has one to score and a device has none."""
    scenes, workdir = write_data_set(tmp_path / "scenes"), tmp_path / "run"
    fields = TINY_SEGMENTER | {"dataset": scenes, "mesh.fsdp": 2, "total_steps": 10}
    flags = [f"--config.{field}={value}" for field, value in fields.items()]
    with two_hosts(["train", "--config=segment", f"--workdir={workdir}", *flags]) as jobs:
        (result,), _ = finish(jobs)
    alone = vit_jax.evaluate(vit_jax.load(workdir), scenes)
    assert (result["eval/miou"], result["eval/count"]) == (pytest.approx(alone["miou"]), 3)


@pytest.mark.long
def test_two_hosts_mix_take_sam_steps_and_fit_shots_as_one_does(tmp_path, colours):
    fields = {"sam.rho": 0.1, "sam.group_size": 2, "augment.cutmix": 1.0, "augment.repeats": 2}
    fields |= {"fewshot.shots": 2, "fewshot.datasets": "digits", "batch_eval": 64, "total_steps": 4}
    with two_hosts(tiny_command(tmp_path / "two", colours, **fields)) as jobs:
        (result,), _ = finish(jobs)
    alone = train_tiny(tmp_path / "one", colours, **fields)
    for name in ("train/loss", "eval/fewshot/digits/2_shot"):
        assert result[name] == pytest.approx(alone[name], abs=1e-4)


@pytest.mark.long
def test_two_hosts_fit_the_probe_that_one_does(tmp_path, colours, trained):
    fields = dict(init=trained, dataset=colours, reset_head=True, total_steps=1, batch=8)
    flags = [f"--config.{field}={value}" for field, value in fields.items()]
    command = ["train", "--config=finetune", f"--workdir={tmp_path / 'two'}", *flags]
    with two_hosts([*command, "--config.mesh.fsdp=2"], devices=1) as jobs:
        (result,), _ = finish(jobs)
    alone = vit_jax.train("finetune", tmp_path / "one", **fields)
    for name in ("probe/loss", "train/loss"):
        assert_close(result[name], alone[name], 1e-3)


@pytest.mark.long
def test_two_hosts_train_lora_on_parquet_as_one_does(tmp_path, colours, trained):
    files = sorted(colours.glob("train/*/*"))
    rows = dict(image=[x.read_bytes() for x in files], label=[x.parent.name for x in files])
    pyarrow.parquet.write_table(pyarrow.table(rows), data := tmp_path / "set.parquet")
    fields = {"init": trained, "lora.rank": 2, "base_lr": 1e-3, "total_steps": 6}
    with two_hosts(tiny_command(tmp_path / "two", data, **fields, **{"mesh.fsdp": 4})) as jobs:
        finish(jobs)
    train_tiny(tmp_path / "one", data, **fields)
    assert_trees_close(*(vit_jax.read_variables(tmp_path / x) for x in ("two", "one")), 1e-4)


@pytest.mark.slow
def test_the_doctor_examines_two_hosts(tmp_path):
    with two_hosts(["doctor", f"--workdir={tmp_path}", "--json"], devices=1) as jobs:
        reports = finish(jobs)
    assert all("2 fsdp" in json.dumps(each) for each in reports) and not list(tmp_path.iterdir())
