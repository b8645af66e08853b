"""A model with its weights and vocabulary: from text to text."""

import base64
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from seq2seq.data import splits
from seq2seq.data.corpus import Corpus
from seq2seq.data.pair_files import ROLES
from seq2seq.tasks.translation import scoring
from seq2seq.tasks.translation.alignment import Alignment
from vit_jax.core.errors import UserError, a_few
from vit_jax.core.fields import Amount, Count, checked
from vit_jax.core.log import log
from vit_jax.core.tokens import END, PAD, START, UNKNOWN, pad, power_of_two
from vit_jax.core.trees import Variables, named_leaves
from vit_jax.data.columns import Columns
from vit_jax.data.text.vocabulary import Vocabulary
from vit_jax.io.files import PathLike
from vit_jax.layers import search
from vit_jax.models.common.registry import find_model
from vit_jax.runtime import hosts, meshes
from vit_jax.runtime.compiling import jit_exact
from vit_jax.tasks.common.findings import Findings
from vit_jax.tasks.common.predictor import Predictor, Program, Result
from vit_jax.training import stopping
from vit_jax.weights import stablehlo
from vit_jax.weights.description import Description, Stored

_EXTRA_TOKENS = 50  # The paper's limit on how much longer than its source a translation gets.
_SHORTEST_SHAPE = 16


def vocabulary_of(description: Description) -> Vocabulary:
    return Vocabulary(base64.b64decode(description.extras["vocabulary"]))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Translator(Predictor):
    """What `load` returns for a translation model.

    Its description's extras are `source_lang`, `target_lang`, the `vocabulary` in base64, and
    `max_length`: the tokens of the longest source that it was trained on.
    """

    reads: ClassVar[tuple[str | None, ...]] = ("translations",)
    metrics: ClassVar[tuple[str, ...]] = ("bleu",)

    mesh: Mesh = dataclasses.field(default_factory=meshes.create_mesh)

    @classmethod
    def create_model(cls, description: Description, dtype: Any) -> nn.Module:
        size = description.extras.get("vocab_size") or len(vocabulary_of(description))
        return find_model(description.model).create(description.options, dtype, vocab_size=size)

    @classmethod
    def from_stored(cls, stored: Stored, *others: Any, **changes: Any) -> Self:
        net = super().from_stored(stored, *others, **changes)
        if isinstance(net.mesh, AbstractMesh):  # Of a plan, whose devices are not there.
            return net
        on_all = meshes.place(jax.device_get(net.variables), meshes.replicated(net.mesh))
        return dataclasses.replace(net, variables=on_all)

    @property
    def languages(self) -> tuple[str, str]:
        """(source, target)"""
        return self.description.extras["source_lang"], self.description.extras["target_lang"]

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.description)

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        """The ids of each sentence, with the end token (3). A target is fed after a start (2)."""
        return self.vocabulary.encode(_as_list(sentences))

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
        vocabulary, most = self.vocabulary, self.description.extras["max_length"]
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
        vocabulary, most = self.vocabulary, self.model.max_positions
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

    def predictions(self, inputs: Any, *, beam: int = 4, alpha: float = 0.6) -> Iterator[Result]:
        """For each sentence: `text`, and its `translation`."""
        texts = _as_list(inputs)
        translations = self.translate(texts, beam=beam, alpha=alpha)
        for text, translation in zip(texts, translations, strict=True):
            yield dict(text=text, translation=translation)

    def lines(self, result: Result) -> Iterable[str]:
        return [result["translation"]]

    def evaluate(
        self,
        dataset: PathLike,
        *,
        split: str | None = None,
        beam: int = 4,
        alpha: float = 0.6,
        batch: int | None = None,
        tfds_data_dir: PathLike | None = None,
        include_seen: bool = False,
        columns: Mapping[str, str] | None = None,
        findings: Findings | None = None,
    ) -> Result:
        """Cased `bleu` and `chrf` (0 to 100), their signatures, `count`, `seen` and `decoding`."""
        description = self.description
        read = functools.partial(Corpus, dataset, *self.languages, tfds_data_dir)
        chosen = Columns.of_model(description.columns, columns, ROLES)
        corpus, memory = splits.open_for(description, dataset, chosen, read)
        name = split or _default_split(corpus)
        pairs, about = splits.for_evaluation(
            corpus, name, description, memory, include_seen=include_seen
        )
        log.info(
            f"Translating {len(pairs):,} sentences of {corpus.name}, split {about['split']!r}."
        )
        translations = self.translate(pairs.sources, beam=beam, alpha=alpha, batch=batch)
        if findings:
            scoring.add_sentences(findings, pairs.sources, pairs.targets, translations)
        decoding = dict(beam=beam, alpha=alpha if beam > 1 else 0.0, average=self.averaged)
        return {**scoring.score(translations, pairs.targets), **about, "decoding": decoding}

    def summary(self, result: Result) -> Iterable[str]:
        settings = ", ".join(f"{name} {value}" for name, value in result["decoding"].items())
        yield f"BLEU {result['bleu']:.2f}  {result['signature']}"
        yield f"chrF {result['chrf']:.2f}  {result['chrf_signature']}"
        yield f"{result['count']} sentences of {result['split']}; {settings}"

    def going_on(self) -> tuple[str, dict[str, Any]]:
        extras, most = self.description.extras, min(self.model.max_positions, 128)
        languages = {name: extras[name] for name in ("source_lang", "target_lang")}
        return "translate:transformer_small", languages | dict(max_length=most, label_smoothing=0.0)

    def program(self, beam: int = 4) -> Program:
        """The whole search: source ids [N, max_length] -> target ids, both padded with 0."""
        most, beam = self.description.extras["max_length"], checked("beam", beam, Count)
        limits = np.array([self._limit(length) for length in range(most + 1)], np.int32)

        def translate(variables: Variables, source: jax.Array) -> jax.Array:
            own = jnp.asarray(limits)[(source != PAD).sum(1)]
            settings: dict[str, Any] = dict(length=int(limits[-1]), beam=beam, alpha=0.6)
            return search.decode(self.model, variables, source, own, **settings).ids

        source = jax.ShapeDtypeStruct((stablehlo.any_batch(), most), np.int32)
        files = {"vocabulary.model": self.vocabulary.model}
        return Program(translate, (source,), dict(beam=beam, vocabulary="vocabulary.model"), files)

    def _facts(self) -> list[str]:
        return [" to ".join(self.languages)]

    def _limit(self, source_length: int) -> int:
        return min(source_length + max(_EXTRA_TOKENS, source_length), self.model.max_positions)

    def _search(
        self, sources: list[list[int]], beam: int, alpha: float, batch: int | None
    ) -> list[list[int]]:
        """Sorted by length, and padded to powers of two so that few shapes are compiled."""
        checked("beam", beam, Count)
        checked("alpha", alpha, Amount)
        hosts.check_same({"the sentences": hash(tuple(map(tuple, sources)))})
        if batch is None:
            batch = min(power_of_two(len(sources)), 32 * meshes.batch_shards(self.mesh))
        checked("batch", batch, Count)
        rows = meshes.even_batch(batch, self.mesh)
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
            decode = compiled_search(self.model, self.mesh, self._limit(width), beam, alpha)
            on_devices = meshes.place(arrays, meshes.batch_sharding(self.mesh))
            with jax.set_mesh(self.mesh):
                best = np.asarray(decode(self.variables, *on_devices).ids)
            for index, ids in zip(indices, best, strict=False):
                found[index] = ids[ids != PAD].tolist()
            stopping.check()
        return found


@functools.lru_cache(maxsize=32)
def compiled_search(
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


def _default_split(corpus: Corpus) -> str:
    names = corpus.splits
    tests = [name for name in names if "test" in name.lower()]
    choices = ["test"] if "test" in names else tests or (["val"] if "val" in names else names)
    if len(choices) > 1:
        raise UserError(f"{corpus.name} has the splits {a_few(choices, 10)}. Choose with --split.")
    return choices[0]
