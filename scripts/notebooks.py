"""Runs a notebook, and stores its results in it, small enough to browse.

    python scripts/notebooks.py notebooks/classify_a_photo.ipynb SHOW_PHOTO=False

Each assignment is Python, and holds for this run alone. Logs and previews of files are not stored,
since they show this machine's paths and the user's photos.
"""

import base64
import io
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from PIL import Image

_WIDTH, _COLOURS = 800, 256


def store_results(file: Path, assignments: Sequence[str]) -> None:
    notebook, ran = nbformat.read(file, 4), nbformat.read(file, 4)
    for cell in ran.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source = "\n".join([cell.source, *assignments])
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(ran, resources={"metadata": {"path": folder}}).execute()
    for cell, done in zip(notebook.cells, ran.cells, strict=True):
        if cell.cell_type == "code":
            cell.update(execution_count=done.execution_count, outputs=[*_kept(done.outputs)])
    nbformat.write(notebook, file)


def _kept(outputs: Sequence[Any]) -> Iterator[Any]:
    for output in outputs:
        data = output.get("data", {})
        data.pop("image/jpeg", None)  # Pillow gives a picture in both forms.
        if "image/png" in data:
            data["image/png"] = _smaller(data["image/png"])
        if output.get("name") != "stderr" and "text/html" not in data:
            yield output


def _smaller(encoded: str) -> str:
    picture = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")
    picture.thumbnail((_WIDTH, _WIDTH))
    picture.quantize(_COLOURS, Image.Quantize.FASTOCTREE).save(
        file := io.BytesIO(), "PNG", optimize=True
    )
    return base64.b64encode(file.getvalue()).decode()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    store_results(Path(sys.argv[1]), sys.argv[2:])
