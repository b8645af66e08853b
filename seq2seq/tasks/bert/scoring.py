"""Scores a BERT, the same way during training and for `evaluate`."""

import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from seq2seq.data.masking import MaskedPairs
from seq2seq.data.rows import Rows
from seq2seq.data.targets import Targets
from vit_jax.core.trees import Variables
from vit_jax.data.loader import Batch
from vit_jax.training.evaluation import Collector, Evaluator
from vit_jax.training.metrics import Mean

CLASS_METRICS, REGRESSION_METRICS = ("accuracy", "f1", "matthews"), ("spearman", "pearson")
_GLUE_METRICS = dict(cola="matthews", mrpc="f1", qqp="f1")  # The others have their kind's first.

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def metric_of(dataset: str, targets: Targets) -> str:
    """GLUE's, if the data set's name or one of its last folders is that of a task."""
    if not targets.classes:
        return REGRESSION_METRICS[0]
    parts = re.split(r"[/:]", dataset.lower().rstrip("/"))[-2:]
    return next((_GLUE_METRICS[each] for each in parts if each in _GLUE_METRICS), CLASS_METRICS[0])


def pretraining_means(logits: tuple[Array, Array], batch: Batch, mask_id: int) -> dict[str, Mean]:
    """Totals and weights [N]. `mask_loss` counts only the tokens that were shown as [MASK]."""
    (tokens, sequel), chosen, targets = logits, batch["chosen"], batch["targets"]
    losses, is_random = cross_entropy(tokens, targets), batch["is_random"]
    hidden = chosen & (jnp.take_along_axis(batch["ids"], batch["positions"], 1) == mask_id)
    ones = jnp.ones(len(chosen))
    return {
        "token_loss": Mean((losses * chosen).sum(1), chosen.sum(1)),
        "mask_loss": Mean((losses * hidden).sum(1), hidden.sum(1)),
        "mask_accuracy": Mean(((tokens.argmax(-1) == targets) & hidden).sum(1), hidden.sum(1)),
        "next_loss": Mean(cross_entropy(sequel, is_random), ones),
        "next_accuracy": Mean(sequel.argmax(-1) == is_random, ones),
    }


def pretraining_evaluator(model: nn.Module, pairs: MaskedPairs, batch: int) -> Evaluator:
    def measure(variables: Variables, batch: Batch) -> dict[str, Mean]:
        logits: Any = model.apply(variables, batch["ids"], batch["segments"], batch["positions"])
        return pretraining_means(logits, batch, pairs.vocabulary.mask)

    return Evaluator(pairs, pairs.fixed, measure, batch=batch)


def label_losses(logits: Array, labels: Array) -> Array:
    """[N]: cross-entropy, or for a single output the squared error."""
    return cross_entropy(logits, labels) if logits.shape[1] > 1 else (logits[:, 0] - labels) ** 2


def label_evaluator(
    model: nn.Module, rows: Rows, batch: int, each: Callable[[np.ndarray], None] | None = None
) -> Callable[[Variables, Mesh], dict[str, float]]:
    """`each` is given the logits of all rows, in their order."""

    def measure(variables: Variables, batch: Batch) -> dict[str, Array]:
        logits: Any = model.apply(variables, batch["ids"], batch["segments"])
        labels = batch["label"]
        return dict(logits=logits, label=labels, loss=label_losses(logits, labels))

    octaves = np.ceil(np.log2(rows.lengths[:, 0].clip(32)))
    groups = [rows.take(octaves == octave) for octave in np.unique(octaves)]
    collectors = [Collector(group, dict, measure, batch=batch) for group in groups]

    def evaluate(variables: Variables, mesh: Mesh) -> dict[str, float]:
        parts = [collector.rows(variables, mesh) for collector in collectors]
        found = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if each:
            each(found["logits"][octaves.argsort(kind="stable").argsort()])
        counts = dict(count=len(rows), truncated=rows.truncated)
        loss = float(found["loss"].mean(dtype=np.float64))
        return {**scores(found["logits"], found["label"]), "loss": loss, **counts}

    return evaluate


def scores(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """F1 is the second class's of two, and else the mean over the classes."""
    from scipy import stats
    from sklearn.metrics import f1_score, matthews_corrcoef

    classes = logits.shape[1]
    if not np.isfinite(logits).all():
        return dict.fromkeys(CLASS_METRICS if classes > 1 else REGRESSION_METRICS, math.nan)
    if classes == 1:
        if not (np.ptp(logits) and np.ptp(labels)):  # Nothing correlates with a constant.
            return dict.fromkeys(REGRESSION_METRICS, 0.0)
        pair = logits[:, 0].astype(float), labels.astype(float)
        return dict(
            spearman=float(stats.spearmanr(*pair)[0]), pearson=float(np.corrcoef(*pair)[0, 1])
        )
    guesses, average = logits.argmax(1), "binary" if classes == 2 else "macro"
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of a single class.
        return dict(
            accuracy=float(np.mean(guesses == labels)),
            f1=float(f1_score(labels, guesses, average=average, zero_division=0)),
            matthews=float(matthews_corrcoef(labels, guesses)),
        )
