"""Model soups (Wortsman et al., 2022): the mean of the weights of fine-tunings of one model."""

import dataclasses
import fnmatch
import functools
import math
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from vit_jax.api.loading import evaluate
from vit_jax.core.errors import UserError, a_few
from vit_jax.core.trees import replace_leaves
from vit_jax.data.memory import Memory
from vit_jax.io.files import PathLike, any_path
from vit_jax.io.publishing import check_free, publish
from vit_jax.models.common.inheriting import computing_options
from vit_jax.models.formats.sources import read_source
from vit_jax.tasks.common.predictor import Predictor, find_predictor
from vit_jax.weights import native
from vit_jax.weights.description import HEAD, Arrays, Description, Stored

_LEAST_COSINE = 0.25  # Fine-tunings of one model have nearly 1, and unrelated runs nearly 0.


def soup(
    sources: Sequence[PathLike],
    out: PathLike,
    *,
    greedy: bool = False,
    dataset: PathLike | None = None,
    split: str | None = None,
    tfds_data_dir: PathLike | None = None,
) -> dict[str, Any]:
    """Writes the mean of `sources` to the new folder `out`, which `load` reads.

    Gives `out` and the `ingredients`, each with its `source` and whether it is `kept`. With a
    `dataset`, these and the soup have a `score` too, in the `metric` on the `split`.

    Args:
      sources: two or more, alike in architecture, classes and preprocessing.
      out: must not exist, or be empty.
      greedy: from the best down, keep each source that does not lower the soup's score.
      dataset: to score on.
      split: by default "val", or the holdout of data that came unsplit.
      tfds_data_dir: where TFDS keeps its data sets.
    """
    if isinstance(sources, str | os.PathLike) or len(sources) < 2:
        raise UserError("A soup needs at least two sources.")
    if dataset is None and (greedy or split):
        raise UserError("To score the ingredients, add --dataset=DATASET.")
    check_free(folder := any_path(out))
    first = read_source(sources[0])
    predictor = find_predictor(first.description)
    # All are checked before any is scored. Only the first, one more and the sum are in memory.
    others = [_check_alike(first, read_source(x), predictor.may_differ) for x in sources[1:]]
    description = _with_their_past(first.description, others)
    net = predictor.from_stored(dataclasses.replace(first, description=description))
    names = net.arrays().keys()

    def read(source: str) -> Arrays:
        return {name: x for name, x in read_source(source).arrays.items() if name in names}

    pot, result = _Pot(), dict[str, Any](out=str(folder))
    rows: list[dict[str, Any]] = [dict(source=os.fspath(each), kept=True) for each in sources]
    if dataset is not None:
        split = split or net.validation_split(dataset, tfds_data_dir)
        score = _Score(net, dataset, dict(split=split, tfds_data_dir=tfds_data_dir))
        for row in rows:
            row["score"] = score(read(row["source"]))
    best = -math.inf
    for row in sorted(rows, key=lambda row: -row["score"]) if greedy else rows:
        fuller = pot.adding(read(row["source"]))
        if greedy:
            reached = score(fuller.mean()) if pot.count else row["score"]
            row["kept"], best = reached >= best, max(reached, best)
        pot = fuller if row["kept"] else pot
    if dataset is not None:
        total = best if greedy else score(pot.mean())
        result |= dict(split=split, metric=score.metric, score=total)
    kept = [row["source"] for row in rows if row["kept"]]
    publish(folder, native.pack(net.description.to_json(), pot.mean(), soup=kept))
    return result | {"ingredients": rows}


@dataclasses.dataclass(frozen=True)
class _Pot:
    total: Arrays = dataclasses.field(default_factory=dict)
    count: int = 0

    def adding(self, arrays: Arrays) -> "_Pot":
        total = {name: self.total.get(name, 0) + x.astype(np.float64) for name, x in arrays.items()}
        return _Pot(total, self.count + 1)

    def mean(self) -> Arrays:
        return {name: np.asarray(x / self.count, np.float32) for name, x in self.total.items()}


@dataclasses.dataclass
class _Score:
    net: Predictor
    dataset: PathLike
    options: dict[str, Any]
    metric: str | None = None

    def __call__(self, arrays: Arrays) -> float:
        net = dataclasses.replace(self.net, variables=replace_leaves(self.net.variables, arrays))
        result = evaluate(net, self.dataset, **self.options)
        self.metric = next((name for name in net.metrics if name in result), None)
        if not self.metric:
            raise UserError(f"{type(net).__name__} names none of its `metrics` to choose by.")
        return float(np.nan_to_num(result[self.metric]))


def _with_their_past(first: Description, others: Sequence[Description]) -> Description:
    """A soup was trained on whatever one of its sources was."""
    every = [first, *others]
    memories = [each.memory or Memory(is_partial=True) for each in every]
    is_same = len({each.data_fingerprint for each in every}) == 1
    return dataclasses.replace(
        first,
        data_fingerprint=first.data_fingerprint if is_same else None,
        memory=functools.reduce(operator.or_, memories) if any(x.memory for x in every) else None,
        kept_a_holdout=all(each.kept_a_holdout for each in every),
    )


def _check_alike(first: Stored, other: Stored, may_differ: Sequence[str]) -> Description:
    """Gives that of `other`."""
    ours, theirs = _facts(first), _facts(other)
    if unlike := [
        name
        for name in ours | theirs
        if ours.get(name) != theirs.get(name) and not name.startswith((*may_differ,))
    ]:
        told = (f"{name} ({ours.get(name)!s:.40} and {theirs.get(name)!s:.40})" for name in unlike)
        raise UserError(
            f"{first.source} and {other.source} cannot be averaged. "
            f"They differ in {a_few(told, 2)}."
        )
    for each in (first, other):
        if not all(np.isfinite(array).all() for array in each.arrays.values()):
            raise UserError(f"{each.source} holds weights that are not finite.")
    names = fnmatch.filter(first.arrays, "params/*/kernel")
    names = [name for name in names if not name.startswith(HEAD)]

    def product(a: Stored, b: Stored) -> float:
        return sum(float(np.vdot(a.arrays[name], b.arrays[name])) for name in names)

    lengths = math.sqrt(product(first, first) * product(other, other))
    if product(first, other) < _LEAST_COSINE * lengths:
        raise UserError(
            f"The weights of {first.source} and {other.source} have little in common. A soup works "
            "only for runs that started from the same weights."
        )
    return other.description


def _facts(stored: Stored) -> dict[str, Any]:
    description = stored.description
    facts = dict(
        model=description.model, **computing_options(description), classes=description.num_classes
    )
    facts |= dict(multi_label=description.multi_label, regression=description.regression)
    facts |= flatten_dict(
        (description.to_json()["preprocessing"] or {}) | {**description.extras}, sep="."
    )
    facts |= {f"class {index}": label for index, label in enumerate(description.labels or ())}
    return facts | {k: v.shape for k, v in stored.arrays.items() if k.startswith("params/")}
