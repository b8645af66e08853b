"""Writes docs/fields.md and docs/python.md, from the comments and docstrings of the code."""

import dataclasses
import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import vit_jax
from vit_jax.training.task import TASKS

DOCS = Path(__file__).resolve().parent.parent / "docs"
NOTICE = "<!-- Written by scripts/reference.py. Edit the code, and run that. -->"
FIELDS_INTRODUCTION = """
Set a field as `--config.batch=64` on the command line, or as `batch=64` in Python. Write a list as
`a,b,c`. A field that is `None` is filled in when the run starts, and the workdir's `config.json`
shows its value.

The defaults below are the tasks' own, and a recipe changes many of them. `vit-jax configs NAME`
prints a recipe's values.
"""
PYTHON_INTRODUCTION = """
These names are public, and keep working in later releases. [Analysis](analysis.md) has those of
`vit_jax.analysis`. Messages go to the logger `vit_jax`; raise its level to silence them.
"""
BASES = {
    "Every task": vit_jax.Task,
    "Every task on a model": vit_jax.ModelTask,
    "Every task on labelled files": vit_jax.ImageTask,
}
MODULES = {
    "vit_jax": ["vit_jax"],
    "Building blocks": [
        "vit_jax.layers",
        "vit_jax.models.vit",
        "vit_jax.tasks.classification",
        "vit_jax.tasks.detection",
        "vit_jax.tasks.segmentation",
    ],
    "seq2seq": ["seq2seq"],
}


def comments(fields: type) -> dict[str, str]:
    """Each field's comment, which stands above it or after it."""
    found = {}
    for base in reversed(fields.__mro__[:-2]):
        pattern = r"^((?: *# .*\n)*) *(\w+): .*?(?:  # (.*))?$"
        for above, name, after in re.findall(pattern, inspect.getsource(base), re.MULTILINE):
            if text := " ".join(f"{above.replace('#', '')} {after}".split()):
                found[name] = text
    for field in dataclasses.fields(fields):
        if isinstance(field.default, vit_jax.Fields):
            found |= {f"{field.name}.{k}": v for k, v in comments(type(field.default)).items()}
    return found


def rows(task: Any) -> dict[str, str]:
    told = comments(task.Config)
    return {
        name: f"| `{name}` | `{default!r}` | {told[name]} |"
        for name, (_, default) in task.Config.declared().items()
    }


def place(task: type) -> tuple[Any, ...]:
    """Images before text, then by folder, and each task before those that build on it."""
    folder = task.__module__.rpartition(".")[0]
    return folder.startswith("seq2seq"), folder, len(task.__mro__), task.__name__


def fields_page() -> Iterator[str]:
    yield from ("# Config fields", "", NOTICE, FIELDS_INTRODUCTION)
    own = (x for x in TASKS.items() if x[1].__module__.startswith(("vit_jax.", "seq2seq.")))
    ordered = sorted(own, key=lambda each: place(each[1]))
    sections = BASES | {f"The task `{name}`": task for name, task in ordered}
    titles = {task: title[0].lower() + title[1:] for title, task in sections.items()}
    for title, task in sections.items():
        base = next((each for each in task.__mro__[1:] if each in titles), None)
        ours, inherited = rows(task), rows(base) if base else {}
        yield from (f"## {title}", "")
        if base:
            gone = {name for name in inherited if name not in ours}
            kept = {name.partition(".")[0] for name in ours if ours[name] == inherited.get(name)}
            lacks = sorted({x if (y := x.partition(".")[0]) in kept else y for x in gone})
            but = f", except {', '.join(f'`{name}`' for name in lacks)}" if lacks else ""
            yield from (f"These come with the fields of {titles[base]}{but}.", "")
        if new := [row for name, row in ours.items() if inherited.get(name) != row]:
            yield from ("| Field | Default | Meaning |", "|---|---|---|", *new, "")


def call(name: str, function: Any) -> str:
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return f"`{name}{inspect.Signature(bare)}`"


def prose(thing: Any) -> str:
    """A docstring, with its arguments or attributes as a list."""
    text, *listed = re.split(r"(?m)^(?:Args|Attributes):\n", inspect.cleandoc(thing.__doc__ or ""))
    items = re.sub(r"(?m)^  (\S.*?): ", r"- `\1`: ", "".join(listed)).replace("\n    ", "\n  ")
    return f"{text}{items}".strip()


def entry(name: str, thing: Any) -> Iterator[str]:
    yield from (f"### {name}", "")
    if inspect.isfunction(thing):
        yield from (call(name, thing), "")
    yield from (prose(thing), "")
    members = []
    for member, value in vars(thing).items() if inspect.isclass(thing) else ():
        function = getattr(value, "__func__", getattr(value, "fget", value))
        is_told = inspect.isfunction(function) and function.__doc__ and member != "replace"
        if is_told and not member.startswith("_"):
            shown = f"`{member}`" if isinstance(value, property) else call(member, function)
            members.append(f"| {shown} | {' '.join(prose(function).split())} |")
    if members:
        yield from ("| Member | Meaning |", "|---|---|", *members, "")


def python_page() -> Iterator[str]:
    yield from ("# Python", "", NOTICE, PYTHON_INTRODUCTION)
    shown: dict[Any, str] = {}
    for title, names in MODULES.items():
        yield from (f"## {title}", "")
        for module in map(importlib.import_module, names):
            things = {f"{module.__name__}.{x}": getattr(module, x) for x in module.__all__}
            for name, thing in sorted(things.items(), key=lambda x: inspect.isclass(x[1])):
                if thing in shown:
                    yield from (f"`{name}` is the same as `{shown[thing]}`.", "")
                elif not inspect.ismodule(thing):
                    shown[thing] = name
                    yield from entry(name, thing)


def pages() -> dict[Path, str]:
    written = {"fields.md": fields_page(), "python.md": python_page()}
    return {DOCS / name: "\n".join(lines) for name, lines in written.items()}


if __name__ == "__main__":
    for file, text in pages().items():
        file.write_text(text)
