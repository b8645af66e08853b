"""What gives a BERT's weights their meaning."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from seq2seq.data.targets import Targets
from seq2seq.models import create_model
from vit_jax.core.trees import Variables
from vit_jax.data.memory import Memory
from vit_jax.data.text.wordpiece import WordPiece
from vit_jax.weights.stored import Arrays

PRETRAINING, FINETUNING = "masked_text", "text_classification"  # The tasks' names.


@dataclasses.dataclass(frozen=True)
class Description:
    """
    Attributes:
      model: a name in the registry.
      vocab_size: the rows of the embedding, which may outnumber the vocabulary's pieces.
      max_length: the tokens that a text is truncated to.
      targets: None for a model with the pretraining heads.
      reading: of a classifier that this package trained: whether it takes pairs (`is_paired`), its
        `metric`, and the `text_columns` and the `label_column` that its config named.
      data_fingerprint: of what it was trained on, if by this package.
      memory: what it was trained on, if that is known.
      columns: of the table that it was trained on, by their roles.
    """

    model: str
    options: Mapping[str, Any]
    vocab_size: int
    vocabulary: WordPiece
    max_length: int
    targets: Targets | None = None
    reading: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    data_fingerprint: str | None = None
    memory: Memory | None = dataclasses.field(default=None, compare=False, repr=False)
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def create_model(self, dtype: Any) -> nn.Module:
        options = {**self.options, "num_classes": self.targets.outputs if self.targets else 0}
        return create_model(self.model, self.vocab_size, dtype=dtype, **options)

    def to_json(self) -> dict[str, Any]:
        targets = self.targets and dataclasses.asdict(self.targets)
        vocabulary, memory = self.vocabulary.model.decode(), self.memory and self.memory.as_json
        return vars(self) | dict(vocabulary=vocabulary, targets=targets, memory=memory)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Description":
        targets = data["targets"] and Targets(**data["targets"])
        vocabulary = WordPiece(data["vocabulary"].encode())
        memory = Memory.from_json(data.get("memory"))
        return cls(**{**data, "targets": targets, "vocabulary": vocabulary, "memory": memory})


class Stored(NamedTuple):
    """`notes` tell the user what the reader ignored."""

    source: str
    description: Description
    arrays: Arrays
    notes: tuple[str, ...] = ()


def initial_variables(model: nn.Module, key: jax.Array) -> Variables:
    return dict(model.init(key, jnp.ones((1, 2), jnp.int32)))
