"""From logits to the likeliest answers. In NumPy, since jax would first compile five programs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vit_jax.core.fields import Count, checked


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


def softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(np.float32) - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def likeliest(
    chances: np.ndarray, count: int, key: str, names: Sequence[str]
) -> list[dict[str, Any]]:
    best = np.argsort(-chances, kind="stable")[: checked("top_k", count, Count)].tolist()
    return [{"index": n, key: names[n], "probability": float(chances[n])} for n in best]


def answer_lines(result: Mapping[str, Any]) -> list[str]:
    """A prediction's `value`, or its `top` classes."""
    if "value" in result:
        return ["  " + " ".join(f"{value:.4g}" for value in np.ravel(result["value"]))]
    return [f"  {each['probability']:6.1%}  {each['label']}" for each in result.get("top", ())]
