"""A named model before it is built: its class, its options and their defaults."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn

from vit_jax.core.errors import UserError, unknown
from vit_jax.models.common.model import Model, Options
from vit_jax.runtime.precision import compute_dtype

Factory = Callable[..., nn.Module]

_NOT_OPTIONS = ("num_classes", "vocab_size", "dtype", "backbone", "name", "parent")


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """For a head on a backbone, `factory` makes the head, whose own name is `head`."""

    name: str
    factory: Factory
    head: str | None = None
    backbone: "ModelSpec | None" = None

    @property
    def kind(self) -> Any:
        """Its class. `Model` stands for any module that is not built on it."""
        maker = getattr(self.factory, "func", self.factory)
        return maker if isinstance(maker, type) and issubclass(maker, Model) else Model

    @property
    def body(self) -> Any:
        """The class that reads the input."""
        return (self.backbone or self).kind

    @property
    def is_for_text(self) -> bool:
        return "text" in self.body.takes

    @property
    def sizes(self) -> dict[str, Any]:
        """The options that the name itself fixes, such as the width of "vit_b16"."""
        inner = self.backbone.sizes if self.backbone else {}
        dense = self.body.dense_options if self.backbone and self.kind.dense else {}
        return {**inner, **dense, **getattr(self.factory, "keywords", {})}

    @property
    def defaults(self) -> dict[str, Any]:
        """The options whose defaults are plain data, which a checkpoint can record."""
        every = {name: x.default for name, x in self._parameters.items()} | self.sizes
        return {name: x for name, x in every.items() if name not in _NOT_OPTIONS and _is_plain(x)}

    @property
    def own_options(self) -> set[str]:
        return inspect.signature(self.factory).parameters.keys() - _NOT_OPTIONS

    def takes_head(self, head: str | None) -> bool:
        """Whether it starts from the weights of that head, and not only from its backbone's."""
        return head == self.head or head in getattr(self.kind, "kin", ())

    def is_for_training(self, option: str) -> bool:
        return option.endswith("dropout") or option in self.body.training_options

    def resolve(self, options: Options) -> dict[str, Any]:
        """`options`, checked, on top of the defaults."""
        parameters, defaults = self._parameters, self.defaults
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        for name, value in options.items():
            if name in _NOT_OPTIONS or not (name in parameters or takes_any):
                choices = sorted(parameters.keys() - _NOT_OPTIONS)
                raise unknown(f"option of {self.name}", name, choices)
            if isinstance(default := defaults.get(name), int | float) and isinstance(value, str):
                wanted = f"of type {type(default).__name__}"
                raise UserError(f"Option {name} of {self.name} must be {wanted}, not {value!r}.")
        return {**defaults, **options}

    def create(self, options: Options, dtype: Any, **sizes: int) -> nn.Module:
        """`sizes` are those that the data decides: `num_classes` or `vocab_size`."""
        given, resolved = dict(options), self.resolve(options)
        if self.backbone:
            inner = self.backbone.create(self._of_backbone(resolved), dtype, num_classes=0)
            given = {k: v for k, v in given.items() if k in self.own_options} | {"backbone": inner}
        return self.factory(dtype=compute_dtype(dtype), **sizes, **given)

    def describe_backbone(self, options: Options) -> dict[str, Any] | None:
        """`Description.backbone`, which lets the backbone be loaded without the head's code."""
        if not self.backbone:
            return None
        own, scope = self._of_backbone(options), self.kind.backbone_scope
        return dict(head=self.head, model=self.backbone.name, options=own, scope=scope)

    def _of_backbone(self, options: Options) -> dict[str, Any]:
        return {name: value for name, value in options.items() if name not in self.own_options}

    @property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        inner = self.backbone._parameters if self.backbone else {}
        return {**inner, **inspect.signature(self.factory).parameters}


def named(models: Mapping[str, Any], options: Options, otherwise: str) -> str:
    """The last of `models`, which are partials, whose own options are all among `options`."""
    fitting = [name for name, model in models.items() if model.keywords.items() <= options.items()]
    return fitting[-1] if fitting else otherwise


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)
