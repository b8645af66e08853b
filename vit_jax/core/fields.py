"""Typed fields: an annotation says what a value may be, and pydantic checks it."""

import dataclasses
import functools
import re
import types
import typing
from collections.abc import Collection
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder
from pydantic import Field

from vit_jax.core.errors import UserError, unknown

T = TypeVar("T")

Whole = Annotated[int, Field(strict=True, ge=0)]
Count = Annotated[int, Field(strict=True, ge=1)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Amount = Annotated[Number, Field(ge=0)]
Rate = Annotated[Amount, Field(lt=1)]
Share = Annotated[Amount, Field(le=1)]
PositiveShare = Annotated[Number, Field(gt=0, le=1)]
Several = Annotated[  # A list, or one value alone.
    tuple[T, ...], pydantic.BeforeValidator(lambda x: x if isinstance(x, tuple | list) else (x,))
]
Counts = Annotated[Several[Count], Field(min_length=1)]

_PLAINER = {
    "should": "must",
    "valid integer": "whole number",
    "valid ": "",
    "greater than or equal to": "at least",
    "less than or equal to": "at most",
    "greater than": "above",
    "less than": "below",
    " after validation, not 0": "",
}


def one_of(choices: Collection[str]) -> Any:
    """For `Annotated[str, one_of(POOLS)]`. The choices may still grow, as a registry's do."""

    def check(value: str) -> str:
        if value not in choices:
            raise ValueError(choices)
        return value

    return pydantic.AfterValidator(check)


def checked(name: str, value: Any, kind: Any) -> Any:
    """`value` as the type `kind`, or else an error that calls it `name`."""
    try:
        return _adapter(kind).validate_python(value)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
    if fault["type"] == "value_error":
        raise unknown(name, fault["input"], fault["ctx"]["error"].args[0])
    rule = re.sub("|".join(_PLAINER), lambda x: _PLAINER[x[0]], fault["msg"].partition(" ")[2])
    raise UserError(f"{name} {rule}, not {fault['input']!r}.")


def check_fields(instance: Any) -> None:
    """Checks a dataclass's annotated fields and flags, and turns their lists into tuples."""
    for name, kind in _annotations(type(instance)).items():
        if kind is bool or typing.get_origin(kind) is Annotated:
            object.__setattr__(instance, name, checked(name, getattr(instance, name), kind))


@typing.dataclass_transform(kw_only_default=True, frozen_default=True)
class Fields:
    """Declares config fields, each with its type and its default.

    A field whose default is itself a `Fields` is a group, such as `augment`. A subclass can leave
    out inherited fields, as in `class Config(Base, without=("augment.flip",))`.
    """

    _without: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, without: tuple[str, ...] = ()) -> None:
        cls._without = without
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        check_fields(self)

    @classmethod
    def declared(cls, values: Any = None) -> dict[str, tuple[Any, Any]]:
        """The type and the default of each field, by names such as "augment.flip"."""
        found: dict[str, Any] = {}
        for name, kind in _annotations(cls).items():
            default: Any = getattr(values or cls, name, None)
            is_group = isinstance(default, Fields)
            found[name] = default.declared(default) if is_group else (kind, default)
        flat = flatten_dict(found, sep=".")
        for base in cls.__mro__:
            for gone in vars(base).get("_without", ()):
                heirs = cls.__mro__[: cls.__mro__.index(base)]
                if not any(gone.partition(".")[0] in vars(heir) for heir in heirs):
                    flat = {k: v for k, v in flat.items() if not f"{k}.".startswith(f"{gone}.")}
        return flat

    @classmethod
    def as_config(cls) -> ConfigDict:
        """With the defaults. An unset field keeps its type, so that its override can be text."""
        values = {
            name: placeholder(_plain_type(kind)) if default is None else default
            for name, (kind, default) in cls.declared().items()
        }
        return ConfigDict(unflatten_dict(values, sep="."))


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(kind)


def _annotations(kind: Any) -> dict[str, Any]:
    fields = dataclasses.fields(kind)
    if not any(isinstance(field.type, str) for field in fields):
        return {field.name: field.type for field in fields}
    hints = typing.get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in fields}


def _plain_type(kind: Any) -> type:
    while typing.get_origin(kind) in (Annotated, typing.Union, types.UnionType):
        kind = typing.get_args(kind)[0]
    kind = typing.get_origin(kind) or kind
    return kind if kind in (bool, int, float, str, tuple) else object
