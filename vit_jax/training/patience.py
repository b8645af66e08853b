"""Tells when evaluation has stopped improving."""

import math
from collections.abc import Iterable


class Patience:
    """`scores` are those of the evaluations so far. With a `limit` of None it is never spent."""

    def __init__(self, limit: int | None, scores: Iterable[float]) -> None:
        self._limit, self._best, self._waited = limit, -math.inf, 0
        for score in scores:
            self.note(score)

    def note(self, score: float) -> None:
        if score > self._best:
            self._best, self._waited = score, 0
        elif not math.isnan(score):
            self._waited += 1

    @property
    def is_spent(self) -> bool:
        return self._limit is not None and self._waited >= self._limit

    def explanation(self, step: int) -> str:
        return (
            f"The run has ended early, at step {step}: its last {self._waited} evaluation(s) "
            "brought no better score. To go on, raise patience or set it to None."
        )
