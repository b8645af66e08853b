"""Finds a config by name or file, and applies overrides to it."""

import ast
import contextlib
import copy
import importlib
import inspect
import os
import pkgutil
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

import vit_jax.configs
from vit_jax.core.errors import UserError, a_few, unknown
from vit_jax.data.sources import in_memory
from vit_jax.io.files import PathLike, any_path, local_path, read_json, run_python_file
from vit_jax.models.common.registry import find_model
from vit_jax.tasks.common.predictor import Predictor
from vit_jax.training.config import MEMBERS, TrainerConfig
from vit_jax.training.task import TASKS, Task
from vit_jax.weights.checkpoints import LAUNCH_KEY

_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def load_config(config: PathLike | ConfigDict, /, **overrides: Any) -> ConfigDict:
    """A locked config, with the fields that are derived at launch still unset.

    Args:
      config: a shipped name ("pretrain:digits"), a Python file with a `get_config` function and
        an optional ":argument", a workdir's `config.json`, or a config to copy.
      **overrides: such as `batch=64` or `model={"depth": 2}`. Text is read as the field's type.
        With another `task`, the config gets that one's fields, and keeps the values that it can.
    """
    loaded = copy.deepcopy(config) if isinstance(config, ConfigDict) else _read(os.fspath(config))
    changes = flatten_overrides(overrides)
    if changes.get("task", loaded.get("task")) != loaded.get("task"):
        loaded = _for_task(loaded, changes["task"])
    with loaded.unlocked():
        if "task" in loaded:
            _complete(loaded, TASKS.get(loaded.task, Task).default_config())
        changes = _load_members(loaded, changes)
        _drop_superseded(loaded, changes)
        for field, value in changes.items():
            _override(loaded, field, value)
    loaded.lock()
    if isinstance(loaded.get("model"), ConfigDict):
        loaded.model.unlock()  # Its options are the model's to check.
    return loaded


def flatten_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A data set that is an object gets a name, since a config holds only plain values."""
    given = flatten_dict(dict(overrides), is_leaf=lambda path, _: _is_data(path), sep=".")
    for field, value in given.items():
        if _is_data(field.split(".")) and not isinstance(value, str | os.PathLike | None):
            given[field] = in_memory.hold(value)
    return given


def _is_data(path: Sequence[str]) -> bool:
    return bool(path) and path[-1].rpartition(".")[2] in ("dataset", "unlabelled")


def list_configs() -> dict[str, str]:
    """The name of each shipped config, and the first line of its description."""
    described: dict[str, Any] = {}
    for info in pkgutil.iter_modules(vit_jax.configs.__path__):
        if info.name.startswith("_"):
            continue
        module = importlib.import_module(f"vit_jax.configs.{info.name}")
        recipes = getattr(module, "RECIPES", None)
        if recipes:
            described |= {f"{info.name}:{name}".rstrip(":"): each for name, each in recipes.items()}
        else:
            described[info.name] = module
    return {name: (thing.__doc__ or "").partition("\n")[0] for name, thing in described.items()}


def _read(name: str) -> ConfigDict:
    if name.endswith(".json"):
        return ConfigDict({k: v for k, v in read_json(any_path(name)).items() if k != LAUNCH_KEY})
    if match := re.fullmatch(r"(.+?\.py)(?::(.*))?", name):
        return _call(run_python_file(local_path(match[1])), match[2], match[1])
    if name not in (shipped := list_configs()):
        raise unknown("config", name, shipped, f"Give a .py file or one of: {', '.join(shipped)}.")
    module, _, argument = name.partition(":")
    return _call(importlib.import_module(f"vit_jax.configs.{module}"), argument, module)


def _load_members(config: ConfigDict, changes: Mapping[str, Any]) -> dict[str, Any]:
    """`tasks.NAME.recipe` adds a config under that name. Gives the changes that are left."""
    if not getattr(TASKS.get(config.get("task", ""), Task), "has_members", False):
        return dict(changes)
    members = {name: dict[str, Any]() for name in config.get(MEMBERS, ())}
    for field in (each for each in changes if each.partition(".")[0] == MEMBERS):
        name, _, inner = field.partition(".")[2].partition(".")
        if not (inner and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
            raise UserError(f"{field} must look like tasks.cells.dataset, with a name of a to z.")
        members.setdefault(name, {})[inner] = changes[field]
    loaded = {}
    for name, own in members.items():
        if (base := own.pop("recipe", config.get(f"{MEMBERS}.{name}"))) is None:
            raise UserError(
                f"The task {name} needs a recipe, as in --config.tasks.{name}.recipe=detect."
            )
        loaded[name] = load_config(base, **own)
    if loaded:
        config[MEMBERS] = ConfigDict(loaded)
    return {name: x for name, x in changes.items() if name.partition(".")[0] != MEMBERS}


def _complete(config: ConfigDict, defaults: ConfigDict) -> None:
    for name, default in defaults.items():
        is_group = isinstance(default, ConfigDict)
        if name not in config:
            config[name] = default if is_group else defaults.get_ref(name)
        elif is_group and isinstance(config[name], ConfigDict):
            _complete(config[name], default)


def _for_task(config: ConfigDict, name: str) -> ConfigDict:
    """A task that declares no fields of its own may read any, and so keeps them all."""
    if (task := TASKS.get(name, Task)).Config is TrainerConfig:
        return config
    former = TASKS.get(config.get("task", ""), Task).default_config()
    new, fields = task.default_config(), task.Config.declared()
    usual = flatten_overrides(former.to_dict())
    for field, value in flatten_overrides(config.to_dict()).items():
        is_option = field.startswith("model.") and "model" in new
        if is_option or (field in fields and value != usual.get(field, ...)):
            _override(new, field, value)
    return new


def _call(module: ModuleType, argument: str | None, file: str) -> ConfigDict:
    if not callable(getattr(module, "get_config", None)):
        raise UserError(f"{file} must define a function get_config().")
    arguments = (argument,) if argument else ()
    try:
        inspect.signature(module.get_config).bind(*arguments)
    except TypeError:
        need = "takes no argument" if argument else f"needs an argument, as in {file}:NAME"
        raise UserError(f"get_config in {file} {need}.") from None
    try:
        config = module.get_config(*arguments)
    except (AttributeError, KeyError, TypeError) as error:
        if "config is locked" in str(error):
            raise UserError(f"{file} sets an unknown config field: {error}") from error
        if "Could not override field" in str(error):
            raise UserError(f"{file} gives a config field the wrong type: {error}") from error
        raise
    if not isinstance(config, ConfigDict):
        raise UserError(
            f"get_config in {file} must return a ConfigDict, not {type(config).__name__}."
        )
    return config


def _drop_superseded(config: ConfigDict, changes: Mapping[str, Any]) -> None:
    """Unsets the fields that would otherwise win over an override, or clash with it."""
    if changes.get("epochs") not in (None, "None") and "total_steps" in config:
        config.total_steps = None
    name = changes.get("model.name")
    if isinstance(name, str) and "model" in config and name != config.model.get("name"):
        spec = None
        with contextlib.suppress(UserError):  # An unknown name is the task's to refuse.
            spec = find_model(name)
        kept = spec.defaults.keys() - spec.sizes.keys() if spec and not spec.is_for_text else ()
        for option in set(config.model) - {"name", *kept}:
            del config.model[option]


def _override(config: ConfigDict, field: str, value: Any) -> None:
    fields = flatten_dict(config.to_dict(), sep=".")
    group, _, leaf = field.rpartition(".")
    # A model's options are its own to check, since `model.name` decides which there are.
    if field not in fields and not (group == "model" and "model" in config):
        if inside := sorted(name for name in fields if name.startswith(f"{field}.")):
            raise UserError(
                f"{field} is a group of config fields. Set one of: {a_few(inside, 10)}."
            )
        hint = "`vit-jax configs NAME` prints a config's fields."
        raise unknown("config field", field, fields, hint)
    holder = config[group] if group else config
    is_option = group == "model" and leaf != "name"
    kind = object if is_option or leaf == "resolution" else holder.get_type(leaf)
    with holder.ignore_type():
        holder[leaf] = _convert(value, kind, field)


def _convert(value: Any, kind: type, field: str) -> Any:
    given = os.fspath(value) if isinstance(value, Path) else value
    given = given.as_source() if isinstance(given, Predictor) else given
    if isinstance(given, str):
        value = _parse(given, kind)
    if value is None:
        return None
    if kind in (tuple, list):
        return tuple(value) if isinstance(value, tuple | list) else (value,)
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)  # 1e4
    if kind is float and type(value) is int:
        return float(value)
    if kind in _WORDS and (
        not isinstance(value, kind) or (kind is int and isinstance(value, bool))
    ):
        raise UserError(f"The config field {field} takes {_WORDS[kind]}, not {given!r}.")
    return value


def _parse(text: str, kind: type) -> Any:
    if kind is str:
        return None if text == "None" else text
    if text.lower() in _BOOLEANS and (kind is bool or not text.isdigit()):
        return _BOOLEANS[text.lower()]
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    if kind in (tuple, list):
        inner = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
        return tuple(part.strip() for part in inner.split(",") if part.strip())
    return text
