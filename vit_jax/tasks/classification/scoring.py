"""Scores a classifier, the same way during training and for `evaluate`."""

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


def evaluator(
    model: nn.Module, description: Description, examples: Examples, batch: int, loss: str
) -> Evaluator:
    """The examples' labels are indices into the model's classes. A row holds all views of one."""
    preprocessing = description.preprocessing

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
        return {
            losses.top_metric(description.multi_label): right,
            "loss": losses.LOSSES[loss](logits, losses.as_targets(labels, logits.shape[-1])),
            **({"logits": logits, "labels": labels} if description.multi_label else {}),
        }

    kind = _MultiLabel if description.multi_label else Evaluator
    return kind(examples, transform, measure, batch=batch)


class _MultiLabel(Collector):
    def __call__(self, variables: Variables, mesh: Mesh) -> dict[str, float]:
        rows = self.rows(variables, mesh)
        logits, labels, _ = map(rows.pop, ("logits", "labels", "index"))
        means = {name: float(values.mean(dtype=np.float64)) for name, values in rows.items()}
        means |= counts(len(labels), len(self._source))
        return {"map": mean_average_precision(logits, labels), **means}


def mean_average_precision(scores: np.ndarray, labels: np.ndarray) -> float:
    """Of [N, classes] each, over the classes that some example has. Not interpolated."""
    from sklearn.metrics import average_precision_score

    present = np.flatnonzero(labels.any(0))
    if not (len(present) and np.isfinite(scores).all()):
        return np.nan
    return float(np.mean([average_precision_score(labels[:, c], scores[:, c]) for c in present]))
