"""What it costs to know a data set by its contents.

python benchmarks/reading.py launch CHECKOUT   200,000 files, against an older checkout
python benchmarks/reading.py columns           a table of 500 columns, and one of 5,000
"""

import io
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from figures import Figure, run_named
from PIL import Image

from vit_jax.data.sources.layouts import open_dataset

FILES, CLASSES = 200_000, 100


def _picture() -> bytes:
    Image.new("L", (8, 8)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def launch(scratch: Path, data: Path) -> Iterator[Figure]:
    """A whole command of one step, with a holdout. `data` is the other checkout."""
    picture = _picture()
    for label in range(CLASSES):
        (folder := scratch / "photos" / f"class_{label}").mkdir(parents=True)
        for number in range(label, FILES, CLASSES):
            (folder / f"IMG_{number}.jpg").write_bytes(picture + str(number).encode())
    time.sleep(3)  # What has only just changed is not cached.

    def seconds(checkout: Path, name: str) -> float:
        fields = dict(dataset=scratch / "photos", total_steps=1, resolution=8, eval_split="holdout")
        words = ["--config=pretrain:digits", f"--workdir={scratch / name}"]
        words += [f"--config.{field}={value}" for field, value in fields.items()]
        env = os.environ | {"VIT_JAX_CACHE": str(scratch / "cache"), "PYTHONPATH": str(checkout)}
        start = time.perf_counter()
        subprocess.check_output(
            [sys.executable, "-m", "vit_jax.main", *words], env=env, cwd=scratch
        )
        return time.perf_counter() - start

    here = Path(__file__).resolve().parent.parent
    first = seconds(data.resolve(), "old_0"), seconds(here, "new_0")
    old, new = seconds(data.resolve(), "old_1"), seconds(here, "new_1")
    yield Figure("first launch, there and here", "{:.1f} s, {:.1f} s".format(*first))
    yield Figure("repeated launch", f"{old:.1f} s, {new:.1f} s", "at most twice", new <= 2 * old)


def columns(scratch: Path) -> Iterator[Figure]:
    for row in range(200):
        (scratch / f"{row}.jpg").write_bytes(_picture())

    def seconds(count: int) -> float:
        lines = [",".join(["file", *(f"c{column}" for column in range(count))])]
        for row in range(200):
            lines.append(f"{row}.jpg," + ",".join("01"[n % 50 == row % 50] for n in range(count)))
        (scratch / "table.csv").write_text("\n".join(lines))
        start = time.process_time()
        open_dataset(scratch / "table.csv")
        return time.process_time() - start

    narrow, wide = seconds(500), seconds(5000)
    measured = f"{narrow:.2f} s, {wide:.2f} s"
    yield Figure("500 and 5,000 columns", measured, "under 15 times", wide < 15 * narrow)


if __name__ == "__main__":
    sys.exit(run_named(__doc__, launch, columns))
