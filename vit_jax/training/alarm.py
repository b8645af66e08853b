"""Tells all hosts, at the same step, that so much time has passed."""

import time

import jax

from vit_jax.runtime import hosts

_SECONDS_BETWEEN_LOOKS = 15  # On several hosts, where each look is a message to all.


class Alarm:
    """It goes by host 0's clock. With 0 `seconds` it never rings."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._since = self._last_look = time.monotonic()
        self._steps = self._steps_left = 1  # From one look to the next.

    def restart(self) -> None:
        self._since = time.monotonic()

    def rings(self) -> bool:
        """All hosts must call it once after each step."""
        self._steps_left -= 1
        if self._steps_left or not self._seconds:
            return False
        is_due, self._steps = hosts.on_leader(self._look)
        self._steps_left = self._steps
        return is_due

    def _look(self) -> tuple[bool, int]:
        """Whether the time is up before the next look, and the steps until then."""
        now = time.monotonic()
        pace, self._last_look = (now - self._last_look) / self._steps, now
        # The first steps are only queued, and seem to take no time, so the gap grows by degrees.
        is_soon = 2 * self._steps * pace < _SECONDS_BETWEEN_LOOKS and jax.process_count() > 1
        steps = 2 * self._steps if is_soon else max(self._steps // 2, 1)
        return now + steps * pace - self._since >= self._seconds, steps
