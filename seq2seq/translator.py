"""A model with its weights and vocabulary: from text to text."""

import base64
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import Mesh

from seq2seq.alignment import Alignment
from vit_jax.core.errors import UserError, a_few, check_count, check_number
from vit_jax.core.log import log
from vit_jax.core.tokens import END, PAD, START, UNKNOWN, pad, power_of_two
from vit_jax.core.trees import Variables, named_leaves
from vit_jax.data.memory import Memory
from vit_jax.data.text.vocabulary import Vocabulary
from vit_jax.layers import search
from vit_jax.runtime import hosts, meshes
from vit_jax.runtime.compiling import jit_exact
from vit_jax.training import stopping

_EXTRA_TOKENS = 50  # The paper's limit on how much longer than its source a translation gets.
_SHORTEST_SHAPE = 16


@dataclasses.dataclass(frozen=True)
class Description:
    """What gives a translation model's weights their meaning.

    Attributes:
      model: a name in the registry.
      max_length: the tokens of the longest source that it was trained on.
      data_fingerprint: of the pairs that it was trained on.
      memory: what it was trained on, if that is known.
      columns: of the table that it was trained on, by their roles.
    """

    model: str
    options: Mapping[str, Any]
    source_lang: str
    target_lang: str
    max_length: int
    data_fingerprint: str
    vocabulary: Vocabulary
    memory: Memory | None = dataclasses.field(default=None, compare=False, repr=False)
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        vocabulary = base64.b64encode(self.vocabulary.model).decode()
        return vars(self) | dict(vocabulary=vocabulary, memory=self.memory and self.memory.as_json)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Description":
        vocabulary = Vocabulary(base64.b64decode(data["vocabulary"]))
        return cls(
            **{**data, "vocabulary": vocabulary, "memory": Memory.from_json(data.get("memory"))}
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Translator:
    """What `load` returns.

    Attributes:
      model: a plain Flax module.
      variables: for `model.apply`.
    """

    model: nn.Module
    variables: Variables
    _description: Description
    _mesh: Mesh
    _averaged: int = 1

    @property
    def languages(self) -> tuple[str, str]:
        """(source, target)"""
        return self._description.source_lang, self._description.target_lang

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """The ids of each sentence, with the end token (3). A target is fed after a start (2)."""
        return self._description.vocabulary.encode(_as_list(sentences))

    def translate(
        self,
        sentences: Iterable[str],
        *,
        beam: int = 4,
        alpha: float = 0.6,
        batch: int | None = None,
    ) -> list[str]:
        """One translation for each of `sentences`; an empty one stays empty.

        Args:
          sentences: one that is longer than any in training is translated in parts, with a warning.
          beam: 1 is greedy search.
          alpha: the length penalty's exponent; more favours longer translations.
          batch: sentences decoded together. It does not change the result.
        """
        vocabulary, most = self._description.vocabulary, self._description.max_length
        encoded = self.encode(_as_list(sentences))
        parts = [vocabulary.cut(ids, most) if ids != [END] else [] for ids in encoded]
        if long := [line for line, each in enumerate(parts, 1) if len(each) > 1]:
            log.warning(
                f"Longer than any source in training ({most} tokens), and so translated in parts: "
                f"line {a_few(long)}."
            )
        if strange := [line for line, ids in enumerate(encoded, 1) if UNKNOWN in ids]:
            log.warning(f"Has characters that the model has never seen: line {a_few(strange)}.")
        sources = [part for each in parts for part in each]
        lines = [line for line, each in enumerate(parts) for _ in each]
        texts: list[list[str]] = [[] for _ in parts]
        endless = set()
        found = self._search(sources, beam, alpha, batch)
        for line, source, ids in zip(lines, sources, found, strict=True):
            texts[line].append(vocabulary.decode(ids))
            if len(ids) == self._limit(len(source)):
                endless.add(line + 1)
        if endless:
            log.warning(f"Stopped at the length limit, unfinished: line {a_few(sorted(endless))}.")
        return [" ".join(each) for each in texts]

    def align(self, sentence: str, translation: str | None = None, *, beam: int = 4) -> Alignment:
        """The attention between `sentence` and `translation`, by default the model's own."""
        if self.model.alignment is None:
            raise UserError("This model has no attention (score='none'), so it aligns nothing.")
        vocabulary, most = self._description.vocabulary, self.model.max_positions
        (source,) = self.encode([sentence])
        if not 1 < len(source) <= most:
            raise UserError(f"The sentence has {len(source) - 1} tokens, not 1 to {most - 1}.")
        if translation is None:
            (target,) = self._search([source], beam, 0.6, None)
            translation = vocabulary.decode(target)
        else:
            (target,) = self.encode([translation])
        inspect = jit_exact(functools.partial(self.model.apply, mutable="intermediates"))
        _, state = inspect(self.variables, np.array([source]), np.array([[START, *target[:-1]]]))
        weights = np.asarray(named_leaves(state["intermediates"])[self.model.alignment], np.float32)
        pieces = map(vocabulary.pieces, (source, target))
        return Alignment(translation, next(pieces), next(pieces), weights[0].mean(0))

    def __repr__(self) -> str:
        params = sum(leaf.size for leaf in jax.tree.leaves(self.variables["params"]))
        languages = " to ".join(self.languages)
        return f"Translator({self._description.model}, {params:,} parameters, {languages})"

    def _limit(self, source_length: int) -> int:
        return min(source_length + max(_EXTRA_TOKENS, source_length), self.model.max_positions)

    def _search(
        self, sources: list[list[int]], beam: int, alpha: float, batch: int | None
    ) -> list[list[int]]:
        """Sorted by length, and padded to powers of two so that few shapes are compiled."""
        check_count("beam", beam)
        check_number("alpha", alpha)
        hosts.check_same({"the sentences": hash(tuple(map(tuple, sources)))})
        shards = meshes.batch_shards(self._mesh)
        if batch is None:
            batch = min(power_of_two(len(sources)), 32 * shards)
        check_count("batch", batch)
        rows = -(-batch // shards) * shards
        order = sorted(range(len(sources)), key=lambda index: len(sources[index]))
        found: list[list[int]] = [[] for _ in sources]
        for start in hosts.progress(range(0, len(order), rows), "Translating"):
            indices = order[start : start + rows]
            filled = [sources[index] for index in (indices * rows)[:rows]]
            longest = max(len(sources[indices[-1]]), _SHORTEST_SHAPE)
            width = min(power_of_two(longest), self.model.max_positions)
            arrays = (
                np.stack([pad(ids, width) for ids in filled]),
                np.array([self._limit(len(ids)) for ids in filled], np.int32),
            )
            decode = _compiled(self.model, self._mesh, self._limit(width), beam, alpha)
            on_devices = meshes.place(arrays, meshes.batch_sharding(self._mesh))
            with jax.set_mesh(self._mesh):
                best = np.asarray(decode(self.variables, *on_devices).ids)
            for index, ids in zip(indices, best, strict=False):
                found[index] = ids[ids != PAD].tolist()
            stopping.check()
        return found


@functools.lru_cache(maxsize=32)
def _compiled(
    model: nn.Module, mesh: Mesh, length: int, beam: int, alpha: float
) -> Callable[..., search.Result]:
    decode = functools.partial(search.decode, model, length=length, beam=beam, alpha=alpha)
    return jit_exact(decode, out_shardings=meshes.replicated(mesh))


def _as_list(sentences: Iterable[str]) -> list[str]:
    if isinstance(sentences, str):
        raise UserError("Give a list of sentences, as in ['A dog runs.'], and not one text.")
    listed = list(sentences)
    for number, sentence in enumerate(listed, 1):
        if not isinstance(sentence, str):
            raise UserError(f"Sentence {number} is {sentence!r}, which is not text.")
    return listed
