"""The verbs of `vit_jax`, which serve text too, and the text models by name."""

from typing import Any

import flax.linen as nn

from vit_jax import compare, compress, evaluate, export, load, sweep, train
from vit_jax.core.errors import check_choice
from vit_jax.core.registry import import_all
from vit_jax.models.common.registry import find_model, listed_specs

__all__ = [
    "compare",
    "compress",
    "create_model",
    "evaluate",
    "export",
    "list_models",
    "load",
    "sweep",
    "train",
]


def create_model(name: str, vocab_size: int, *, dtype: Any = "auto", **options: Any) -> nn.Module:
    """A plain Flax module: (source ids [N, S], target ids [N, T]) -> next-token logits [N, T, V].

    A BERT takes (ids, segments, positions). With `num_classes` it gives logits [N, num_classes];
    without, those of the tokens at `positions`, [N, M, V], and of a true or random sequel, [N, 2].

    Args:
      name: one of `list_models()`.
      vocab_size: shared by both languages. Id 0 is padding, which goes at the end.
      dtype: "float32", "bfloat16", or "auto" for the faster on this machine. Weights are float32.
      **options: fields of the model, such as `pre_norm=True` or `score="additive"`.
    """
    check_choice("model", name, list_models())
    classes = options.pop("num_classes", 0)
    return find_model(name).create(options, dtype, vocab_size=vocab_size, num_classes=classes)


def list_models() -> list[str]:
    """The names that `create_model` and `model.name` take."""
    import_all("seq2seq.models")
    return [spec.name for spec in listed_specs() if spec.is_for_text]
