"""BERT's vocabulary, and how one or two texts become a row of its input."""

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from vit_jax.core.errors import UserError, first_line
from vit_jax.core.tokens import Ids
from vit_jax.io import limits

SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
MASK = SPECIALS[-1]
_ROBERTAS = ("<pad>", "<unk>", "<s>", "</s>", "<mask>")
_GOES_ON, _WORD_STARTS = "##", ("\u0120", "\u2581")


class WordPiece:
    """`model` is the content of a `tokenizer.json`. In a text, "[SEP]" and the like are text.

    It may also be RoBERTa's kind, which marks where words start, and not where they go on.

    Attributes:
      is_berts: it has BERT's special tokens.
    """

    def __init__(self, model: bytes, name: str = "The tokenizer") -> None:
        import tokenizers

        try:
            tokenizer = tokenizers.Tokenizer.from_buffer(model)
        except Exception as error:  # The library raises no class of its own.
            raise UserError(f"{name} cannot be read: {first_line(error)}") from error
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True
        self.model, self._tokenizer = model, tokenizer
        self.is_berts = None in map(tokenizer.token_to_id, _ROBERTAS) or None not in map(
            tokenizer.token_to_id, SPECIALS
        )
        self.special_names = SPECIALS if self.is_berts else _ROBERTAS
        self.specials: list[Any] = [tokenizer.token_to_id(token) for token in self.special_names]
        if None in self.specials:
            raise UserError(f"{name} has no {SPECIALS[self.specials.index(None)]}, as BERT's have.")
        if max(tokenizer.get_vocab().values()) > limits.SIZE:
            raise UserError(f"{name} has ids beyond the limit of {limits.SIZE:,}.")
        self.pad, self.unknown, self.start, self.separator, self.mask = self.specials

    @classmethod
    def of_pieces(cls, pieces: Sequence[str], name: str, **normalizer: Any) -> "WordPiece":
        tokenizer = _new_tokenizer({piece: n for n, piece in enumerate(pieces)}, **normalizer)
        return cls(tokenizer.to_str().encode(), name)

    @classmethod
    def train(cls, lines: Callable[[], Iterable[str]], size: int, lowercase: bool) -> "WordPiece":
        """At most `size` pieces. The same text gives the same ones, on any host."""
        from tokenizers.trainers import WordPieceTrainer

        tokenizer = _new_tokenizer({}, lowercase=lowercase)
        counts = collections.Counter[str]()
        for line in lines():
            counts.update(tokenizer.normalizer.normalize_str(line).replace(" ", ""))
        alphabet = sorted(char for char, _ in counts.most_common((size - len(SPECIALS)) // 3))
        # The library would number these in a hash table's order, and break ties by the numbers.
        fixed = [*SPECIALS, *alphabet, *(_GOES_ON + char for char in alphabet)]
        limits: dict[str, Any] = dict(
            initial_alphabet=alphabet, limit_alphabet=len(alphabet), min_frequency=2
        )
        trainer = WordPieceTrainer(
            vocab_size=size, special_tokens=fixed, show_progress=False, **limits
        )
        tokenizer.train_from_iterator(lines(), trainer)
        ids = tokenizer.get_vocab()
        return cls.of_pieces(sorted(ids, key=ids.get), "The new vocabulary", lowercase=lowercase)

    def self_contained(self) -> bytes:
        """A `tokenizer.json` that adds "[CLS]" and "[SEP]" by itself, as other programs expect."""
        import tokenizers

        if not self.is_berts:  # It came whole from a model's folder.
            return self.model
        tokenizer = tokenizers.Tokenizer.from_buffer(self.model)
        tokenizer.add_special_tokens(list(SPECIALS))
        ends = (SPECIALS[3], self.separator), (SPECIALS[2], self.start)
        tokenizer.post_processor = tokenizers.processors.BertProcessing(*ends)
        tokenizer.decoder = tokenizers.decoders.WordPiece()
        return tokenizer.to_str().encode()

    def __len__(self) -> int:
        return len(self.pieces)

    @functools.cached_property
    def pieces(self) -> list[str]:
        size = max(self._tokenizer.get_vocab().values()) + 1
        return [self._tokenizer.id_to_token(index) or "" for index in range(size)]

    @functools.cached_property
    def goes_on(self) -> np.ndarray:
        """For each id, whether it continues a word."""
        if not self.is_berts:
            return np.array([not piece.startswith(_WORD_STARTS) for piece in self.pieces])
        return np.array([piece.startswith(_GOES_ON) for piece in self.pieces])

    @functools.cached_property
    def ordinary(self) -> np.ndarray:
        """The ids that are not special."""
        return np.setdiff1d(np.arange(len(self)), self.specials)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """With no special token around them."""
        lines = [line.encode(errors="replace").decode() for line in lines]  # Lone surrogates.
        return [each.ids for each in self._tokenizer.encode_batch_fast(lines, False, False)]

    def framing(self, sides: int) -> int:
        """How many special tokens a row of one or two texts has."""
        return 1 + sides + (sides == 2 and not self.is_berts)

    def pack(self, texts: Sequence[Ids], length: int) -> dict[str, np.ndarray]:
        """`ids` and `segments` [length] of "[CLS] A [SEP]" or "[CLS] A [SEP] B [SEP]".

        RoBERTa's has two separators between the texts, and one segment.
        """
        ids, segments = np.full(length, self.pad, np.int32), np.zeros(length, np.int32)
        ids[0], start = self.start, 1
        kept = fit([len(text) for text in texts], length - self.framing(len(texts)))
        for segment, (text, count) in enumerate(zip(texts, kept, strict=True)):
            if segment and not self.is_berts:
                ids[start], start = self.separator, start + 1
            ids[start : start + count], ids[start + count] = text[:count], self.separator
            segments[start : start + count + 1] = segment * self.is_berts
            start += count + 1
        return {"ids": ids, "segments": segments}


def fit(counts: Sequence[int], room: int) -> list[int]:
    """The tokens of one or two texts that so much `room` keeps. The longer one is cut first."""
    if len(counts) == 1:
        return [min(counts[0], room)]
    second = min(counts[1], max(room - counts[0], room // 2))
    return [min(counts[0], room - second), second]


def _new_tokenizer(ids: dict[str, int], **normalizer: Any) -> Any:
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token=SPECIALS[1]))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(**normalizer)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    return tokenizer
