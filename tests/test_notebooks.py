"""Each notebook runs as it is, but for smaller values in its cell that is tagged `parameters`."""

import ast
import glob
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from helpers import ROOT, write_class_folders
from nbclient import NotebookClient

import seq2seq
import vit_jax
from vit_jax import analysis

NOTEBOOKS = sorted(path.stem for path in ROOT.glob("notebooks/*.ipynb"))


def read(name):
    return nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)


def code(name):
    return [cell.source for cell in read(name).cells if cell.cell_type == "code"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    monkeypatch.delenv("XLA_FLAGS")  # Unlike most tests, these run for longer than they compile.
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setenv("TMPDIR", str(tmp_path))

    def execute(name, **values):
        """Gives the notebook's text, and how many pictures it showed."""
        notebook = read(name)
        (cell,) = (x for x in notebook.cells if "parameters" in x.metadata.get("tags", ()))
        for variable, value in values.items():
            assert re.search(f"^{variable} = ", cell.source, re.M)
            cell.source += f"\n{variable} = {value!r}"
        NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
        nbformat.write(notebook, tmp_path / "executed.ipynb")
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        shown = [output.get("data", {}) for output in outputs]
        texts = [x.get("text", "") for x in outputs] + [x.get("text/plain", "") for x in shown]
        text = "\n".join(texts)
        assert " object at 0x" not in text and "Traceback" not in text
        return SimpleNamespace(text=text, pictures=sum("image/png" in each for each in shown))

    return execute


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_results_are_stored_and_small(name):
    cells = [cell for cell in read(name).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    for cell in cells:
        if ".plot(" in cell.source:
            assert any("image/png" in each.get("data", {}) for each in cell.outputs)
    assert (ROOT / "notebooks" / f"{name}.ipynb").stat().st_size < 400_000


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_only_the_public_api_is_used(name):
    public = dict(vit_jax=vit_jax.__all__, seq2seq=seq2seq.__all__, analysis=analysis.__all__)
    for node in ast.walk(ast.parse("\n".join(code(name)))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(tuple(public)):
            assert {each.name for each in node.names} <= set(public[node.module])
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_") or node.attr == "__version__"
            assert node.attr in public.get(getattr(node.value, "id", ""), [node.attr])


@pytest.mark.parametrize("name", NOTEBOOKS)
@pytest.mark.parametrize(
    ("machine", "needs"),
    [("present", None), ("cpu", []), ("gpu", ["jax[cuda12]"]), ("tpu", ["jax[tpu]"])],
)
def test_the_install_cell_suits_the_machine(name, machine, needs, monkeypatch, tmp_path):
    commands, installed = [], dict(present="vit_jax", gpu="jax_cuda12_plugin").get(machine)
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        patch.setenv("TPU_SKIP_MDS_QUERY", "1")  # jax sets it on a machine without a TPU.
        patch.setattr(glob, "glob", lambda name: machine == "tpu" and "vfio" in name)
        patch.setattr(importlib.util, "find_spec", lambda module: module == installed)
        patch.setattr(shutil, "which", lambda _: machine == "gpu")
        patch.setattr(subprocess, "run", lambda words, check: commands.append(words[5:]))
        exec(code(name)[0], {"input": lambda _: "URL "})
    loaded = [f"{x}=={importlib.metadata.version(x)}" for x in ("numpy", "scipy", "jax", "jaxlib")]
    assert commands == ([] if needs is None else [["git+URL", *needs, *loaded]])


@pytest.mark.slow
def test_the_install_cell_works_as_on_colab(tmp_path):
    """In a new Python 3.13, with NumPy 2.1 imported first. It installs from the package index."""
    chosen = os.environ | {"PYENV_VERSION": "3.13"}  # Matters only where pyenv is installed.
    subprocess.run(["python3.13", "-m", "venv", tmp_path], check=True, env=chosen)
    python = tmp_path / "bin/python"
    subprocess.run([python, "-m", "pip", "install", "-q", "numpy==2.1.*"], check=True)
    use = f"import vit_jax; vit_jax.train('pretrain:digits', {str(tmp_path / 'run')!r}, epochs=1)"
    script = "\n".join(["import numpy.random", code(NOTEBOOKS[0])[0], use])
    subprocess.run([python, "-c", script], cwd=ROOT / "notebooks", check=True)
    assert (tmp_path / "run/checkpoints").is_dir()


@pytest.mark.long
@pytest.mark.hub
def test_classify_a_photo(real_vit, run):
    shown = run("classify_a_photo")
    assert re.search(r"%  (palace|stupa|monastery|bell cote)", shown.text) and shown.pictures == 2


@pytest.mark.long
@pytest.mark.hub
def test_finetune_at_higher_resolution(real_vit, run, tmp_path):
    write_class_folders(tmp_path / "site/flower_photos", dict(red=6, blue=6))
    archive = Path(shutil.make_archive(tmp_path / "flowers", "gztar", tmp_path / "site"))
    values = dict(SOURCE="google/vit-base-patch16-224", FLOWERS=archive.as_uri(), EXAMPLES=8)
    shown = run("finetune_at_higher_resolution", RESOLUTION=240, STEPS=2, **values)
    assert "from 14x14 to 15x15 (bicubic)" in shown.text and "Training: " in shown.text
    assert "['blue', 'red']" in shown.text and "'probability'" in shown.text and shown.pictures == 2


@pytest.mark.long
@pytest.mark.hub
def test_do_vits_see_like_cnns(real_vit, run):
    shown = run("do_vits_see_like_cnns", COUNT=4)
    first, last = re.findall(r"(\d+) to \d+ px", shown.text)
    assert int(first) < 20 < 80 < int(last) and shown.pictures == 6


@pytest.mark.long
def test_sam_and_the_loss_landscape(run):
    shown = run("sam_and_the_loss_landscape", EPOCHS=6)
    plain, sam = map(float, re.findall(r"top eigenvalue ([\d.]+)", shown.text))
    assert 0 < sam != plain > 0 and shown.pictures == 2


@pytest.mark.long
def test_translate_from_rnn_to_transformer(run):
    shown = run("translate_from_rnn_to_transformer", STEPS=120)
    assert len(re.findall(r"BLEU [\d.]+: \w+ hat ", shown.text)) == 3 and shown.pictures == 2


@pytest.mark.long
def test_plan_a_pod_job(run):
    shown = run("plan_a_pod_job", MODEL="ViT-Ti/32", TARGETS=["v3-8"])
    assert "ViT-G/14: 1,844M weights, 27.5 GiB" in shown.text
    assert "core-days" in shown.text


@pytest.mark.long
@pytest.mark.hub
def test_search_your_photos_by_text(from_hub, run):
    shown = run("search_your_photos_by_text", SOURCE=from_hub("google/siglip-base-patch16-224"))
    assert "many roofs: photos/0.jpg" in shown.text and "photos/2.jpg flower" in shown.text


@pytest.mark.slow
@pytest.mark.hub
def test_detect_objects(from_hub, run):
    shown = run("detect_objects", DETECTOR=from_hub("facebook/detr-resnet-50"), STEPS=2)
    assert re.search(r"person: (99|100)%", shown.text) and "AP50 0." in shown.text
    assert shown.pictures == 1
