"""What is public stays. To record what was added, run this file; it never takes anything out."""

import argparse
import dataclasses
import inspect
import json
import re
import runpy
from pathlib import Path

import seq2seq
import seq2seq.main
import vit_jax
import vit_jax.main
from vit_jax import analysis, layers
from vit_jax.api.configs import list_configs
from vit_jax.commands.arguments import add_task_options
from vit_jax.models import vit
from vit_jax.models.common.registry import find_model
from vit_jax.tasks import classification, detection, segmentation
from vit_jax.tasks.common.predictor import predictors
from vit_jax.training.workdir.launches import flat_fields

MODULES = (vit_jax, seq2seq, analysis, layers, vit, classification, detection, segmentation)
RECORD = Path(__file__).with_name("public_api.json")


def parameters(function):
    """Each with its default, and with its place if it may be given by that."""
    listed = inspect.signature(function).parameters.values()
    return [
        f"{'' if x.kind >= x.KEYWORD_ONLY else f'{n}:'}{x.name}"
        + ("" if x.default is x.empty else f"={x.default!r}")
        for n, x in enumerate(listed)
    ]


def members(kind, documented):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    own = (base for base in kind.__mro__ if base.__module__.startswith(("vit_jax", "seq2seq")))
    names = {*(field.name for field in fields), *(name for base in own for name in vars(base))}
    if documented:  # Only what the class itself defines, and the manual names, is promised.
        page = (RECORD.parent.parent / "docs/python.md").read_text()
        names = {name for name in names & {*vars(kind)} if re.search(rf"`{name}\b", page)}
    return [name for name in names if not name.startswith("_")]


def passed_on(method):
    """The options that a verb hands to the built-in predictors, as keywords."""
    own = [x for x in predictors() if x.__module__.startswith(("vit_jax", "seq2seq"))]
    return [x.rpartition(":")[2] for kind in own for x in parameters(getattr(kind, method))]


def surface(documented=False):
    found = {}
    things = {f"{m.__name__}.{n}": getattr(m, n) for m in MODULES for n in m.__all__}
    things |= {f"result {kind.__name__}": kind for kind in analysis.Result.__subclasses__()}
    for name, thing in things.items():
        found[name] = parameters(thing) if inspect.isfunction(thing) else []
        for member in members(thing, documented) if inspect.isclass(thing) else ():
            found[name].append(member)
            if inspect.isfunction(method := getattr(thing, member, None)):
                found[f"{name}.{member}"] = parameters(method)
    for package, module in (("vit_jax", vit_jax.main), ("seq2seq", seq2seq.main)):
        found[f"{package}.evaluate"] += passed_on("evaluate")
        found[f"{package}.export"] += passed_on("program")
        for name, command in module.COMMANDS.items():
            command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
            add_task_options(package, name, parser)
            flags = [x.option_strings[0] for x in parser._actions if x.option_strings]
            found[f"{package.replace('_', '-')} {name}"] = flags
    found["configs"] = list(list_configs())
    for config in map(vit_jax.load_config, found["configs"]):
        fields = (name for name in flat_fields(config) if not name.startswith("model."))
        found.setdefault(f"task {config.task}", []).extend(fields)
    found["models"] = [*vit_jax.list_models(), *seq2seq.list_models()]
    for name in (
        "vit",
        "hybrid",
        "swin",
        "convnext",
        "resnet",
        "bit",
        "mixer",
        "vivit",
        "perceiver",
    ):
        found[f"options of {name}"] = list(find_model(name).defaults)
    return {name: set(items) for name, items in found.items()}


def test_nothing_public_has_gone_or_changed():
    now, gone = surface(), {}
    for name, items in json.loads(RECORD.read_text()).items():
        if name.startswith(("vit-jax ", "seq2seq ")):  # Users never type a positional's name.
            items = [item for item in items if item.startswith("--")]
        if name not in now or not set(items) <= now[name]:
            gone[name] = set(items) - now.get(name, set())
    assert not gone


def test_every_public_name_is_recorded_and_documented():
    recorded, docs = json.loads(RECORD.read_text()), RECORD.parent.parent / "docs"
    pages = (docs / "python.md").read_text() + (docs / "analysis.md").read_text()
    for module in MODULES:
        for name in module.__all__:
            assert f"{module.__name__}.{name}" in recorded
            assert f"`{name}" in pages or f".{name}" in pages


def test_the_generated_pages_are_those_of_the_code():
    pages = runpy.run_path(RECORD.parent.parent / "scripts/reference.py")["pages"]()
    assert [file.name for file, text in pages.items() if file.read_text() != text] == []


if __name__ == "__main__":
    before = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    merged = before | {
        name: sorted({*x, *before.get(name, ())}) for name, x in surface(documented=True).items()
    }
    rows = (f"{json.dumps(name)}: {json.dumps(items)}" for name, items in sorted(merged.items()))
    RECORD.write_text("{\n" + ",\n".join(rows) + "\n}\n")
