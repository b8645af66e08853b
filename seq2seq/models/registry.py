"""Finds models by name. A checkpoint stores that name and plain options.

Every model takes ids, padded at the end with 0, and has:

- `__call__(source [N, S], target [N, T], train)`: float32 logits [N, T, V] for the token after each
  of `target`, which begins with the start token.
- `start(source, beam, length)`: fills the "cache" collection for at most `length` steps. Padded
  with zeros to the shapes for a greater length, it is the cache for that length.
- `step(tokens [N, K], parents [N, K], index)`: logits [N, K, V] once `tokens` have been put at the
  position `index`, each after the hypothesis that `parents` names.
- `max_positions`, and `alignment`: the name of the intermediate that aligns the two sentences.
"""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn

from seq2seq.models.rnn import Rnn
from seq2seq.models.transformer import SIZES, Transformer
from vit_jax.errors import check_choice
from vit_jax.models.options import Factory, check, defaults
from vit_jax.precision import compute_dtype

_MODELS: dict[str, Factory] = {
    "rnn": Rnn,
    **{f"transformer_{size}": functools.partial(Transformer, **SIZES[size]) for size in SIZES},
}


def create_model(name: str, vocab_size: int, *, dtype: Any = "auto", **options: Any) -> nn.Module:
    """A plain Flax module: (source ids [N, S], target ids [N, T]) -> next-token logits [N, T, V].

    Args:
      name: one of `list_models()`.
      vocab_size: shared by both languages. Id 0 is padding, which goes at the end.
      dtype: "float32", "bfloat16", or "auto" for the faster on this machine. Weights are float32.
      **options: fields of the model, such as `pre_norm=True` or `score="additive"`.
    """
    options = resolve_options(name, options)
    return _MODELS[name](vocab_size=vocab_size, dtype=compute_dtype(dtype), **options)


def list_models() -> list[str]:
    """The names that `create_model` and `model.name` take."""
    return list(_MODELS)


def resolve_options(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, checked, on top of the defaults."""
    check_choice("model", name, _MODELS)
    check(name, _MODELS[name], options)
    return {**defaults(_MODELS[name]), **options}
