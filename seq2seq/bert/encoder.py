"""A BERT with its weights and vocabulary: it fills in blanks, or classifies."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from seq2seq.bert import weights
from seq2seq.bert.description import Description, Stored, initial_variables
from vit_jax.core.errors import UserError, a_few, check_count
from vit_jax.core.log import log
from vit_jax.core.tokens import power_of_two
from vit_jax.core.trees import Variables, named_leaves, replace_leaves
from vit_jax.data.text.wordpiece import MASK
from vit_jax.runtime.compiling import jit_forward
from vit_jax.runtime.precision import rounding_once
from vit_jax.tasks.prediction import softmax
from vit_jax.weights.adapt import log_report

Text = str | Sequence[str]  # One, or a pair.

_BATCH, _SHORTEST_SHAPE = 32, 16


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TextEncoder:
    """What `load` returns for a BERT. Call it as `net(**net.encode(texts))` for the logits.

    Attributes:
      model: a plain Flax module.
      variables: for `model.apply`.
      report: what loading ignored, or had to start afresh.
    """

    model: nn.Module
    variables: Variables
    report: tuple[str, ...]
    _description: Description
    _untrained: frozenset[str] = frozenset()

    @classmethod
    def from_stored(cls, stored: Stored, dtype: Any) -> "TextEncoder":
        model = stored.description.create_model(dtype)
        arrays, report = weights.adapt(stored, model, keep_head=True)
        abstract = weights.abstract_variables(model)
        if fresh := named_leaves(abstract).keys() - arrays.keys():

            def init(key: jax.Array) -> dict[str, Any]:
                leaves = named_leaves(initial_variables(model, key))
                return {name: leaves[name] for name in fresh}

            arrays |= jax.jit(init)(jax.random.key(0))
        log_report(stored.source, stored.description.model, report)
        variables = jax.device_put(replace_leaves(abstract, arrays))
        untrained = frozenset(map(weights.part_of, fresh))
        return cls(model, variables, tuple(report), stored.description, untrained)

    @property
    def labels(self) -> list[str]:
        """The name of each class. There are none for regression, or without fine-tuning."""
        return list(targets.classes) if (targets := self._description.targets) else []

    def encode(self, texts: Iterable[Text]) -> dict[str, np.ndarray]:
        """`ids` and `segments` [N, T], padded to the longest. A "[MASK]" becomes that token."""
        encoded = self._tokenise(texts, masks=True)
        return self._pack(encoded, min(max(map(_length, encoded), default=2), self._most))

    def __call__(self, ids: Any, segments: Any = None, positions: Any = None) -> Any:
        """See `create_model`."""
        return self._forward(self.variables, (ids, segments, positions))

    def fill(self, texts: Iterable[Text], top_k: int = 5) -> list[list[list[dict[str, Any]]]]:
        """For each text, for each "[MASK]": the likeliest `index`, `token` and `probability`."""
        self._require_token_head()
        vocabulary, encoded = self._description.vocabulary, self._tokenise(texts, masks=True)
        counts = [sum(ids.count(vocabulary.mask) for ids in each) for each in encoded]
        if 0 in counts:
            raise UserError(
                f"Text {counts.index(0) + 1} has no {MASK} to fill, and this model has not been "
                "fine-tuned to classify."
            )
        filled: list[Any] = [None] * len(encoded)
        for rows, batch in self._batches(encoded):
            is_mask = batch["ids"] == vocabulary.mask
            if cut := [n + 1 for n, x in zip(rows, is_mask, strict=False) if x.sum() < counts[n]]:
                raise UserError(
                    f"Text {a_few(cut)} has a {MASK} past its first {self._most} tokens."
                )
            positions = np.argsort(~is_mask, 1, kind="stable")[:, : is_mask.sum(1).max()]
            chances = softmax(np.asarray(self(**batch, positions=positions)[0]))
            for n, each in zip(rows, chances[..., : len(vocabulary)], strict=False):
                filled[n] = [_top(x, top_k, "token", vocabulary.pieces) for x in each[: counts[n]]]
        return filled

    def classify(self, texts: Iterable[Text], top_k: int = 5) -> list[Any]:
        """For each text or pair the likeliest `index`, `label` and `probability`, or its number."""
        if not (targets := self._description.targets):
            raise UserError("This BERT has no classes. Fine-tune it with --config=bert:classify.")
        encoded = self._tokenise(texts, masks=False)
        is_paired = self._description.reading.get("is_paired")
        if is_paired is not None and any(len(each) != 1 + is_paired for each in encoded):
            raise UserError(f"This model takes {'pairs of' if is_paired else 'single'} texts.")
        logits = np.zeros((len(encoded), targets.outputs), np.float32)
        for rows, batch in self._batches(encoded):
            logits[rows] = np.asarray(self(**batch))[: len(rows)]
        if not targets.classes:
            return (logits[:, 0].astype(float) * targets.deviation + targets.mean).tolist()
        return [_top(row, top_k, "label", targets.classes) for row in softmax(logits)]

    def __repr__(self) -> str:
        params = sum(leaf.size for leaf in jax.tree.leaves(self.variables))
        head = f"{len(self.labels)} classes" if self.labels else "regression"
        head = head if self._description.targets else "pretraining heads"
        return f"TextEncoder({self._description.model}, {params:,} parameters, {head})"

    def _require_token_head(self) -> None:
        if self._description.targets or "token_head" in self._untrained:
            raise UserError(f"This BERT has no trained head for {MASK}. Take a pretrained one.")

    @property
    def _most(self) -> int:
        return self._description.max_length

    def _tokenise(self, texts: Iterable[Text], *, masks: bool) -> list[list[list[int]]]:
        if isinstance(texts, str):
            raise UserError("Give a list of texts, not one string.")
        vocabulary = self._description.vocabulary

        def ids_of(text: str) -> list[int]:
            parts = vocabulary.encode(text.split(MASK) if masks else [text])
            return [each for part in parts for each in (vocabulary.mask, *part)][1:]

        encoded = []
        for text in texts:
            sides: Any = text if isinstance(text, tuple | list) else [text]
            if not (0 < len(sides) < 3 and all(isinstance(side, str) for side in sides)):
                raise UserError(f"Each text is a string or a pair of them, not {text!r:.80}.")
            encoded.append([ids_of(side) for side in sides])
        if long := [n for n, each in enumerate(encoded, 1) if _length(each) > self._most]:
            log.warning(f"Truncated {len(long):,} to {self._most} tokens: text {a_few(long)}.")
        return encoded

    def _pack(self, encoded: Sequence[Any], length: int) -> dict[str, np.ndarray]:
        rows = [self._description.vocabulary.pack(each, length) for each in encoded]
        return {
            name: np.array([row[name] for row in rows], np.int32).reshape(-1, length)
            for name in ("ids", "segments")
        }

    def _batches(self, encoded: Sequence[Any]) -> Iterator[tuple[list[int], dict[str, np.ndarray]]]:
        """By length, and in sizes that are powers of two, so that few shapes are compiled."""
        order = sorted(range(len(encoded)), key=lambda index: _length(encoded[index]))
        size = min(_BATCH, power_of_two(len(order)))
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            length = max(power_of_two(_length(encoded[rows[-1]])), _SHORTEST_SHAPE)
            filled_up = [encoded[n] for n in rows + rows[-1:] * (size - len(rows))]
            yield rows, self._pack(filled_up, min(length, self._most))

    @functools.cached_property
    def _forward(self) -> Callable[[Variables, Any], Any]:
        forward = jit_forward(lambda variables, inputs: self.model.apply(variables, *inputs))
        return rounding_once(forward) if self.model.dtype == "bfloat16" else forward


def _length(sides: Sequence[Sequence[int]]) -> int:
    return 1 + sum(len(ids) + 1 for ids in sides)


def _top(chances: np.ndarray, count: int, key: str, names: Sequence[str]) -> list[dict[str, Any]]:
    check_count("top_k", count)
    best = np.argsort(-chances, kind="stable")[:count].tolist()
    return [{"index": n, key: names[n], "probability": float(chances[n])} for n in best]
