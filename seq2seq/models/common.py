"""What all text models share, and what the beam search asks of a translator."""

from typing import Any, ClassVar

import jax.numpy as jnp

from vit_jax.core.fields import Count
from vit_jax.models.common.model import Model


class TextModel(Model):
    """Takes token ids below `vocab_size`."""

    takes = ("text",)
    sized_by_source = True
    free_options: ClassVar[set[str]] = {"int8"}

    vocab_size: Count = 1


class EncoderDecoder(TextModel):
    """Takes ids, padded at the end with 0. A subclass has:

    - `__call__(source [N, S], target [N, T], train)`: float32 logits [N, T, V] for the token after
      each of `target`, which begins with the start token.
    - `start(source, beam, length)`: fills the "cache" collection for at most `length` steps. Padded
      with zeros to the shapes for a greater length, it is the cache for that length.
    - `step(tokens [N, K], parents [N, K], index)`: logits [N, K, V] once `tokens` have been put at
      the position `index`, each after the hypothesis that `parents` names.
    - `max_positions`, and `alignment`: the name of the intermediate that aligns the two sentences.
    """

    gives = "translations"

    @staticmethod
    def example_inputs(shape: Any) -> tuple[Any, ...]:
        return (jnp.ones((1, 2), jnp.int32),) * 2
