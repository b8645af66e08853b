import re

import nbformat
import pytest
from helpers import ROOT
from nbclient import NotebookClient

pytestmark = pytest.mark.hub


def run(name, folder, monkeypatch):
    """Runs a notebook as it is. Gives what it printed, and how many pictures it showed."""
    monkeypatch.delenv("MPLBACKEND")
    monkeypatch.delenv("XLA_FLAGS")  # Unlike most tests, these run for longer than they compile.
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setenv("TMPDIR", str(folder))
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    NotebookClient(notebook, timeout=500, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    return printed, sum("image/png" in output.get("data", {}) for output in outputs)


def test_classify_a_photo(real_vit, tmp_path, monkeypatch):
    printed, pictures = run("classify_a_photo", tmp_path, monkeypatch)
    assert re.search(r"china\.jpg: (palace|stupa|monastery|bell cote)", printed)
    assert pictures == 2


def test_finetune_at_higher_resolution(real_vit, tmp_path, monkeypatch):
    printed, pictures = run("finetune_at_higher_resolution", tmp_path, monkeypatch)
    assert "from 14x14 to 24x24 (bicubic)" in printed
    assert "from 4x4 to 6x6 (bilinear)" in printed
    assert float(re.findall(r"after fine-tuning: ([\d.]+)%", printed)[0]) > 85
    assert pictures == 2
