"""Workdirs and exports as each format version wrote them. They are never made anew.

Each workdir was stopped at step 2 of 4. `expected.json` has what that release got from them.
"""

import json
import shutil

import numpy as np
import pytest
from bert_helpers import phrases, write_table
from helpers import ROOT, assert_close, metrics, saved_steps
from text_helpers import toy_pairs, write_split

import seq2seq
import vit_jax
from vit_jax.weights.checkpoints import FORMAT_VERSION

STORED = ROOT / "tests" / "stored"
VERSIONS = sorted(path.name for path in STORED.iterdir() if path.name.isdecimal())
IMAGE = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4


def outputs(source):
    if source.name.startswith("vit"):
        net = vit_jax.load(source)
        return [net.labels, net(net.preprocess(IMAGE)[None]).tolist()]
    net = seq2seq.load(source)
    if source.name.startswith("bert"):
        return [net.labels, net(**net.encode(["ant bee red"])).tolist()]
    ids = np.array(net.encode(["dog runs red big"]))
    return [list(net.languages), net.model.apply(net.variables, ids, ids)[0, -1].tolist()]


def dataset(name, folder):
    """It was elsewhere when the run began."""
    if name == "bert":
        return write_table(folder / "phrases.tsv", ("text", "label"), phrases(60, 0))
    (folder / "toy").mkdir()
    return "digits" if "vit" in name else write_split(folder / "toy", "train", toy_pairs(200, 0))


def expected(version):
    return json.loads((STORED / version / "expected.json").read_text())


def test_this_format_version_has_its_fixture():
    assert str(FORMAT_VERSION) in VERSIONS


@pytest.mark.parametrize("version", VERSIONS)
def test_all_of_it_opens(version):
    stored = expected(version)["outputs"]
    assert stored.keys() == {path.name for path in (STORED / version).iterdir()} - {"expected.json"}
    for name, (names, numbers) in stored.items():
        found = outputs(STORED / version / name)
        assert found[0] == names
        assert_close(found[1], numbers)


@pytest.mark.long
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", ["vit", "vit_lora", "transformer", "bert"])
def test_a_run_resumes_to_the_same_end(version, name, tmp_path):
    workdir = shutil.copytree(STORED / version / name, tmp_path / name)
    before = metrics(workdir, "train/loss")
    vit_jax.train(workdir / "config.json", workdir, dataset=dataset(name, tmp_path))
    losses = metrics(workdir, "train/loss")
    assert losses[: len(before)] == before and saved_steps(workdir)[-1] == 4
    assert_close(losses, expected(version)["losses"][name], 1e-4)
    assert_close(outputs(workdir)[1], expected(version)["resumed"][name], 1e-3)
