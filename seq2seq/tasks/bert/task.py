"""What pretraining and fine-tuning share: from `init` or a new vocabulary to a model."""

import abc
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import Field

from seq2seq.data.masking import SHORTEST_ROW
from seq2seq.models.bert.extras import BertExtras
from seq2seq.tasks.bert.predictor import TextEncoder
from seq2seq.tasks.common.task import TextTask
from vit_jax.core.fields import Count
from vit_jax.core.log import log
from vit_jax.data.text.wordpiece import SPECIALS, WordPiece
from vit_jax.weights.description import Description


class BertTask(TextTask):
    class Config(TextTask.Config):
        # The most tokens of a row, with [CLS] and [SEP].
        max_length: Annotated[Count, Field(ge=SHORTEST_ROW)] = 128
        # The most tokens in a new vocabulary. With `init`, its own is used.
        vocab_size: Annotated[Count, Field(ge=2 * len(SPECIALS))] = 30_522
        lowercase: bool = True  # A new vocabulary ignores case and accents.

    Predictor = TextEncoder

    def describe(self) -> Description:
        config, description = self.config, self.new_description()
        self.start = BertExtras.of(self.earlier) if self.earlier else None
        self.text, about = self.planned() if self.data is None else self.encode_data()
        self.keeps_head = bool(self.start and self.start.targets == self.text.targets)
        options = {**description.options, "pad_id": self.text.vocabulary.pad}
        config.model.pad_id = options["pad_id"]
        return description.replace(options=options, extras=self.text.to_json(), **about)

    @abc.abstractmethod
    def encode_data(self) -> tuple[BertExtras, dict[str, Any]]:
        """The description's extras, and what it says of the data."""

    def planned(self) -> tuple[BertExtras, dict[str, Any]]:
        """Stands in for `encode_data` in a plan without data."""
        blanks = [*SPECIALS, *map(str, range(self.config.vocab_size - len(SPECIALS)))]
        vocabulary = self.start.vocabulary if self.start else WordPiece.of_pieces(blanks, "")
        return self.extras(vocabulary), {}

    def choose_vocabulary(self, lines: Callable[[], Iterable[str]]) -> WordPiece:
        if self.start:
            return self.start.vocabulary
        size = self.config.vocab_size
        vocabulary = WordPiece.train(lines, size, self.config.lowercase)
        if len(vocabulary) < size:
            log.info(f"The text gives {len(vocabulary):,} pieces, of the {size:,} of vocab_size.")
        return vocabulary

    def extras(self, vocabulary: WordPiece, **more: Any) -> BertExtras:
        size = self.start.vocab_size if self.start else len(vocabulary)
        return BertExtras(size, vocabulary, self.config.max_length, **more)
