"""Logistic regression on fixed features, with its penalty chosen by cross-validation."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

# On the sum of the squared weights, against the summed loss, for features of mean square length 1.
# From the strongest down, so that each fit starts from the one before.
PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
_FOLDS = 5
_ENOUGH_HELD_OUT = 2_000  # Further folds would hardly change the choice.
_MOST_ITERATIONS = 200
_CHUNK_VALUES = 2**24  # Of logits at a time, which bounds the memory for many classes.


class Linear(NamedTuple):
    """`kernel` [D, classes] and `bias` [classes]."""

    kernel: np.ndarray
    bias: np.ndarray

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias


class Criterion(NamedTuple):
    """The cross-entropy under a softmax or a sigmoid, to targets smoothed as in `losses`."""

    sigmoid: bool = False
    smoothing: float = 0.0

    def __call__(self, logits: np.ndarray, labels: np.ndarray) -> tuple[float, np.ndarray]:
        """The summed loss, and its gradient by the logits."""
        classes = logits.shape[1]
        flags = labels if labels.ndim == 2 else labels[:, None] == np.arange(classes)
        spread = self.smoothing / (2 if labels.ndim == 2 else classes)
        targets = np.where(flags, np.float32(1 - self.smoothing + spread), np.float32(spread))
        if self.sigmoid:
            losses = np.logaddexp(0, logits) - targets * logits
            return losses.sum(dtype=np.float64), special.expit(logits) - targets
        log_chances = special.log_softmax(logits, 1)
        return -(targets * log_chances).sum(dtype=np.float64), np.exp(log_chances) - targets


class Fit(NamedTuple):
    """`accuracy` is the share of right top classes in cross-validation."""

    head: Linear
    accuracy: float


def fit(features: np.ndarray, labels: np.ndarray, classes: int, criterion: Criterion) -> Fit:
    """Of features [N, D], and labels that are indices [N] or flags [N, classes].

    The features are centred and share one scale. A scale for each would give a feature that hardly
    varies a huge weight, which would blow up as soon as fine-tuning moves it.
    """
    centre = features.mean(0)
    scale = np.sqrt(np.square(features - centre).sum(1).mean()) or 1
    scaled = ((features - centre) / scale).astype(np.float32)
    penalty, accuracy = _cross_validate(scaled, labels, classes, criterion)
    head = solve(scaled, labels, _zeros(scaled, classes), penalty, criterion)
    kernel = (head.kernel / scale).astype(np.float32)
    return Fit(Linear(kernel, (head.bias - centre @ kernel).astype(np.float32)), accuracy)


def solve(
    features: np.ndarray, labels: np.ndarray, start: Linear, penalty: float, criterion: Criterion
) -> Linear:
    """Minimises the summed cross-entropy plus `penalty` / 2 times the kernel's squared length."""

    def unpack(flat: np.ndarray) -> Linear:
        rows = flat.astype(np.float32).reshape(-1, len(start.bias))
        return Linear(rows[:-1], rows[-1])

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        head = unpack(flat)
        total = penalty / 2 * np.square(head.kernel, dtype=np.float64).sum()
        slope = np.vstack([penalty * head.kernel, np.zeros_like(head.bias)]).astype(np.float64)
        for rows in _chunks(len(labels), len(head.bias)):
            loss, errors = criterion(head(features[rows]), labels[rows])
            total += loss
            slope[:-1] += features[rows].T @ errors
            slope[-1] += errors.sum(0)
        return total / len(labels), slope.ravel() / len(labels)

    options = dict(maxiter=_MOST_ITERATIONS, ftol=1e-7, gtol=1e-6)
    first = np.vstack(start).ravel().astype(np.float64)
    found = optimize.minimize(objective, first, jac=True, method="L-BFGS-B", options=options)
    return unpack(found.x)


def count_right(head: Linear, features: np.ndarray, labels: np.ndarray) -> int:
    """The examples whose highest logit is that of a label."""
    chunks = _chunks(len(labels), len(head.bias))
    top = np.concatenate([head(features[rows]).argmax(1) for rows in chunks])
    return int((top == labels if labels.ndim == 1 else labels[np.arange(len(top)), top]).sum())


def _cross_validate(
    features: np.ndarray, labels: np.ndarray, classes: int, criterion: Criterion
) -> tuple[float, float]:
    """The penalty with the least held-out loss, and its accuracy."""
    folds = _folds(labels)
    used = [fold for fold in range(_FOLDS) if 0 < (folds == fold).sum() < len(folds)]
    used = used[: -(-_ENOUGH_HELD_OUT * _FOLDS // len(folds))]
    if not used:  # One example a class: nothing can be held out.
        return PENALTIES[len(PENALTIES) // 2], 0.0
    parts = [(features[folds != fold], labels[folds != fold]) for fold in used]
    held = [(features[folds == fold], labels[folds == fold]) for fold in used]
    heads, tried = [_zeros(features, classes)] * len(used), list[tuple[float, float, float]]()
    for penalty in PENALTIES:
        heads = [solve(*x, h, penalty, criterion) for x, h in zip(parts, heads, strict=True)]
        scored = [(head, *rows) for head, rows in zip(heads, held, strict=True)]
        loss = sum(criterion(head(x), y)[0] for head, x, y in scored)
        right = sum(count_right(*each) for each in scored)
        tried.append((loss, penalty, right / sum(len(y) for _, y in held)))
        if loss > min(tried)[0]:
            break
    return min(tried)[1:]


def _folds(labels: np.ndarray) -> np.ndarray:
    """Each example's fold, spread evenly within its class; -1 for the only one of a class."""
    strata = labels if labels.ndim == 1 else labels.argmax(1)
    order = np.random.RandomState(0).permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    folds = np.empty(len(strata), int)
    folds[order] = np.arange(len(strata)) % _FOLDS
    return np.where(np.bincount(strata)[strata] > 1, folds, -1)


def _zeros(features: np.ndarray, classes: int) -> Linear:
    return Linear(np.zeros((features.shape[1], classes), np.float32), np.zeros(classes, np.float32))


def _chunks(count: int, classes: int) -> list[slice]:
    size = max(_CHUNK_VALUES // classes, 1)
    return [slice(start, start + size) for start in range(0, count, size)]
