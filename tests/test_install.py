"""The README's first command outside the checkout, from a wheel and from a git URL.

Both are built from the last commit. The dependencies come from the running environment.
"""

import json
import os
import subprocess
import sys

import pytest
from helpers import ROOT, run_python

pytestmark = pytest.mark.long

PIP = ("-m", "pip", "--quiet")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_trains(tmp_path, source):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_python(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, package)
        (package,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run_python(*PIP, "install", *OFFLINE, "--target", site, package)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {
        "bin",
        "seq2seq",
        "vit_jax",
        "vit_seq2seq",
    }

    def run(*command):
        env = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    where = run(sys.executable, "-c", "import vit_jax.configs.pretrain as m; print(m.__file__)")
    assert where.startswith(str(site))
    assert "translate:rnn" in run(site / "bin" / "seq2seq", "configs")
    flags = ("--config=pretrain:digits", "--workdir=runs/digits", "--config.epochs=5")
    assert json.loads(run(site / "bin" / "vit-jax", "train", *flags))["eval/accuracy"] > 0.7
