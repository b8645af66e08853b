"""Scores a classifier, the same way during training and for `evaluate`."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from vit_jax.core.trees import Variables
from vit_jax.data.dataset import Examples
from vit_jax.data.loader import Batch
from vit_jax.tasks.common import losses
from vit_jax.training.evaluation import Collector, Evaluator, counts
from vit_jax.weights.description import Description

Rows = dict[str, np.ndarray]


def evaluator(
    model: nn.Module,
    description: Description,
    examples: Examples,
    batch: int,
    loss: str,
    each: Callable[[Rows], None] | None = None,
) -> Evaluator:
    """The examples' labels are indices into the model's classes. A row holds all views of one.

    `each` is given every example's `index` and `labels`, and its `guess` and `confidence`, or with
    several labels its `logits`.
    """
    preprocessing = description.preprocessing
    scores = losses.top_metric(description.multi_label), "loss"

    def transform(example: tuple[Any, Any]) -> Batch:
        label = losses.as_row(example[1], description)
        return {"input": preprocessing.every_view(example[0]), "label": label}

    def measure(variables: Variables, batch: Batch) -> dict[str, jax.Array]:
        def forward(view: Any) -> jax.Array:
            return jnp.float32(model.apply(variables, preprocessing.normalize(view), train=False))

        views, labels = jax.tree.map(lambda x: x.swapaxes(0, 1), batch["input"]), batch["label"]
        if len(jax.tree.leaves(views)[0]) == 1:
            logits = forward(jax.tree.map(lambda x: x[0], views))
        else:
            logits = jax.lax.map(forward, views).mean(0)
        right = losses.top_is_right(logits, labels) & ~jnp.isnan(logits).any(-1)
        targets = losses.as_targets(labels, logits.shape[-1])
        values = dict(zip(scores, (right, losses.LOSSES[loss](logits, targets)), strict=True))
        if description.multi_label:
            return values | dict(logits=logits, labels=labels)
        if each:
            confidence = jax.nn.softmax(logits).max(-1)
            return values | dict(guess=logits.argmax(-1), confidence=confidence, labels=labels)
        return values

    def summarise(rows: Rows) -> dict[str, float]:
        if each:
            each(rows)
        means = {name: float(rows[name].mean(dtype=np.float64)) for name in scores}
        if description.multi_label:
            means = {"map": mean_average_precision(rows["logits"], rows["labels"]), **means}
        return means | counts(len(rows["index"]), len(examples))

    if not (description.multi_label or each):
        return Evaluator(examples, transform, measure, batch=batch)
    return _ByRows(summarise, examples, transform, measure, batch=batch)


class _ByRows(Collector):
    def __init__(self, summarise: Callable[[Rows], dict[str, float]], *others: Any, batch: int):
        super().__init__(*others, batch=batch)
        self._summarise = summarise

    def __call__(self, variables: Variables, mesh: Mesh) -> dict[str, float]:
        return self._summarise(self.rows(variables, mesh))


def mean_average_precision(scores: np.ndarray, labels: np.ndarray) -> float:
    """Of [N, classes] each, over the classes that some example has. Not interpolated."""
    from sklearn.metrics import average_precision_score

    present = np.flatnonzero(labels.any(0))
    if not (len(present) and np.isfinite(scores).all()):
        return np.nan
    return float(np.mean([average_precision_score(labels[:, c], scores[:, c]) for c in present]))
