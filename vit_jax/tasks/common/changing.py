"""The description of a model that is loaded with other classes, input or options."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from vit_jax.core.errors import UserError, a_few
from vit_jax.data.input_format import InputFormat
from vit_jax.data.sources.class_lists import given_names
from vit_jax.io.files import PathLike
from vit_jax.models.common.inheriting import inherit_options
from vit_jax.models.common.registry import find_model
from vit_jax.models.common.spec import ModelSpec
from vit_jax.weights.description import Description

_OF_THE_INPUT = ("resolution", "frames", "stride", "views", "value_range")


def changed(
    old: Description,
    model: str | None = None,
    num_classes: int | None = None,
    labels: Sequence[str] | PathLike | None = None,
    **options: Any,
) -> Description:
    spec = find_model(model or old.model)
    num_classes = old.num_classes if num_classes is None else num_classes
    if spec.kind.gives != find_model(old.model).kind.gives:
        raise UserError(f"Only training turns a {old.model} into a {spec.name}.")
    view = _input_for(spec, old, {k: options.pop(k) for k in _OF_THE_INPUT if k in options})
    size, new_head = getattr(view, "resolution", None), num_classes not in (0, old.num_classes)
    options = inherit_options(old, spec, options, size, new_head=new_head)
    if spec.body.exact_input and view.shape != old.preprocessing.shape:
        raise UserError(f"A {spec.name}'s weights belong to the size of its input. Fine-tune it.")
    if num_classes != old.num_classes:
        old = old.replace(num_classes=num_classes, labels=None, multi_label=False, regression=False)
    names = old.labels if labels is None else given_names(labels)
    if names is not None and len(names) != num_classes:
        raise UserError(
            f"It has {num_classes:,} classes, but labels names {len(names):,}: {a_few(names)}."
        )
    new = old.replace(model=spec.name, options=options, backbone=spec.describe_backbone(options))
    return new.replace(labels=names, preprocessing=view)


def _input_for(spec: ModelSpec, old: Description, changes: Mapping[str, Any]) -> Any:
    view, takes = old.preprocessing, spec.body.takes
    if view and takes and (kind := view.kind) not in takes:
        view = InputFormat.kinds[takes[0]].of(view)
        if not view:
            raise UserError(
                f"These are weights of the {kind} model {old.model}, unlike {spec.name}."
            )
    if foreign := [field for field in changes if not hasattr(view, field)]:
        plural = view.media.plural if view else "no files"
        raise UserError(f"{foreign[0]} is not for {spec.name}, which takes {plural}.")
    return view and dataclasses.replace(view, **changes)
