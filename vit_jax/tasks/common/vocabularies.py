"""The vocabulary that a run learns from its captions. It travels in the model's description."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np

from vit_jax.core.log import log
from vit_jax.data.text.vocabulary import Vocabulary
from vit_jax.training.config import set_unset
from vit_jax.weights.description import Description

_KEY = "vocabulary"  # Among a description's extras: a SentencePiece model in base64.
_FILE = "vocabulary.model"
_WORDS_PER_PIECE, _USUAL_SIZE, _LONGEST = 30, 8000, 128


def learn(task: Any, texts: Sequence[str], size_option: str, length_option: str) -> dict[str, str]:
    """Fills in the task's `vocab_size` and those two options, and gives the description's extras.

    A plan has no `texts`.
    """
    config = task.config
    words, least = sum(len(text.split()) for text in texts), len({*"".join(texts)}) + 200
    set_unset(
        config,
        vocab_size=max(min(words // _WORDS_PER_PIECE, _USUAL_SIZE), least)
        if texts
        else _USUAL_SIZE,
    )
    vocabulary = Vocabulary.train([texts or ["a"]], config.vocab_size)
    task.default_options(**{size_option: len(vocabulary) if texts else config.vocab_size})
    if lengths := [*map(len, vocabulary.encode(texts))]:
        task.default_options(**{length_option: min(int(np.quantile(lengths, 0.99)) + 2, _LONGEST)})
        if cut := sum(each > config.model[length_option] for each in lengths):
            log.info(f"{cut:,} captions have more tokens than model.{length_option}, and are cut.")
    return {_KEY: base64.b64encode(vocabulary.model).decode()}


def of(description: Description) -> Vocabulary:
    return Vocabulary(base64.b64decode(description.extras[_KEY]))


def exported(vocabulary: Vocabulary) -> tuple[dict[str, str], dict[str, bytes]]:
    """The `about` and the `files` of a `Program`."""
    return {_KEY: _FILE}, {_FILE: vocabulary.model}
