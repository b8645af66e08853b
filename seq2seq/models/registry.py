"""Finds models by name. A checkpoint stores that name and plain options.

Every translation model takes ids, padded at the end with 0, and has:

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
from ml_collections import ConfigDict

from seq2seq.models import bert
from seq2seq.models.rnn import Rnn
from seq2seq.models.transformer import SIZES, Transformer
from vit_jax.core.errors import check_choice
from vit_jax.models.options import Factory, check, defaults
from vit_jax.runtime.precision import compute_dtype

TRANSLATORS: dict[str, Factory] = {
    "rnn": Rnn,
    **{f"transformer_{size}": functools.partial(Transformer, **SIZES[size]) for size in SIZES},
}
BERTS: dict[str, Factory] = {
    f"bert_{size}": functools.partial(bert.Bert, **options) for size, options in bert.SIZES.items()
}
_MODELS = TRANSLATORS | BERTS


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
    head = {key: options.pop(key) for key in ["num_classes"] if key in options and name in BERTS}
    options = resolve_options(name, options) | head
    return _MODELS[name](vocab_size=vocab_size, dtype=compute_dtype(dtype), **options)


def list_models() -> list[str]:
    """The names that `create_model` and `model.name` take."""
    return list(_MODELS)


def resolve_options(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """`options`, checked, on top of the defaults."""
    check_choice("model", name, _MODELS)
    check(name, _MODELS[name], options)
    return {**defaults(_MODELS[name]), **options}


def resolve_config(config: ConfigDict, init: Any) -> dict[str, Any]:
    """Fills in `config.model`, and gives its options.

    The `model` and the `options` of the description `init` decide the architecture; then only the
    config's training options count.
    """
    given = config.model.to_dict()
    name = given.pop("name")
    if init:
        name, options, training = init.model, init.options, ("dropout", "remat", "scan")
        given = {
            **options,
            **{k: v for k, v in given.items() if k.endswith(training) and k in options},
        }
    resolved = resolve_options(name, given)
    config.model = ConfigDict({"name": name, **resolved})
    return resolved
