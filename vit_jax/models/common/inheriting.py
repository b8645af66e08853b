"""What a model takes over from stored weights: their options, and then their arrays."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn

from vit_jax.core.log import log
from vit_jax.core.trees import Variables, named_leaves
from vit_jax.layers.roles import Roles
from vit_jax.models.common.backbone import Backbone
from vit_jax.models.common.model import Model, Options
from vit_jax.models.common.registry import find_model
from vit_jax.models.common.spec import ModelSpec
from vit_jax.weights.adapt import Adaptation
from vit_jax.weights.description import Arrays, Description, Stored


def computing_options(stored: Description) -> dict[str, Any]:
    """All options that bear on what the model computes once it is trained."""
    options = (spec := find_model(stored.model)).defaults | dict(stored.options)
    return {name: value for name, value in options.items() if not spec.is_for_training(name)}


def backbone_in(stored: Description) -> Mapping[str, Any]:
    """As `Description.backbone`. A model that is no head is its own backbone."""
    alone = dict(head=None, model=stored.model, options=stored.options, scope="")
    return stored.backbone or find_model(stored.model).describe_backbone(stored.options) or alone


def backbone_alone(stored: Stored) -> Stored:
    """A head's backbone, as a model of its own without classes."""
    part = backbone_in(stored.description)
    own = dict(model=part["model"], options=part["options"], backbone=None, task=None, extras={})
    description = stored.description.replace(**own, num_classes=0, labels=None)
    return dataclasses.replace(
        stored, description=description, arrays=unscoped(stored.arrays, part["scope"])
    )


def scoped(arrays: Arrays, scope: str) -> Arrays:
    """As the arrays of the module at `scope`, such as "backbone/"."""
    return {name.replace("/", f"/{scope}", 1): array for name, array in arrays.items()}


def unscoped(arrays: Arrays, scope: str) -> Arrays:
    """Only those of the module at `scope`, as it names them itself."""
    own = (name for name in arrays if name.partition("/")[2].startswith(scope))
    return {name.replace(f"/{scope}", "/", 1): arrays[name] for name in own}


def inherit_options(
    stored: Description, spec: ModelSpec, given: Options, size: Any = None, *, new_head: bool
) -> dict[str, Any]:
    """The source's options at the resolution `size`, then those of the name, then `given`."""
    old, defaults = _part_for(stored, spec), spec.defaults
    source = find_model(old.model)
    spec.body.check_source(source.body, old.model)
    handed_on = old.options if spec.body.sized_by_source else computing_options(old)
    inherited = {k: v for k, v in handed_on.items() if k in defaults or spec.name == old.model}
    from_name = {name: x for name, x in spec.sizes.items() if source.sizes.get(name) != x}
    for_new_head = spec.body.new_head_options if new_head else {}
    options = {**defaults, **inherited, **for_new_head, **from_name}
    is_dense = spec.backbone and spec.kind.dense  # Such a head takes any size as it is.
    if size and not is_dense and size != (before := old.preprocessing.resolution):
        options |= spec.body.options_at(options, before, size)
    return spec.resolve({**options, **given})


def inherit_arrays(
    stored: Stored,
    description: Description,
    model: nn.Module,
    abstract: Variables,
    *,
    keep_head: bool,
    zero_head: bool = False,
    new_params: Sequence[str] = (),
) -> tuple[Arrays, list[str]]:
    """The arrays for `model`, and a report, which is also logged. The rest starts afresh."""
    spec, old = find_model(description.model), backbone_in(stored.description)
    before = computing_options(_part_for(stored.description, spec))
    fit = Adaptation(stored, abstract, before, description.options, keep_head=keep_head)
    scope = _backbone_scope(spec, model, abstract)
    is_nested = scope and not any(name.startswith(f"params/{scope}") for name in fit.arrays)
    if not spec.takes_head(old["head"]) or is_nested:
        fit.move(old["scope"], scope)
        fit.keep_head = False
        fit.reset("head", f"{scope}head")
        with fit.inside(scope):
            fit.allow(*getattr(spec.body, "top", Backbone.top))
        if spec.head and scope:
            fit.allow(*{name.split("/")[1] for name in fit.wanted} - {scope.rstrip("/")})
    if isinstance(model, Model):
        model.adapt(fit)
    if not fit.keep_head:
        fit.reset(*spec.kind.class_layers)
    arrays = fit.finish(new_params, zero_head=zero_head and not spec.head)
    if fit.keep_head and description.num_classes:
        fit.notes.append(f"Kept the head and its {description.num_classes} classes.")
    log.info("\n  ".join([f"Loaded {description.model} from {stored.source}.", *fit.notes]))
    return arrays, fit.notes


def _part_for(stored: Description, spec: ModelSpec) -> Description:
    """The whole model if it has the head of `spec`, and otherwise its backbone."""
    part = backbone_in(stored)
    if spec.takes_head(part["head"]):
        return stored
    return stored.replace(model=part["model"], options=part["options"], backbone=None)


def _backbone_scope(spec: ModelSpec, model: nn.Module, abstract: Variables) -> str:
    """The prefix of the backbone's parameters. Without a `Head`, their names must reveal it."""
    if spec.head:
        return spec.kind.backbone_scope
    roles = model.roles() if isinstance(model, Model) else Roles()
    found = roles.among(named_leaves(abstract["params"])).backbones
    return f"{found[0]}/" if len(found) == 1 else ""
