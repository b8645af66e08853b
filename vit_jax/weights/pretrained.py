"""`load`, and the model with weights that it returns."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from vit_jax.core.errors import UserError, a_few, settings_of
from vit_jax.core.trees import Variables, named_leaves, replace_leaves
from vit_jax.data.image.preprocessing import Preprocessing, Resolution, parse_size
from vit_jax.data.input_format import InputFormat
from vit_jax.data.points.preprocessing import Cloud
from vit_jax.data.sources.class_lists import given_names
from vit_jax.data.video.preprocessing import Clips
from vit_jax.io.files import PathLike
from vit_jax.models import create_model, registry
from vit_jax.models.perceiver import Perceiver
from vit_jax.models.shapes import abstract_variables, initializer
from vit_jax.models.video import VideoViT
from vit_jax.runtime.compiling import jit_forward
from vit_jax.runtime.precision import rounding_once
from vit_jax.weights.adapt import adapt, computing_options, inherit_options, log_report
from vit_jax.weights.sources import read_source
from vit_jax.weights.stored import HEAD, Description, Segmenting, Stored


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pretrained:
    """A model and its weights. Call it on preprocessed images [N, H, W, C] for the logits.

    A video model takes clips [N, T, H, W, C], and a Perceiver a batch of what `preprocess` gives.

    Attributes:
      model: a plain Flax module.
      variables: for `model.apply`.
      report: what loading resized, reset, dropped or assumed.
    """

    model: nn.Module
    variables: Variables
    report: tuple[str, ...]
    _description: Description

    @property
    def labels(self) -> list[str]:
        """The name of each class; its index as text where the source names none."""
        return list(self._description.names)

    @property
    def multi_label(self) -> bool:
        """Whether each logit is a yes or no of its own, for a sigmoid and not a softmax."""
        return self._description.multi_label

    @property
    def regression(self) -> bool:
        """Whether each output is a predicted value, to be used as it is."""
        return self._description.regression

    @property
    def preprocess(self) -> InputFormat:
        """A file or an array -> one input of the model, such as float32 [H, W, C]."""
        return self._description.preprocessing

    def __call__(self, images: Any) -> jax.Array:
        """Logits [N, classes]; a segmenter's are [N, H, W, classes]. Without a head, features."""
        self._check(images)
        self._warn_if_untrained()
        return self._forward(self.variables, images)

    def feature_maps(self, images: Any) -> list[jax.Array]:
        """[N, h, w, C] each: of every block of a ViT or a Mixer, and else of every stage."""
        self._check(images)
        if not hasattr(self.model, "feature_maps"):
            raise UserError(f"The model {self._description.model} has no method feature_maps.")
        return self._feature_maps(self.variables, images)

    def _check(self, images: Any) -> None:
        view = self.preprocess
        # A Perceiver's frequencies belong to one size of grid. Other models take any.
        is_exact = isinstance(self.model, Perceiver) and not isinstance(view, Cloud)
        if not isinstance(view.shape, dict):
            _check_batch(images, view.shape, is_exact, view.kind)
        elif isinstance(images, Mapping) and images.keys() == view.shape.keys():
            for name, shape in view.shape.items():
                _check_batch(images[name], shape, is_exact, view.kind)
        else:
            raise UserError(f"Expected a dict with a batch of each of {' and '.join(view.shape)}.")

    def __repr__(self) -> str:
        params = sum(leaf.size for leaf in jax.tree.leaves(self.variables["params"]))
        view = self.preprocess
        is_image = view.kind == Preprocessing.kind
        takes = "{}x{} px".format(*view.shape) if is_image else f"{view.kind} {view.shape}"
        return (
            f"Pretrained({self._description.model}, {params:,} parameters, {takes}, "
            f"{len(self.labels)} classes)"
        )

    def _warn_if_untrained(self) -> None:
        if self._head_is_zero:
            message = "The head is all zeros, so every class gets the same score for every image. "
            warnings.warn(message + "The model needs fine-tuning.", stacklevel=3)

    @functools.cached_property
    def _head_is_zero(self) -> bool:
        leaves = named_leaves(self.variables)
        kernels = [
            leaves[n] for n in (f"{HEAD}kernel", f"{HEAD}distillation/kernel") if n in leaves
        ]
        return bool(kernels) and not any(np.asarray(kernel).any() for kernel in kernels)

    @functools.cached_property
    def _forward(self) -> Callable[[Variables, Any], jax.Array]:
        forward = jit_forward(functools.partial(self.model.apply, train=False))
        return rounding_once(forward) if getattr(self.model, "dtype", 0) == "bfloat16" else forward

    @functools.cached_property
    def _feature_maps(self) -> Callable[[Variables, Any], list[jax.Array]]:
        return jit_forward(functools.partial(self.model.apply, method="feature_maps"))


def _check_batch(batch: Any, shape: tuple[int, ...], is_exact: bool, kind: str) -> None:
    free = () if is_exact else "P" if kind == Cloud.kind else "THW"[1 - len(shape) :]
    fixed = shape[len(free) :]
    if batch.shape[1 + len(free) :] != fixed or batch.dtype.kind in "iub":
        raise UserError(
            f"Expected floats [{', '.join(map(str, ['N', *free, *fixed]))}], as from "
            f"net.preprocess({kind})[None], not {batch.dtype} {batch.shape}."
        )


def load(
    source: PathLike,
    *,
    resolution: Resolution | None = None,
    num_classes: int | None = None,
    labels: Sequence[str] | PathLike | None = None,
    dtype: Any = "float32",
    source_grid: Resolution | None = None,
    model: str | None = None,
    frames: int | None = None,
    stride: int | None = None,
    views: str | None = None,
    value_range: Sequence[float] | str | None = None,
    **options: Any,
) -> Pretrained:
    """Loads a model with its labels and preprocessing, and reports what it changed.

    Args:
      source: a workdir, one of its checkpoints, an export or a soup, a Google or big_vision
        `.npz`, a transformers or timm folder, or a Hugging Face name.
      resolution: 384 or (height, width). Positions are interpolated, and Swin's windows grow.
      num_classes: another count than the source's gives a zeroed head; 0 gives none.
      labels: the names of the classes, in the head's order: a list, "a,b,c", or a text file with
        one on each line.
      dtype: the type to compute in.
      source_grid: (rows, columns) of an `.npz` file's positions, if they are not square.
      model: another model to put the weights in, such as "timesformer" for a ViT's.
      frames, stride, views: for a video model: the frames of a clip, their distance (0 spreads them
        over the video), and the clips times the crops that `evaluate` averages, such as "4x3".
      value_range: the values that are black and white in images of over 8 bits, as (0, 4095).
      **options: fields of the model, such as `pool="average"` or `position_resize="bicubic"`.
    """
    size = None if resolution is None else parse_size(resolution)
    given = dict(frames=frames, stride=stride, views=views, value_range=value_range)
    clips = {field: value for field, value in given.items() if value is not None}
    names = None if labels is None else given_names(labels)
    stored = read_source(source, source_grid)
    with settings_of(source):
        net = from_stored(stored, size, num_classes, dtype, options, model, clips)
    if names is None:
        return net
    if len(names) != len(net.labels):
        raise UserError(
            f"{source} has {len(net.labels):,} classes, but labels names {len(names):,}: "
            f"{a_few(names)}."
        )
    known = dataclasses.replace(net._description, labels=names)
    return dataclasses.replace(net, _description=known)


def from_stored(
    stored: Stored,
    size: tuple[int, int] | None = None,
    num_classes: int | None = None,
    dtype: Any = "float32",
    overrides: Mapping[str, Any] | None = None,
    name: str | None = None,
    clips: Mapping[str, Any] | None = None,
) -> Pretrained:
    old = stored.description
    num_classes = old.num_classes if num_classes is None else num_classes
    keep_head = num_classes == old.num_classes
    new_head = bool(num_classes) and not keep_head
    name = registry.canonical_name(name or old.model)
    preprocessing = _intake(old, name, size, clips or {})
    options = inherit_options(old, name, overrides or {}, size, new_head=new_head)
    if ("decoder" in options) != ("decoder" in computing_options(old)):
        raise UserError(f"Only training turns a {old.model} into a {name}.")

    model = create_model(name, num_classes, dtype=dtype, **options)
    abstract = abstract_variables(model, preprocessing.shape)
    arrays, report = adapt(stored, abstract, options, keep_head=keep_head)
    if fresh := named_leaves(abstract).keys() - arrays.keys():
        init = initializer(model, preprocessing.shape)
        arrays |= jax.jit(lambda key: _pick(named_leaves(init(key)), fresh))(jax.random.key(0))
    log_report(stored.source, name, report)

    description = dataclasses.replace(
        old,
        model=name,
        options=options,
        num_classes=num_classes,
        labels=old.labels if keep_head else None,
        multi_label=old.multi_label and keep_head,
        regression=old.regression and keep_head,
        segmenting=old.segmenting if keep_head else _without_classes(old.segmenting),
        preprocessing=preprocessing,
    )
    variables = jax.device_put(replace_leaves(abstract, arrays))
    return Pretrained(model, variables, tuple(report), description)


def _intake(
    old: Description, name: str, size: tuple[int, int] | None, clips: Mapping[str, Any]
) -> InputFormat:
    input_format = old.preprocessing
    if isinstance(input_format, Preprocessing):
        input_format = Clips.of(input_format) if registry.is_kind(name, VideoViT) else input_format
    changes = {**clips, **({"resolution": size} if size else {})}
    if foreign := [field for field in changes if not hasattr(input_format, field)]:
        raise UserError(f"{foreign[0]} is not for {name}, which takes {input_format.media.plural}.")
    changed = dataclasses.replace(input_format, **changes)
    if registry.is_kind(name, Perceiver) and changed.shape != input_format.shape:
        raise UserError("A Perceiver's frequencies belong to the size of its input. Fine-tune it.")
    return changed


def _without_classes(segmenting: Segmenting | None) -> Segmenting | None:
    return segmenting and dataclasses.replace(segmenting, colours=None, ignored_class=None)


def _pick(leaves: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: leaves[name] for name in names}
