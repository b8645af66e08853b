"""Finds models by name. A checkpoint stores that name and plain options, never an import path."""

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any

import flax.linen as nn

from vit_jax.core.errors import UserError, unknown
from vit_jax.models import (
    bit,
    convnext,
    deit,
    hybrid,
    mixer,
    perceiver,
    resnet,
    segmenters,
    swin,
    video,
    vit,
)
from vit_jax.models.backbone import Backbone
from vit_jax.models.options import Factory, check, defaults
from vit_jax.runtime.precision import compute_dtype

_FAMILIES = (vit, deit, hybrid, swin, convnext, resnet, bit, mixer, video, perceiver)
_PUBLISHED: dict[str, Factory] = {
    name: factory for family in _FAMILIES for name, factory in family.MODELS.items()
}
# Bases for sizes of one's own.
_BASES: dict[str, Factory] = dict(
    vit=vit.ViT,
    deit=deit.DeiT,
    hybrid=hybrid.HybridViT,
    swin=swin.Swin,
    convnext=convnext.ConvNeXt,
    resnet=resnet.ResNet,
    bit=bit.BiT,
    mixer=mixer.Mixer,
)
_registered: dict[str, Factory] = {}


def create_model(
    name: str, num_classes: int = 1000, *, dtype: Any = "auto", **options: Any
) -> nn.Module:
    """A plain Flax module that takes images [N, H, W, C] to logits [N, num_classes].

    Args:
      name: one of `list_models()`, a paper's spelling, a ViT at any patch size ("vit_ti4"), or a
        family ("swin") whose size the options give. With a decoder in front ("setr_pup_vit_l16",
        "upernet_swin_t") it segments, and its logits are [N, H, W, num_classes]. A video model
        ("vivit_b16", "timesformer_axial_s16") takes clips [N, T, H, W, C].
      num_classes: 0 gives pooled features instead of logits.
      dtype: "float32", "bfloat16", or "auto" for the faster on this machine. Weights are float32.
      **options: fields of the model, such as `pool="average"` or `drop_path=0.1`.
    """
    check(name, _find(name), options)
    return _find(name)(num_classes=num_classes, dtype=compute_dtype(dtype), **options)


def list_models() -> list[str]:
    """The published sizes, and then the models that `register_model` added."""
    return [*_PUBLISHED, *_registered]


def register_model(name: str, factory: Factory | None = None) -> Any:
    """Makes a module class, or a function that returns a module, known as `name`.

    Also a decorator: `@register_model("name")`. The factory is called with `num_classes`, `dtype`
    and the options in `config.model`. Its module is applied as `(images, train=...)`, and calls its
    last layer `head` if it is to be fine-tuned on other classes.
    """
    if factory is None:
        return functools.partial(register_model, name)
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise UserError(f"A model's name takes lower-case letters, digits and _, unlike {name!r}.")
    if segmenters.split_name(name)[0] or _built_in(canonical_name(name)):
        raise UserError(f"{name!r} is a built-in model. Choose another name.")
    try:
        inspect.signature(factory).bind_partial(num_classes=1, dtype="float32")
    except TypeError as error:
        raise UserError(f"Model {name!r} must accept `num_classes` and `dtype`: {error}") from error
    _registered[name] = factory
    return factory


def canonical_name(name: str) -> str:
    """ViT-B/16 -> vit_b16, R50+ViT-B_16 -> r50_vit_b16. Only a capital tells ViT-G from ViT-g."""
    if name in _registered:
        return name
    decoder, backbone = segmenters.split_name(name)
    if decoder:
        return f"{decoder}_{canonical_name(backbone or segmenters.usual_backbone(decoder))}"
    if match := re.fullmatch(r"vit[-_]([a-z]+)[/_]?(\d+)", name, flags=re.IGNORECASE):
        return f"vit_{'bigg' if match[1] == 'G' else match[1].lower()}{match[2]}"
    if name.lower().startswith(tuple(video.FAMILIES)):
        return video.canonical_name(name)
    return _BY_GIST.get(_gist(name), name.lower())


def segmenter_name(decoder: str | None, backbone: str) -> str:
    """Either may be left out, for the usual one."""
    return canonical_name(f"{decoder or segmenters.usual_decoder(_find(backbone))}_{backbone}")


def _gist(name: str) -> str:
    """Without punctuation, a hybrid's "ViT", or DeiT's only patch size."""
    letters = re.sub(r"[-_/+ ]", "", name.lower())
    return re.sub(r"^(r\d*)vit|^(deit[a-z]+?)16", r"\1\2", letters)


_BY_GIST = {_gist(name): name for name in _PUBLISHED}


def default_options(name: str) -> dict[str, Any]:
    return defaults(_find(name))


def resolve_options(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, checked, on top of the defaults."""
    check(name, _find(name), options)
    return {**default_options(name), **options}


def size_options(name: str) -> dict[str, Any]:
    """The options that the name itself fixes, such as the width and patch size of "vit_b16"."""
    factory = _find(name)
    return dict(factory.keywords) if isinstance(factory, functools.partial) else {}


def options_at(
    name: str, options: Mapping[str, Any], old: tuple[int, int], new: tuple[int, int]
) -> dict[str, Any]:
    """The options that change when a model trained at the resolution `old` goes to `new`."""
    if old != new and is_kind(name, Backbone):
        return _maker(name).options_at(options, old, new)
    return {}


def is_kind(name: str, kind: type) -> bool:
    return isinstance(_maker(name), type) and issubclass(_maker(name), kind)


def kinds_taken(name: str) -> tuple[str, ...] | None:
    """None for a user's own model, which may take anything."""
    return _maker(name).takes if is_kind(name, Backbone) else None


def _maker(name: str) -> Any:
    factory = _find(name)
    return factory.func if isinstance(factory, functools.partial) else factory


def _built_in(name: str) -> Factory | None:
    decoder, backbone = segmenters.split_name(name)
    if decoder:
        return segmenters.on_backbone(decoder, _find(backbone))
    return _PUBLISHED.get(name) or _BASES.get(name) or vit.find(name) or video.find(name)


def _find(name: str) -> Factory:
    key = canonical_name(name)
    if factory := _registered.get(key) or _built_in(key):
        return factory
    hint = (
        "`vit-jax models` lists them. For a model of your own, --import the file that registers it."
    )
    raise unknown("model", key, list_models(), hint)
