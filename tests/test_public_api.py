"""What is public stays. To record what was added, run this file; it never takes anything out."""

import argparse
import dataclasses
import inspect
import json
from pathlib import Path

import seq2seq
import seq2seq.main
import vit_jax
import vit_jax.main
from vit_jax import analysis
from vit_jax.config_files import list_configs
from vit_jax.models.registry import default_options
from vit_jax.training.workdir.launches import flat_fields

RECORD = Path(__file__).with_name("public_api.json")


def parameters(function):
    """Each with its default, and with its place if it may be given by that."""
    listed = inspect.signature(function).parameters.values()
    return [
        f"{'' if x.kind >= x.KEYWORD_ONLY else f'{n}:'}{x.name}"
        + ("" if x.default is x.empty else f"={x.default!r}")
        for n, x in enumerate(listed)
    ]


def members(kind):
    fields = (
        [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    return [name for name in {*fields, *vars(kind)} if not name.startswith("_")]


def surface():
    found = {}
    things = {
        f"{m.__name__}.{n}": getattr(m, n) for m in (vit_jax, seq2seq, analysis) for n in m.__all__
    }
    things |= {f"result {kind.__name__}": kind for kind in analysis.Result.__subclasses__()}
    for name, thing in things.items():
        found[name] = parameters(thing) if inspect.isfunction(thing) else []
        for member in members(thing) if inspect.isclass(thing) else ():
            found[name].append(member)
            if inspect.isfunction(method := getattr(thing, member, None)):
                found[f"{name}.{member}"] = parameters(method)
    for program, module in (("vit-jax", vit_jax.main), ("seq2seq", seq2seq.main)):
        for name, command in module.COMMANDS.items():
            command.add_arguments(parser := argparse.ArgumentParser(add_help=False))
            found[f"{program} {name}"] = [
                (x.option_strings or [x.dest])[0] for x in parser._actions
            ]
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
        found[f"options of {name}"] = list(default_options(name))
    return {name: set(items) for name, items in found.items()}


def test_nothing_public_has_gone_or_changed():
    now, gone = surface(), {}
    for name, items in json.loads(RECORD.read_text()).items():
        if name not in now or not set(items) <= now[name]:
            gone[name] = set(items) - now.get(name, set())
    assert not gone


def test_every_public_name_is_recorded_and_documented():
    recorded, docs = json.loads(RECORD.read_text()), RECORD.parent.parent / "docs"
    pages = (docs / "reference.md").read_text() + (docs / "analysis.md").read_text()
    for module in (vit_jax, seq2seq, analysis):
        for name in module.__all__:
            assert f"{module.__name__}.{name}" in recorded
            assert f"`{name}" in pages or f".{name}" in pages


if __name__ == "__main__":
    before = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    merged = before | {name: sorted({*x, *before.get(name, ())}) for name, x in surface().items()}
    rows = (f"{json.dumps(name)}: {json.dumps(items)}" for name, items in sorted(merged.items()))
    RECORD.write_text("{\n" + ",\n".join(rows) + "\n}\n")
