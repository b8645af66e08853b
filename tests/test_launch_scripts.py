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
home, verb = pathlib.Path.home(), sys.argv[4]
state = home / "state"
with open(home / "calls", "a") as calls:
    print(verb, file=calls)
if verb == "list":
    print("pod-2 READY")
    print(f"pod {state.read_text()}" if state.exists() else "")
elif verb == "create":
    state.write_text("READY")
elif verb == "delete":
    state.unlink()
elif verb == "ssh":
    (script,) = (word[10:] for word in sys.argv if word.startswith("--command="))
    script = "mkdir -p ~/vit-job/code" if "pip install" in script else script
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
    printed = [shlex.split(line) for line in tpu("launch", "--dry-run", *JOB).stdout.splitlines()]
    assert [words[4] for words in printed if words[0] == "gcloud"] == [
        *("list", "create", "scp", "ssh", "ssh")
    ]
    assert {"--accelerator-type=v5litepod-16", "--spot", "--zone=z"} <= set(printed[2])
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


@pytest.mark.parametrize(("status", "printed"), [(143, "requeue 7\n"), (0, ""), (2, "")])
def test_slurm_requeues_only_a_job_that_was_told_to_stop(tmp_path, status, printed):
    programs = dict(srun='#!/bin/sh\nshift; exec "$@"\n', scontrol='#!/bin/sh\necho "$@"\n')
    environment = install(tmp_path, **programs) | {"SLURM_JOB_ID": "7"}
    command = ["bash", ROOT / "scripts/slurm.sbatch", "sh", "-c", f"exit {status}"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, printed)
