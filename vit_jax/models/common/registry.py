"""Finds models by name. A checkpoint stores that name and plain options, never an import path."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn

from vit_jax.core.errors import UserError, unknown
from vit_jax.core.registry import Registry, import_all
from vit_jax.models.common.backbone import Backbone
from vit_jax.models.common.head import Head
from vit_jax.models.common.spec import Factory, ModelSpec


class Family(NamedTuple):
    """
    Attributes:
      published: the sizes that `list_models` shows.
      bases: its classes, for sizes of one's own.
      parse: finds the models whose names follow a pattern, in any spelling, such as "ViT-Ti/4".
    """

    published: Mapping[str, Factory]
    bases: Mapping[str, Factory]
    parse: Callable[[str], ModelSpec | None] | None


_families = Registry[Family]("family", "vit_jax.models")
_registered: dict[str, Factory] = {}  # By users.
_heads: dict[str, tuple[Factory, str]] = {}  # Each with the name of its usual backbone.


def register_family(
    name: str,
    published: Mapping[str, Factory],
    base: Factory | None = None,
    parse: Callable[[str], ModelSpec | None] | None = None,
) -> None:
    _families.added[name] = Family(published, {name: base} if base else {}, parse)


def register_head(name: str, factory: Factory, usual_backbone: str = "vit_b16") -> None:
    _heads[name] = factory, usual_backbone


def register_model(name: str, factory: Factory | None = None) -> Any:
    """Makes a module class, or a function that returns a module, known as `name`.

    Also a decorator: `@register_model("name")`. The factory is called with `num_classes`, `dtype`
    and the options in `config.model`. Its module is applied as `(images, train=...)`, and calls its
    last layer `head` if it is to be fine-tuned on other classes. A subclass of `Head` is known as
    `name` followed by any backbone, as in "name_vit_s16".
    """
    if factory is None:
        return functools.partial(register_model, name)
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise UserError(f"A model's name takes lower-case letters, digits and _, unlike {name!r}.")
    is_head = issubclass(ModelSpec(name, factory).kind, Head)
    hides = is_head and any(spec.name.startswith(f"{name}_") for spec in listed_specs())
    if hides or _in_a_family(name) or split_name(name)[0] in _heads.keys() - _registered.keys():
        raise UserError(f"{name!r} is a built-in model. Choose another name.")
    try:
        inspect.signature(factory).bind_partial(num_classes=1, dtype="float32")
    except TypeError as error:
        raise UserError(f"Model {name!r} must accept `num_classes` and `dtype`: {error}") from error
    _registered[name] = factory
    if is_head:
        register_head(name, factory)
    return factory


def create_model(
    name: str, num_classes: int = 1000, *, dtype: Any = "auto", **options: Any
) -> nn.Module:
    """A plain Flax module that takes images [N, H, W, C] to logits [N, num_classes].

    Args:
      name: one of `list_models()`, a paper's spelling, a ViT at any patch size ("vit_ti4"), or a
        family ("swin") whose size the options give. A head's name may stand in front, as in
        "upernet_swin_t", whose logits are [N, H, W, num_classes].
      num_classes: 0 gives pooled features instead of logits.
      dtype: "float32", "bfloat16", or "auto" for the faster on this machine. Weights are float32.
      **options: fields of the model, such as `pool="average"` or `drop_path=0.1`.
    """
    return find_model(name).create(options, dtype, num_classes=num_classes)


def list_models() -> list[str]:
    """The published sizes, and then the models that `register_model` added."""
    return [spec.name for spec in listed_specs() if not spec.is_for_text]


def listed_specs() -> list[ModelSpec]:
    tables = [*(_families[name].published for name in sorted(_families)), _registered]
    return [ModelSpec(k, v) for table in tables for k, v in table.items() if k not in _heads]


def find_model(name: str) -> ModelSpec:
    if name in _registered.keys() - _heads.keys():
        return ModelSpec(name, _registered[name])
    head, backbone = split_name(name)
    if spec := _on_backbone(head, backbone) if head else _in_a_family(name):
        return spec
    hint = (
        "`vit-jax models` lists them. For a model of your own, --import the file that registers it."
    )
    raise unknown("model", name.lower(), [spec.name for spec in listed_specs()], hint)


def is_users_own(name: str) -> bool:
    return (split_name(name)[0] or name) in _registered


def split_name(name: str) -> tuple[str | None, str]:
    """The head that a model's name starts with, if any, and the rest."""
    import_all("vit_jax.models")
    for head in sorted(_heads, key=len, reverse=True):
        start, rest = name[: len(head)], name[len(head) :]
        if start.lower().replace("-", "_") == head and rest[:1] in ("", *"_-+"):
            return head, rest[1:]
    return None, name


def find_spelling(name: str, models: Mapping[str, Factory], without: str = "") -> ModelSpec | None:
    """Matches `name` in any case and punctuation, to the names of `models` less `without`."""
    found = (own for own in models if _gist(own.replace(without, "")) == _gist(name))
    return next((ModelSpec(own, models[own]) for own in found), None)


def _gist(name: str) -> str:
    return re.sub(r"[-_/+ ]", "", name.lower())


def _in_a_family(name: str) -> ModelSpec | None:
    for family in _families.values():
        if family.parse and (spec := family.parse(name)):
            return spec
        if spec := find_spelling(name, {**family.published, **family.bases}):
            return spec
    return None


def _on_backbone(head: str, name: str) -> ModelSpec:
    factory, usual = _heads[head]
    backbone = find_model(name or usual)
    spec = ModelSpec(f"{head}_{backbone.name}", factory, head, backbone)
    if backbone.backbone or not issubclass(backbone.kind, spec.kind.stands_on):
        raise UserError(
            f"{backbone.name} is no {spec.kind.stands_on.__name__}, so {head} cannot be put on it."
        )
    if shared := sorted(spec.own_options & backbone.own_options):
        raise UserError(f"{head} and {backbone.name} both have the option {shared[0]}. Rename one.")
    if spec.kind.dense and (backbone.kind.exact_input or backbone.kind.takes != Backbone.takes):
        raise UserError(f"{head} needs the maps of an image of any size, which {name} cannot give.")
    return spec
