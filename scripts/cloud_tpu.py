"""Launches, watches and relaunches a training job on a Cloud TPU slice, through gcloud.

    python scripts/cloud_tpu.py launch NAME --zone=ZONE --type=v5litepod-16 --spot -- \\
        vit-jax train --config=pretrain:imagenet --workdir=gs://BUCKET/runs/b16 ...

It needs only Python and gcloud. It has been tested against a stand-in for gcloud, and never
against real hardware: read what --dry-run prints first.
"""

import argparse
import contextlib
import shlex
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RUNTIMES = {"v5litepod": "v2-alpha-tpuv5-lite", "v5p": "v2-alpha-tpuv5", "v6e": "v2-alpha-tpuv6e"}
GONE = ("ABSENT", "PREEMPTED", "TERMINATED", "STOPPED")
REQUEST_OVER = ("ABSENT", "FAILED", "SUSPENDED")  # A queued request that will give no slice.
_QUEUE = "queued-resources"
_LONG_RUN = 3600  # Seconds after which a failure no longer counts with those before it.
ACTIONS = {
    "launch": "create the slice unless it is there, install this checkout, and start the job",
    "relaunch": "stop the job, which saves, and launch it; a preempted slice is replaced",
    "keep": "launch, and launch again after each preemption, until the job ends",
    "watch": "follow the log",
    "stop": "make the job save and end",
    "delete": "stop the job and delete the slice, which ends the charges for it",
}

# These run on every host, in ~/vit-job. The job holds the lock `running` for as long as it lives.
_PLACE = "mkdir -p ~/vit-job && cd ~/vit-job || exit; "
_STATUS = "if ! flock -n running true; then echo running; else cat status || echo idle; fi"
_STOP = (
    "flock -n running true || { kill -TERM $(cat pid); flock -w 600 running true; }"
    " || { kill -KILL $(cat pid); flock -w 60 running true; }"
)
_INSTALL = (
    "rm -rf code && mkdir code && tar -xzf ~/vit-job.tar.gz -C code"
    " && python3 -m pip install --quiet --user uv"
    " && python3 -m uv venv --quiet --allow-existing --python 3.12 venv"
    " && python3 -m uv pip install --quiet --python venv --reinstall-package vit-seq2seq"
    " './code[tpu]'"
)
_JOB = (
    'export PATH="$HOME/vit-job/venv/bin:$PATH"; cd code; "$@" & echo $! > ../pid;'
    " wait $!; echo $? > ../status"
)


class Busy(SystemExit):
    pass


class Slice:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self._commit = ""  # Fixed at the first launch, so that a run keeps its code.
        self._created = (
            False  # Whether the slice is of this process's making, and holds no job yet.
        )

    def launch(self) -> None:
        args, state = self.args, self.state()
        if state == "READY" and "running" in self.statuses():
            raise Busy(f"A job is running on {args.name}. Use relaunch to replace it.")
        git = ["git", "-C", str(ROOT)]
        self._commit = self._commit or self.run([*git, "rev-parse", args.revision], True).strip()
        with tempfile.TemporaryDirectory() as folder:
            archive = f"{folder}/vit-job.tar.gz"
            self.run([*git, "archive", f"--output={archive}", self._commit or args.revision])
            if state in GONE:
                self.create(state)
            copy = archive, f"{args.name}:vit-job.tar.gz"
            self.gcloud("scp", *copy, "--worker=all", *args.ssh_flags)
        self.ssh(_INSTALL)
        # The cache goes beside the workdir, so that a new slice need not index the data again.
        cache = f"VIT_JAX_CACHE={_workdir(args.command)}/cache"
        job = [
            "flock",
            "-w",
            "5",
            "running",
            "bash",
            "-c",
            _JOB,
            "job",
            "env",
            cache,
            *args.command,
        ]
        self._created = False
        # gcloud repeats a command whose connection drops. Only the first gets to make the folder.
        self.ssh(
            f"mkdir -p launches; mkdir launches/{uuid.uuid4().hex} 2> /dev/null || exit 0; "
            f"rm -f status && {{ setsid nohup {shlex.join(job)} >> log 2>&1 < /dev/null & }} "
            "&& sleep 1"
        )

    def create(self, state: str) -> None:
        args = self.args
        runtime = args.runtime or RUNTIMES.get(args.type.split("-")[0], "tpu-ubuntu2204-base")
        options = [f"--accelerator-type={args.type}", *["--spot"] * args.spot, *args.create_flags]
        if not args.queued:
            if state != "ABSENT":
                self.gcloud("delete", args.name, "--quiet")
            self.gcloud("create", args.name, f"--version={runtime}", *options)
            self._created = True
            return
        if (request := self.request_state()) in REQUEST_OVER or state != "ABSENT":
            if request != "ABSENT" or state != "ABSENT":
                self.remove()
            options += [f"--node-id={args.name}", f"--runtime-version={runtime}"]
            self.gcloud("create", args.name, *options, group=_QUEUE)
            self._created = True
        print(f"Waiting for {args.name}. The request stays until you delete it.", file=sys.stderr)
        while not args.dry_run and (request := self.request_state()) != "ACTIVE":
            if request in REQUEST_OVER:
                raise subprocess.CalledProcessError(1, ["The request for", args.name])
            time.sleep(args.poll)

    def relaunch(self) -> None:
        self.stop()
        self.launch()

    def keep(self) -> None:
        launched, failures, since = False, 0, time.monotonic()
        false_starts = 0  # Launches in a row that left a slice without a job.
        while True:
            try:
                state = self.state()
                statuses = []
                # A lost connection says nothing of a job that was started, so it is asked again.
                with contextlib.suppress(*[subprocess.CalledProcessError] * (not launched)):
                    statuses = self.statuses() if state == "READY" else []
                if "running" in statuses:
                    launched, false_starts = True, 0
                elif state == "READY" or state in GONE:
                    if launched and statuses:
                        failures = 1 if time.monotonic() - since > _LONG_RUN else failures + 1
                        if set(statuses) == {"0"} or failures > self.args.retries:
                            self.finish(statuses)
                    if state == "READY" and false_starts > self.args.retries:
                        self.give_up()
                    launched, false_starts = False, false_starts + 1 if state == "READY" else 1
                    self.launch()
                    launched, false_starts, since = True, 0, time.monotonic()
            except Busy:
                launched, false_starts = True, 0
            except subprocess.CalledProcessError as error:  # No capacity, or preempted meanwhile.
                print(f"{shlex.join(error.cmd[:5])} failed; trying again.", file=sys.stderr)
            if self.args.dry_run:
                return
            time.sleep(self.args.poll)

    def give_up(self) -> None:
        cost = f"{self.args.name} is charged for until you delete it."
        if self._created:
            self.remove()
            cost = f"{self.args.name}, which was created for it, is deleted."
        sys.exit(f"Error: The job could not be installed and started; see above. {cost}")

    def finish(self, statuses: Sequence[str]) -> None:
        print(
            f"The job has ended with status {', '.join(sorted(set(statuses)))}. {self.args.name} "
            "is charged for until you delete it.",
            file=sys.stderr,
        )
        sys.exit(set(statuses) != {"0"})

    def watch(self) -> None:
        self.ssh("tail -n 50 -F log")  # Of all, since gcloud's worker 0 need not be jax's host 0.

    def stop(self) -> None:
        if self.args.dry_run or self.state() == "READY":
            self.ssh(_STOP)

    def delete(self) -> None:
        with contextlib.suppress(subprocess.CalledProcessError):  # A stuck slice must go too.
            self.stop()
        self.remove()

    def remove(self) -> None:
        """With its queued request, which could else be granted later, and charged for."""
        if self.request_state() != "ABSENT":
            self.gcloud("delete", self.args.name, "--force", "--quiet", group=_QUEUE)
        else:
            self.gcloud("delete", self.args.name, "--quiet")

    def state(self) -> str:
        return self._listed("state", "tpu-vm")

    def request_state(self) -> str:
        try:
            return self._listed("state.state", _QUEUE)
        except subprocess.CalledProcessError:
            if self.args.queued:
                raise
            return "ABSENT"  # Not every account may list the queue.

    def _listed(self, field: str, group: str) -> str:
        columns = f"--format=value(name.basename(),{field})"
        lines = self.gcloud("list", columns, capture=True, group=group).splitlines()
        states = dict(line.split() for line in lines if len(line.split()) == 2)
        return states.get(self.args.name, "ABSENT")

    def statuses(self) -> list[str]:
        """Of each host: "running", "idle", or the job's exit status."""
        return self.ssh(f"{{ {_STATUS}; }} 2> /dev/null", capture=True).split()

    def ssh(self, script: str, capture: bool = False) -> str:
        options = ("--worker=all", f"--command={_PLACE}{script}", *self.args.ssh_flags)
        return self.gcloud("ssh", self.args.name, *options, capture=capture)

    def gcloud(self, *words: str, capture: bool = False, group: str = "tpu-vm") -> str:
        where = [f"--zone={self.args.zone}"]
        where += [f"--project={self.args.project}"] if self.args.project else []
        return self.run([*self.args.gcloud, "compute", "tpus", group, *words, *where], capture)

    def run(self, command: list[str], capture: bool = False) -> str:
        if self.args.dry_run:
            print(shlex.join(command))
            return ""
        stdout = subprocess.PIPE if capture else None
        return subprocess.run(command, check=True, stdout=stdout, text=True).stdout or ""


def _workdir(command: Sequence[str]) -> str:
    words = [part for word in command for part in word.split("=", 1)]
    return words[words.index("--workdir") + 1].rstrip("/") if "--workdir" in words[:-1] else ""


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"{action:<10}{summary}" for action, summary in ACTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("action", choices=ACTIONS)
    parser.add_argument("name", help="of the slice")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project", help="default: gcloud's")
    parser.add_argument("--type", help="such as v3-32 or v5e-16")
    parser.add_argument("--runtime", help="the VM's image; default: the usual one for the type")
    parser.add_argument("--spot", action="store_true", help="cheaper, and can be preempted")
    parser.add_argument("--queued", action="store_true", help="wait in Google's queue for a slice")
    words = {"--create-flags": "for gcloud's create", "--ssh-flags": "for gcloud's ssh and scp"}
    for flag, purpose in words.items():
        parser.add_argument(flag, type=shlex.split, default="", help=f'{purpose}: ="--a --b=c"')
    parser.add_argument("--gcloud", type=shlex.split, default="gcloud", help='or "gcloud alpha"')
    parser.add_argument("--revision", default="HEAD", help="the commit to install (default: HEAD)")
    parser.add_argument("--poll", type=float, default=60, help="seconds between the checks of keep")
    parser.add_argument("--retries", type=int, default=2, help="of keep, after failures in a row")
    parser.add_argument("--dry-run", action="store_true", help="print the commands, and run none")
    split = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:split])
    args.command = list(argv[split + 1 :])
    if args.action in ("launch", "relaunch", "keep"):
        if not args.type or not args.command:
            parser.error(f"{args.action} needs --type, and the training command after --")
        if not _workdir(args.command).startswith("gs://"):
            parser.error("the command needs a --workdir on gs://, since a slice's disks are lost")
        args.type = args.type.replace("v5e-", "v5litepod-")
    return args


def main(argv: Sequence[str]) -> int:
    args = parse(argv)
    try:
        getattr(Slice(args), args.action)()
    except subprocess.CalledProcessError as error:
        sys.exit(f"Error: {shlex.join(error.cmd[:5])} failed with status {error.returncode}.")
    except FileNotFoundError as error:
        sys.exit(f"Error: {error.filename} is not installed.")
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
