"""What the readers and writers of all families share: their types, and fields of config.json."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from vit_jax.core.errors import UserError, check_choice
from vit_jax.core.registry import RECIPES, Registry
from vit_jax.data.image.preprocessing import Preprocessing, parse_size
from vit_jax.weights.description import Arrays, Stored
from vit_jax.weights.hub import Repository
from vit_jax.weights.torch_layers import IMAGENET_MEAN, IMAGENET_STD

Config = dict[str, Any]
ReadArrays = Callable[[], Arrays]  # Called once the config is known to be good: it may download.


class Reader(NamedTuple):
    """`example` is the hub's name for one model that it reads."""

    read: Callable[[Repository, Config], Stored]
    example: str


READERS = Registry[Reader]("model_type", "vit_jax.models", RECIPES)

_ACTIVATIONS = {
    "gelu": "gelu_exact",
    **{name: name for name in ("relu", "relu6", "quick_gelu")},
    **dict.fromkeys(("swish", "silu"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
}


class Imported(NamedTuple):
    """`usual` is the family's preprocessing, for what the processor's file leaves out."""

    name: str
    options: dict[str, Any]
    arrays: Arrays
    usual: Preprocessing


class Written(NamedTuple):
    """
    Attributes:
      arrays: have transformers' names, without the prefix that a model with a head adds.
      head: ends the name of transformers' class, if the model has classes.
      spared: the options that reading the export need not give back, since its arrays tell them.
      processor: starts the name of the image processor's class, if no usual one serves.
      caveat: why transformers computes other logits, if it does.
      settings: those of the image processor that differ from the usual ones.
      counters: its BatchNorms count their steps, as all but frozen ones do.
    """

    config: Config
    arrays: Arrays
    head: str = "ForImageClassification"
    spared: tuple[str, ...] = ()
    processor: str | None = None
    caveat: str | None = None
    settings: Mapping[str, Any] = {}
    counters: bool = True


def hidden_act(options: Mapping[str, Any]) -> str:
    return {ours: theirs for theirs, ours in _ACTIVATIONS.items()}[options["activation"]]


def label_fields(names: Sequence[str]) -> Config:
    return dict(id2label=dict(enumerate(names)), label2id={x: n for n, x in enumerate(names)})


def label_names(config: Config, classes: int) -> tuple[str, ...] | None:
    names = config.get("id2label") or {}
    labels = tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(classes))
    return None if labels == tuple(f"LABEL_{index}" for index in range(classes)) else labels


def activation(config: Config, source: str) -> str:
    check_choice(f"hidden_act of {source}", name := config.get("hidden_act", "gelu"), _ACTIVATIONS)
    return _ACTIVATIONS[name]


def patch_size(config: Config, source: str) -> int:
    rows, columns = parse_size(config["patch_size"], "patch_size")
    if rows != columns:
        raise UserError(f"{source} has {rows}x{columns} patches, and only square ones work.")
    return rows


def usual_view(config: Config, *, imagenet: bool) -> Preprocessing:
    """The default preprocessing: with ImageNet's statistics, or else pixels in [-1, 1]."""
    size = parse_size(config.get("image_size", 224), "image_size")
    channels = config.get("num_channels", 3)
    if imagenet:
        return Preprocessing(size, channels, IMAGENET_MEAN[:channels], IMAGENET_STD[:channels])
    return Preprocessing(size, channels)
