"""Puts SIGTERM and Ctrl-C off until a point at which all hosts can save together."""

import contextlib
import itertools
import os
import signal
import threading
from collections.abc import Iterator

import jax
from jax.experimental import multihost_utils

_received: list[int] = []
_points = itertools.count(1)


class Stopped(BaseException):
    pass


class Interrupted(Stopped, KeyboardInterrupt):
    pass


class Terminated(Stopped, SystemExit):
    def __init__(self) -> None:
        super().__init__()
        self.code = 128 + signal.SIGTERM


@contextlib.contextmanager
def deferring_signals() -> Iterator[None]:
    """Within it a signal takes effect in `check`. A second Ctrl-C does at once."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # On several hosts, jax.distributed's own handler takes SIGTERM and tells all of them.
    alone = jax.process_count() == 1

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in _received:
            raise KeyboardInterrupt
        _received.append(number)
        if not alone:
            os.kill(os.getpid(), signal.SIGTERM)

    numbers = (signal.SIGINT, signal.SIGTERM) if alone else (signal.SIGINT,)
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
        if alone:
            check()  # A signal during the last save must still end the program.
    finally:
        _received.clear()
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def check() -> None:
    """Raises `Stopped` if it is due, at the same call on all hosts. All must call it as often."""
    if jax.process_count() > 1:
        due = multihost_utils.reached_preemption_sync_point(next(_points))
    else:
        due = bool(_received)
    if due:
        raise Interrupted if signal.SIGINT in _received else Terminated
