"""The launch scripts, against stand-ins for gcloud and Slurm that run their commands here."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

# Keeps the slice's state in a file, and runs what ssh is given, except for the installation.
GCLOUD = """
import json, os, pathlib, subprocess, sys
home, (group, verb) = pathlib.Path.home(), sys.argv[3:5]
state, request = home / "state", home / "request"
with open(home / "calls", "a") as calls:
    print(verb if group == "tpu-vm" else f"queue-{verb}", file=calls)
if group == "queued-resources":
    if verb == "create":
        request.write_text("WAITING_FOR_RESOURCES")
    elif verb == "delete":
        request.unlink(), state.unlink(missing_ok=True)
    elif request.exists():
        print("pod", now := request.read_text())
        if now.startswith("WAITING"):
            request.write_text("ACTIVE"), state.write_text("READY")
elif verb == "list":
    print("pod-2 READY")
    print(f"pod {state.read_text()}" if state.exists() else "")
elif verb == "create":
    state.write_text("READY")
elif verb == "delete":
    state.unlink()
elif verb == "ssh":
    (script,) = (word[10:] for word in sys.argv if word.startswith("--command="))
    if "pip install" in script:
        script = "test ! -e ~/broken && mkdir -p ~/vit-job/code"
    if "setsid" in script and (home / "drops").exists():  # gcloud then sends it again.
        subprocess.run(["bash", "-c", script])
    sys.exit(subprocess.run(["bash", "-c", script]).returncode)
"""
# Waits for SIGTERM at its first launch, and finishes at its second.
TRAINER = """
import json, os, pathlib, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
record = pathlib.Path.home() / "launches"
with open(record, "a") as file:
    print(json.dumps([os.environ["VIT_JAX_CACHE"], *sys.argv[1:]]), file=file)
time.sleep(60 if len(record.read_text().splitlines()) == 1 else 0)
"""
ODD = '--config.dataset=a b\'; touch ~/ran $(touch ~/ran) "c"'
JOB = ["--type=v5e-16", "--spot", "--poll=0.1", "--", "trainer", "--workdir=gs://b/run", ODD]


def install(folder, **programs):
    for name, text in programs.items():
        (folder / name).write_text(text if text.startswith("#!") else f"#!{sys.executable}{text}")
        (folder / name).chmod(0o755)
    return os.environ | {"HOME": str(folder), "PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.fixture
def tpu(tmp_path):
    environment = install(tmp_path, gcloud=GCLOUD, trainer=TRAINER, git="#!/bin/sh\n")

    def run(action, *words):
        command = [sys.executable, ROOT / "scripts/cloud_tpu.py", action, "pod", "--zone=z", *words]
        options = dict(env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=100)
        return subprocess.run(command, **options)

    yield run
    run("stop")


def test_a_dry_run_prints_and_runs_nothing(tpu, tmp_path):
    flags = "--dry-run", "--create-flags=--network='a b'", "--ssh-flags=--internal-ip"
    printed = [shlex.split(line) for line in tpu("launch", *flags, *JOB).stdout.splitlines()]
    assert [words[4] for words in printed if words[0] == "gcloud"] == [
        *("list", "create", "scp", "ssh", "ssh")
    ]
    create, *copy_and_ssh = (set(words) for words in printed[3:])
    assert {"--accelerator-type=v5litepod-16", "--spot", "--zone=z", "--network=a b"} <= create
    assert all("--internal-ip" in words for words in copy_and_ssh)
    assert not (tmp_path / "calls").exists()
    assert "gs://" in tpu("launch", "--type=v3-8", "--", "trainer", "--workdir=run").stderr


def test_a_job_is_launched_stopped_and_kept_alive_through_a_preemption(tpu, tmp_path):
    assert tpu("launch", *JOB).returncode == 0
    assert "A job is running" in tpu("launch", *JOB).stderr
    assert tpu("stop").returncode == 0
    assert (tmp_path / "vit-job/status").read_text() == "143\n"

    (tmp_path / "state").write_text("PREEMPTED")
    kept = tpu("keep", *JOB)
    assert (kept.returncode, "ended with status 0" in kept.stderr) == (0, True)
    calls = (tmp_path / "calls").read_text().split()
    assert [verb for verb in calls if verb in ("create", "delete")] == [
        "create",
        "delete",
        "create",
    ]
    launches = list(map(json.loads, (tmp_path / "launches").read_text().splitlines()))
    assert launches == [["gs://b/run/cache", "--workdir=gs://b/run", ODD]] * 2
    assert not (tmp_path / "ran").exists()


def test_keep_gives_up_on_a_job_that_keeps_failing_and_then_takes_a_mended_one(tpu, tmp_path):
    def job(status):
        script = f"echo {status} >> ~/tries; exit {status}"
        return [*JOB[:4], "sh", "-c", script, "--workdir=gs://b/run"]

    assert tpu("keep", "--retries=1", *job(2)).returncode == 1
    assert tpu("keep", *job(0)).returncode == 0
    assert (tmp_path / "tries").read_text().split() == ["2", "2", "0"]
    shutil.rmtree(tmp_path / "vit-job")
    (tmp_path / "vit-job").touch()  # Every ssh now fails.
    assert tpu("delete").returncode == 0
    assert not (tmp_path / "state").exists()
    assert not (tmp_path / "running").exists()  # Nothing ran outside the job's folder.


ONCE = ["--type=v3-8", "--poll=0.1", "--", "sh", "-c", "echo >> ~/tries", "--workdir=gs://b/run"]


@pytest.mark.parametrize("was_there", [False, True])
def test_keep_gives_up_on_an_install_and_deletes_only_its_own_slice(tpu, tmp_path, was_there):
    (tmp_path / "broken").touch()
    if was_there:
        (tmp_path / "state").write_text("READY")
    kept = tpu("keep", "--retries=1", *ONCE)
    assert kept.returncode == 1 and "could not be installed" in kept.stderr
    assert (tmp_path / "calls").read_text().split().count("scp") == 2
    assert (tmp_path / "state").exists() is ("is charged for" in kept.stderr) is was_there


def test_a_command_that_is_sent_twice_starts_one_job(tpu, tmp_path):
    (tmp_path / "drops").touch()
    assert tpu("keep", *ONCE).returncode == 0
    assert (tmp_path / "tries").read_text() == "\n"


def test_a_queued_slice_is_waited_for_replaced_and_deleted_with_its_request(tpu, tmp_path):
    (tmp_path / "request").write_text("SUSPENDED")  # As after a preemption.
    assert tpu("keep", "--queued", *ONCE).returncode == 0
    assert tpu("delete").returncode == 0
    calls = (tmp_path / "calls").read_text().split()
    changes = [verb for verb in calls if verb.endswith(("create", "delete", "scp"))]
    assert changes == ["queue-delete", "queue-create", "scp", "queue-delete"]


@pytest.mark.parametrize(("status", "printed"), [(143, "requeue 7\n"), (0, ""), (2, "")])
def test_slurm_requeues_only_a_job_that_was_told_to_stop(tmp_path, status, printed):
    programs = dict(srun='#!/bin/sh\nshift; exec "$@"\n', scontrol='#!/bin/sh\necho "$@"\n')
    environment = install(tmp_path, **programs) | {"SLURM_JOB_ID": "7"}
    command = ["bash", ROOT / "scripts/slurm.sbatch", "sh", "-c", f"exit {status}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, printed)
