"""A SentencePiece vocabulary that both languages share."""

import io
import re
import unicodedata
from collections.abc import Sequence

from vit_jax.core.errors import UserError, first_line
from vit_jax.core.tokens import END, PAD, START, UNKNOWN, Ids

WORD_START = "\u2581"
_MOST_TRAINING_LINES = 2_000_000  # Of each language.
_SPACES = re.compile(r"[\s\x00-\x1f\x7f\u200b\ufeff]+")
_FULL_STOPS = ("\u3002", "\uff01", "\uff1f")  # Chinese and Japanese, where no space follows.


class Vocabulary:
    """`model` is the content of a SentencePiece `.model` file."""

    def __init__(self, model: bytes) -> None:
        import sentencepiece

        self.model = model
        try:
            self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        except RuntimeError as error:
            raise UserError(f"The vocabulary cannot be read: {first_line(error)}") from error

    @classmethod
    def train(cls, languages: Sequence[Sequence[str]], size: int) -> "Vocabulary":
        """At most `size` byte-pair pieces. The same text gives the same ones, on any host."""
        import sentencepiece

        stride = -(-len(languages[0]) // _MOST_TRAINING_LINES)
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=(_clean(line) for lines in languages for line in lines[::stride]),
                model_writer=model,
                model_type="bpe",
                normalization_rule_name="identity",
                vocab_size=size,
                hard_vocab_limit=False,
                character_coverage=1.0,
                pad_id=PAD,
                unk_id=UNKNOWN,
                bos_id=START,
                eos_id=END,
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            if needed := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
                raise UserError(
                    f"vocab_size ({size}) is too small: the text's characters alone need "
                    f"{needed[1]} pieces."
                ) from error
            raise UserError(
                f"Cannot learn a vocabulary; is the training text blank? ({first_line(error)})"
            ) from error
        return cls(model.getvalue())

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """The ids of each line, with the end token."""
        cleaned = [_clean(line) for line in lines]
        return self._processor.encode(cleaned, add_eos=True) if cleaned else []

    def decode(self, ids: Ids) -> str:
        """Padding and the end token give no text."""
        return self._processor.decode([int(each) for each in ids])

    def pieces(self, ids: Ids) -> list[str]:
        return [self._processor.id_to_piece(int(each)) for each in ids]

    def cut(self, ids: list[int], most: int) -> list[list[int]]:
        """`ids`, or if they exceed `most` their sentences, cut between words where need be.

        Each part has an end token.
        """
        if len(ids) <= most:
            return [ids]
        pieces, parts, start = self.pieces(ids), [], 0
        while start < len(ids) - 1:
            places = range(start + 1, min(start + most, len(ids)))
            words = [i for i in places if pieces[i].startswith(WORD_START) or ids[i] == END]
            sentences = [i for i in places if pieces[i - 1].endswith(_FULL_STOPS)]
            sentences += [i for i in words if pieces[i - 1].endswith((".", "!", "?"))]
            stop = min(sentences) if sentences else (words or places)[-1]
            parts.append([*ids[start:stop], END])
            start = stop
        return parts


def _clean(line: str) -> str:
    """SentencePiece's own NFKC would leave a model unable to write "m²" or a Chinese comma."""
    return _SPACES.sub(" ", unicodedata.normalize("NFC", line))
