"""`metrics.jsonl`, TensorBoard events and the progress bar."""

import contextlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from vit_jax.files import replace_text
from vit_jax.log import log, printable
from vit_jax.training.workdir import METRICS_FILE

_BAR = "{desc} {percentage:3.0f}%|{bar}| {n}/{total} [{elapsed}, {remaining} left{postfix}]"


def read_metrics(workdir: Path) -> list[dict[str, Any]]:
    """The lines of `metrics.jsonl`, without one that a kill cut short."""
    path = workdir / METRICS_FILE
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            records.append(json.loads(line))
    return records


def _indented(text: str) -> str:
    """TensorBoard renders Markdown, in which indented lines stay text."""
    return "\n".join(f"    {printable(line)}" for line in text.split("\n"))


class RunLog:
    """Continues after `start` steps. Later lines are dropped, since their steps will run again."""

    def __init__(self, workdir: Path, start: int, total: int, unit: str) -> None:
        from tensorboardX import SummaryWriter

        self._path, self._unit = workdir / METRICS_FILE, unit
        kept = [record for record in read_metrics(workdir) if record["step"] <= start]
        replace_text(self._path, "".join(json.dumps(record) + "\n" for record in kept))
        # The suffix keeps a relaunch within the same second from overwriting the last file.
        self._events = SummaryWriter(
            str(workdir), purge_step=start + 1, flush_secs=10, filename_suffix=f".{start}"
        )
        self._bar = tqdm(
            desc="Training",
            initial=start,
            total=total,
            bar_format=_BAR,
            dynamic_ncols=True,
        )

    def train(self, step: int, values: Mapping[str, float]) -> None:
        self._write(step, "train", values)
        rate = values["examples_per_second"]
        self._bar.set_postfix_str(
            f"loss {values['loss']:.3f}, {rate:.{0 if rate >= 100 else 2}f} {self._unit}/s",
            refresh=False,
        )
        self._bar.update(step - self._bar.n)

    def evaluation(self, step: int, values: Mapping[str, float | str]) -> None:
        self._write(step, "eval", values)
        numbers = (f"{k} {round(v, 4)}" for k, v in values.items() if not isinstance(v, str))
        texts = (_indented(text) for text in values.values() if isinstance(text, str))
        log.info("\n".join([f"Step {step}: {', '.join(numbers)}", *texts]))

    def _write(self, step: int, group: str, values: Mapping[str, float | str]) -> None:
        record: dict[str, float | str | None] = {"step": step}
        for name, value in values.items():
            tag = f"{group}/{name}"
            if isinstance(value, str):
                record[tag] = value
                self._events.add_text(tag, _indented(value), step)
            else:
                record[tag] = value if math.isfinite(value) else None  # JSON has no NaN.
                self._events.add_scalar(tag, value, step)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        self._events.close()
