"""What a BERT's description holds beyond that of any model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from seq2seq.data.targets import Targets
from vit_jax.data.text.wordpiece import WordPiece
from vit_jax.weights.description import Description


@dataclasses.dataclass(frozen=True)
class BertExtras:
    """
    Attributes:
      vocab_size: the rows of the embedding, which may outnumber the vocabulary's pieces.
      max_length: the tokens that a text is truncated to.
      targets: None for a model with the pretraining heads.
      reading: of a classifier that this package trained: whether it takes pairs (`is_paired`), its
        `metric`, and the `text_columns` and the `label_column` that its config named.
    """

    vocab_size: int
    vocabulary: WordPiece
    max_length: int
    targets: Targets | None = None
    reading: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        targets = self.targets and dataclasses.asdict(self.targets)
        return vars(self) | dict(vocabulary=self.vocabulary.model.decode(), targets=targets)

    @classmethod
    def of(cls, description: Description) -> "BertExtras":
        data = description.extras
        targets = Targets(**data["targets"]) if data.get("targets") else None
        vocabulary = WordPiece(data["vocabulary"].encode())
        return cls(**{**data, "targets": targets, "vocabulary": vocabulary})
