"""Shows how far a long job is: as a bar on a terminal, and as plain lines in a log file."""

import logging
import sys
import time

from tqdm import tqdm

from vit_jax.core.log import log

LINE_SECONDS = 30.0
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n}/{total} [{elapsed}, {remaining} left{postfix}]"


class Progress:
    """A `minor` job shows only once it has taken a while, and leaves no last line behind."""

    def __init__(self, title: str, total: int, done: int = 0, *, minor: bool = False) -> None:
        self._title, self._total, self._first, self._minor = title, total, done, minor
        self._started = self._told = time.monotonic()
        self._has_bar = bool(total) and sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        self._bar = tqdm(
            desc=title,
            initial=done,
            total=total,
            bar_format=_BAR,
            dynamic_ncols=True,
            leave=not minor,
            delay=3 * minor,
            disable=not self._has_bar,
        )

    def reach(self, done: int, note: str = "") -> None:
        now = time.monotonic()
        if self._has_bar:
            self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(done - self._bar.n)
        elif now >= self._told + LINE_SECONDS or (done == self._total and not self._minor):
            self._told, spent = now, now - self._started
            left = spent * (self._total - done) / max(done - self._first, 1)
            times = f"{tqdm.format_interval(spent)}, {tqdm.format_interval(left)} left"
            log.info(f"{self._title}: {done:,} of {self._total:,} in {times}{note and ', '}{note}")

    def close(self) -> None:
        self._bar.close()
