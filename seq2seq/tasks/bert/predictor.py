"""A BERT with its weights and vocabulary: it fills in blanks, or classifies."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from seq2seq.models.bert.extras import BertExtras
from seq2seq.tasks.bert.evaluating import evaluator_for
from vit_jax.core.errors import UserError, a_few
from vit_jax.core.log import log
from vit_jax.core.tokens import power_of_two
from vit_jax.core.trees import Variables
from vit_jax.data.text.wordpiece import MASK
from vit_jax.io.files import PathLike
from vit_jax.models.common.registry import find_model
from vit_jax.runtime.compiling import jit_forward
from vit_jax.tasks.common.chances import answer_lines, likeliest, softmax
from vit_jax.tasks.common.findings import Findings
from vit_jax.tasks.common.predictor import Predictor, Program, Result
from vit_jax.weights.description import Arrays, Description

Text = str | Sequence[str]  # One, or a pair.

_BATCH, _SHORTEST_SHAPE = 32, 16


class TextEncoder(Predictor):
    """What `load` returns for a BERT. Call it as `net(**net.encode(texts))` for the logits."""

    reads = ("token states",)
    metrics = ("accuracy", "spearman", "mask_accuracy")

    @classmethod
    def create_model(cls, description: Description, dtype: Any) -> nn.Module:
        text = BertExtras.of(description)
        classes = text.targets.outputs if text.targets else 0
        sizes = dict(vocab_size=text.vocab_size, num_classes=classes)
        return find_model(description.model).create(description.options, dtype, **sizes)

    @property
    def labels(self) -> list[str]:
        """The name of each class. There are none for regression, or without fine-tuning."""
        return list(targets.classes) if (targets := self._text.targets) else []

    def encode(self, texts: Iterable[Text]) -> dict[str, np.ndarray]:
        """`ids` and `segments` [N, T], padded to the longest. A "[MASK]" becomes that token."""
        encoded = self._tokenise(texts, masks=True)
        return self._pack(encoded, min(max(map(self._length, encoded), default=2), self._most))

    def __call__(self, ids: Any, segments: Any = None, positions: Any = None) -> Any:
        """See `create_model`."""
        return super().__call__(ids, segments, positions)

    def fill(self, texts: Iterable[Text], top_k: int = 5) -> list[list[list[dict[str, Any]]]]:
        """For each text, for each "[MASK]": the likeliest `index`, `token` and `probability`."""
        self._require_token_head()
        vocabulary, encoded = self._text.vocabulary, self._tokenise(texts, masks=True)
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
                filled[n] = [
                    likeliest(x, top_k, "token", vocabulary.pieces) for x in each[: counts[n]]
                ]
        return filled

    def classify(self, texts: Iterable[Text], top_k: int = 5) -> list[Any]:
        """For each text or pair the likeliest `index`, `label` and `probability`, or its number."""
        if not (targets := self._text.targets):
            raise UserError("This BERT has no classes. Fine-tune it with --config=bert:classify.")
        encoded = self._tokenise(texts, masks=False)
        is_paired = self._text.reading.get("is_paired")
        if is_paired is not None and any(len(each) != 1 + is_paired for each in encoded):
            raise UserError(f"This model takes {'pairs of' if is_paired else 'single'} texts.")
        logits = np.zeros((len(encoded), targets.outputs), np.float32)
        for rows, batch in self._batches(encoded):
            logits[rows] = np.asarray(self(**batch))[: len(rows)]
        if not targets.classes:
            return (logits[:, 0].astype(float) * targets.deviation + targets.mean).tolist()
        return [likeliest(row, top_k, "label", targets.classes) for row in softmax(logits)]

    def predictions(self, inputs: Any, *, top_k: int = 5, pairs: bool = False) -> Iterator[Result]:
        """For each: `text`, and `top`, `value` or `masks`. `pairs` takes two texts at a time."""
        texts = inputs if isinstance(inputs, str) else list(inputs)
        pairs = pairs or bool(self._text.reading.get("is_paired"))
        if pairs and all(isinstance(x, str) for x in texts):
            if len(texts) % 2:
                raise UserError(f"Pairs need an even number of texts, not {len(texts)}.")
            texts = list(zip(texts[::2], texts[1::2], strict=True))
        key = "masks" if not self._text.targets else "top" if self.labels else "value"
        answers = (self.fill if key == "masks" else self.classify)(texts, top_k)
        return ({"text": text, key: answer} for text, answer in zip(texts, answers, strict=True))

    def embeddings(self, inputs: Any) -> Iterator[tuple[str | None, np.ndarray]]:
        """For each text, the mean of the last block's states over its tokens."""
        texts = inputs if isinstance(inputs, str) else list(inputs)
        if not (encoded := self._tokenise(texts, masks=False)):
            raise UserError("There is no text to embed.")
        vectors = np.zeros((len(encoded), self.model.width), np.float32)
        for rows, batch in self._batches(encoded):
            states = np.asarray(
                self._states(self.variables, batch["ids"], batch["segments"]), np.float32
            )
            is_real = (batch["ids"] != self.model.pad_id)[..., None]
            vectors[rows] = states.mean(1, where=is_real)[: len(rows)]
        names = (text if isinstance(text, str) else " | ".join(text) for text in texts)
        return zip(names, vectors, strict=True)

    def lines(self, result: Result) -> Iterable[str]:
        yield result["text"] if isinstance(result["text"], str) else " | ".join(result["text"])
        yield from answer_lines(result)
        for top in result.get("masks", ()):
            yield "  " + ", ".join(f"{each['token']} {each['probability']:.1%}" for each in top)

    def evaluate(
        self,
        dataset: PathLike,
        *,
        split: str | None = None,
        batch: int | None = None,
        tfds_data_dir: PathLike | None = None,
        include_seen: bool = False,
        columns: Mapping[str, str] | None = None,
        findings: Findings | None = None,
    ) -> Result:
        """If it is fine-tuned, its kind's scores and its `metric`; otherwise pretraining's."""
        if not self._text.targets:
            self._require_token_head()
        given = dataset, split, batch, tfds_data_dir, include_seen, columns, findings
        evaluator, more = evaluator_for(self.model, self.description, *given)
        result = self.score(evaluator)
        if "next_head" in self._untrained:
            del result["next_loss"], result["next_accuracy"]
        return {**result, **more}

    def going_on(self) -> tuple[str, dict[str, Any]]:
        own = ("text_columns", "label_column")
        fields = {name: x for name, x in self._text.reading.items() if name in own}
        return "bert:classify", fields | dict(max_length=self._most, length_buckets=2)

    def arrays(self) -> Arrays:
        """A head that loading had to start afresh must not pass for a trained one."""
        return {name: x for name, x in super().arrays().items() if name not in self.fresh}

    def program(self) -> Program:
        """`ids` and `segments` [N, T] -> logits of classes or tokens, or a regression's value."""
        if not (targets := self._text.targets) and "token_head" in self._untrained:
            raise UserError("This BERT has no trained head, so its program would give noise.")

        def forward(variables: Variables, ids: jax.Array, segments: jax.Array) -> jax.Array:
            output: Any = self.model.apply(variables, ids, segments)
            return output * targets.deviation + targets.mean if targets else output[0]

        shape = jax.export.symbolic_shape("batch, tokens", constraints=[f"tokens <= {self._most}"])
        files = {"tokenizer.json": self._text.vocabulary.self_contained()}
        inputs = (jax.ShapeDtypeStruct(shape, np.int32),) * 2
        return Program(forward, inputs, {"vocabulary": "tokenizer.json"}, files)

    def _facts(self) -> list[str]:
        head = f"{len(self.labels)} classes" if self.labels else "regression"
        return [head if self._text.targets else "pretraining heads"]

    @functools.cached_property
    def _states(self) -> Any:
        return jit_forward(functools.partial(self.model.apply, method="encode"))

    @functools.cached_property
    def _text(self) -> BertExtras:
        return BertExtras.of(self.description)

    @property
    def _untrained(self) -> set[str]:
        return {name.split("/")[1] for name in self.fresh}

    def _require_token_head(self) -> None:
        if self._text.targets or "token_head" in self._untrained:
            raise UserError(f"This BERT has no trained head for {MASK}. Take a pretrained one.")

    @property
    def _most(self) -> int:
        return self._text.max_length

    def _tokenise(self, texts: Iterable[Text], *, masks: bool) -> list[list[list[int]]]:
        if isinstance(texts, str):
            raise UserError("Give a list of texts, not one string.")
        vocabulary = self._text.vocabulary

        def ids_of(text: str) -> list[int]:
            # For RoBERTa, the space before a mask is a part of the hidden word.
            parts = vocabulary.encode(re.split(rf"\s*{re.escape(MASK)}", text) if masks else [text])
            return [each for part in parts for each in (vocabulary.mask, *part)][1:]

        encoded = []
        for text in texts:
            sides: Any = text if isinstance(text, tuple | list) else [text]
            if not (0 < len(sides) < 3 and all(isinstance(side, str) for side in sides)):
                raise UserError(f"Each text is a string or a pair of them, not {text!r:.80}.")
            encoded.append([ids_of(side) for side in sides])
        if long := [n for n, each in enumerate(encoded, 1) if self._length(each) > self._most]:
            log.warning(f"Truncated {len(long):,} to {self._most} tokens: text {a_few(long)}.")
        return encoded

    def _length(self, sides: Sequence[Sequence[int]]) -> int:
        return self._text.vocabulary.framing(len(sides)) + sum(map(len, sides))

    def _pack(self, encoded: Sequence[Any], length: int) -> dict[str, np.ndarray]:
        rows = [self._text.vocabulary.pack(each, length) for each in encoded]
        return {
            name: np.array([row[name] for row in rows], np.int32).reshape(-1, length)
            for name in ("ids", "segments")
        }

    def _batches(self, encoded: Sequence[Any]) -> Iterator[tuple[list[int], dict[str, np.ndarray]]]:
        """By length, and in sizes that are powers of two, so that few shapes are compiled."""
        order = sorted(range(len(encoded)), key=lambda index: self._length(encoded[index]))
        size = min(_BATCH, power_of_two(len(order)))
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            length = max(power_of_two(self._length(encoded[rows[-1]])), _SHORTEST_SHAPE)
            filled_up = [encoded[n] for n in rows + rows[-1:] * (size - len(rows))]
            yield rows, self._pack(filled_up, min(length, self._most))
