"""A model's options: the arguments of its class or factory that a config may set."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn

from vit_jax.core.errors import UserError, unknown

Factory = Callable[..., nn.Module]

_NOT_OPTIONS = ("num_classes", "vocab_size", "dtype", "name", "parent")


def defaults(factory: Factory) -> dict[str, Any]:
    """The options whose defaults are plain data, which a checkpoint can record."""
    return {
        key: parameter.default
        for key, parameter in inspect.signature(factory).parameters.items()
        if key not in _NOT_OPTIONS and _is_plain(parameter.default)
    }


def check(name: str, factory: Factory, options: Mapping[str, Any]) -> None:
    parameters = inspect.signature(factory).parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    known = [key for key in parameters if key not in _NOT_OPTIONS]
    for key, value in options.items():
        if key not in known:
            if not takes_any or key in _NOT_OPTIONS:
                raise unknown(f"option of {name}", key, known)
            continue
        default = parameters[key].default
        is_number = isinstance(default, int | float)
        if is_number and (
            isinstance(value, str) or (isinstance(default, bool) and value not in (0, 1))
        ):
            kind = type(default).__name__
            raise UserError(f"Option {key} of {name} must be of type {kind}, not {value!r}.")


def named(models: Mapping[str, Any], options: Mapping[str, Any], otherwise: str) -> str:
    """The last of `models`, which are partials, whose own options are all among `options`."""
    fitting = [name for name, model in models.items() if model.keywords.items() <= options.items()]
    return fitting[-1] if fitting else otherwise


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)
