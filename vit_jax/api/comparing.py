"""`compare`: how runs differ, and what each has scored."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vit_jax.core.errors import UserError, printable
from vit_jax.core.log import log
from vit_jax.io import page
from vit_jax.io.files import PathLike, any_path, folders_in, no_such_path, read_json
from vit_jax.io.publishing import check_free, publish
from vit_jax.training.task import Task
from vit_jax.training.workdir.launches import split_stored
from vit_jax.training.workdir.logs import read_metrics
from vit_jax.weights import checkpoints
from vit_jax.weights.checkpoints import CONFIG_FILE, LAUNCH_KEY

_NOT_SCORES = ("count", "seen", "unreadable", "truncated")
_OF_THE_SCORED_DATA = ("dataset", "eval_split", "eval_examples")
_MOST_CURVES = 6


@dataclasses.dataclass(frozen=True)
class _Run:
    workdir: Path
    fields: Mapping[str, Any]
    records: Sequence[Mapping[str, Any]]

    @classmethod
    def read(cls, workdir: Path) -> "_Run":
        _, fields = split_stored(read_json(workdir / CONFIG_FILE))
        return cls(workdir, fields, read_metrics(workdir))

    def curve(self, name: str) -> dict[int, float]:
        return {x["step"]: x[name] for x in self.records if isinstance(x.get(name), int | float)}

    def outcome(self) -> dict[str, Any]:
        """The scores are those of the model that `load` gives, or the last ones before it."""
        saved = [int(each.name) for each in checkpoints.by_preference(self.workdir)]
        evaluated = (x for x in self.records if any(name.startswith("eval/") for name in x))
        known = [x for x in evaluated if saved and x["step"] <= saved[0]]
        scores = {
            name.removeprefix("eval/"): value
            for name, value in (known[-1] if known else {}).items()
            if name != "step" and not isinstance(value, str)
        }
        scored = known[-1]["step"] if known else None
        steps = dict(step=max(saved, default=0), total_steps=self.fields["total_steps"])
        return dict(workdir=str(self.workdir), **steps, scored_step=scored, scores=scores)


def compare(workdirs: Sequence[PathLike], *, report: PathLike | None = None) -> dict[str, Any]:
    """Gives `runs`: for each its `workdir`, the `fields` in which they differ, and its `scores`.

    A run also has `step`, `total_steps`, and the `scored_step` that its scores are from.

    Args:
      workdirs: finished or not. A folder of workdirs, such as a sweep's, stands for all of them.
      report: a new folder, for a page with the table and the curves.
    """
    if report is not None:
        check_free(any_path(report))
    given = [workdirs] if isinstance(workdirs, str | os.PathLike) else workdirs
    found = dict.fromkeys(workdir for each in given for workdir in _workdirs_in(any_path(each)))
    if not (runs := [_Run.read(workdir) for workdir in found]):
        raise UserError("Name at least one workdir to compare.")
    names = {name for run in runs for name in run.fields} - {*Task.may_change, "total_steps"}
    differing = [x for x in sorted(names) if len({repr(run.fields.get(x)) for run in runs}) > 1]
    if unlike := [name for name in _OF_THE_SCORED_DATA if name in differing]:
        log.warning(f"The runs differ in {unlike[0]}, so their scores are of different examples.")
    rows = [x.outcome() | {"fields": {k: x.fields.get(k) for k in differing}} for x in runs]
    if report is not None:
        publish(any_path(report), {page.FILE: _page(runs, rows)})
    return {"runs": rows}


def table(rows: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """A header and a line for each of the `runs`, in words."""
    fields = list(rows[0]["fields"])
    scores = list({name: 0 for row in rows for name in row["scores"] if name not in _NOT_SCORES})
    lines = [["run", *scores, "scored at", "steps", *fields]]
    for name, row in zip(_short_names([row["workdir"] for row in rows]), rows, strict=True):
        steps = f"{row['step']} of {row['total_steps']}"
        values = [*map(row["scores"].get, scores), row["scored_step"], steps]
        values += row["fields"].values()
        lines.append([name, *map(_in_words, values)])
    return lines


def aligned(lines: Sequence[Sequence[str]]) -> Iterator[str]:
    shown = [[*map(printable, line)] for line in lines]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    return ("  ".join(map(str.ljust, line, widths)).rstrip() for line in shown)


def _in_words(value: Any) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _short_names(workdirs: Sequence[str]) -> list[str]:
    """Without their folder, if all lie in one."""
    folders, _, names = zip(*(each.rpartition("/") for each in workdirs), strict=True)
    return list(names if len(set(folders)) == 1 else workdirs)


def _workdirs_in(folder: Path) -> list[Path]:
    def is_workdir(path: Path) -> bool:
        return (path / CONFIG_FILE).is_file() and LAUNCH_KEY in read_json(path / CONFIG_FILE)

    if not folder.exists():
        raise no_such_path("workdir", folder)
    if folder.is_dir() and is_workdir(folder):
        return [folder]
    if folder.is_dir() and (inner := list(filter(is_workdir, folders_in(folder)))):
        return inner
    raise UserError(f"{folder} is no workdir of a run, and holds none.")


def _page(runs: Sequence[_Run], rows: Sequence[Mapping[str, Any]]) -> bytes:
    from vit_jax.core.figures import as_png, new_figure

    shown, (header, *lines) = page.Page("Comparison of runs"), table(rows)
    shown.text("The table has the runs' evaluation scores, and the fields in which they differ.")
    shown.table(header, lines)
    shown.heading("Curves")
    scores = [f"eval/{name}" for name in header[1 : header.index("scored at")]]
    for metric in [*scores[:_MOST_CURVES], "train/loss", "train/learning_rate"]:
        axes = (figure := new_figure(9, 3.6, metric)).subplots()
        for number, run in enumerate(runs):
            points, style = run.curve(metric), ("-", "--", ":", "-.")[number // 10 % 4]
            axes.plot([*points], [*points.values()], style, marker="." * (len(points) < 30))
        axes.set_xlabel("step")
        names = [printable(line[0]) for line in lines]
        legend = figure.legend(axes.lines, names, loc="outside right upper", fontsize="small")
        for text in legend.get_texts():
            text.set_parse_math(False)
        shown.chart(as_png(figure), metric)
    return shown.to_bytes()
