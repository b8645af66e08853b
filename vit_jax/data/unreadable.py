"""What becomes of an example that cannot be read. A run goes on; anything else stops."""

import contextlib
import contextvars
import dataclasses
import logging
import threading
from collections.abc import Iterator

from vit_jax.core.errors import PASSING_CODES, UserError
from vit_jax.core.log import log
from vit_jax.io import cloud
from vit_jax.runtime import hosts


@dataclasses.dataclass
class Tolerance:
    """
    Attributes:
      share: of a source's examples that may be unreadable. Unless it is 0, one always may.
      replaced: for each training example that was, the first step that wanted it.
    """

    share: float = 0.0
    replaced: dict[int, int] = dataclasses.field(default_factory=dict)
    _named: set[str] = dataclasses.field(default_factory=set)

    def replaced_before(self, step: int) -> int:
        """How many were replaced before `step`, leaving out what the loader has read ahead."""
        return sum(first < step for first in list(self.replaced.values()))


_current: contextvars.ContextVar[Tolerance] = contextvars.ContextVar("tolerance")


@contextlib.contextmanager
def tolerating(share: float) -> Iterator[None]:
    """For the loaders that are made within it, so that a user's own task needs no code for it."""
    token = _current.set(Tolerance(share))
    try:
        yield
    finally:
        _current.reset(token)


def tolerance() -> Tolerance:
    return _current.get(Tolerance())


class Faults:
    """The unreadable examples of one source of `size`. `fate` says what is done with one."""

    def __init__(self, size: int, fate: str) -> None:
        self.tolerance, self._size, self._fate = tolerance(), size, fate
        self._found: set[int] = set()
        self._lock = threading.Lock()
        # Each host meets its own faults, and all but the leader log only errors.
        self._level = logging.WARNING if hosts.is_leader() else logging.ERROR

    def note(self, index: int, error: UserError) -> None:
        """Raises, unless the example can be done without."""
        share = self.tolerance.share
        if not share or is_passing(error):
            raise error
        with self._lock:
            self._found.add(index)
            if (count := len(self._found)) > max(share * self._size, 1):
                raise UserError(
                    f"{error} That makes {count:,} unreadable of {self._size:,}, which is over "
                    f"max_unreadable ({share}). Mend or remove them, or raise that share."
                ) from error
            if str(error) not in self.tolerance._named:
                self.tolerance._named.add(str(error))
                log.log(self._level, f"{error} {self._fate} ({count:,} so far).")


def is_passing(error: BaseException | None) -> bool:
    """A fault of the machine or the network says nothing of the file, and would not come again."""
    if error is None:
        return False
    if isinstance(error, ConnectionError | TimeoutError) or cloud.is_network_error(error):
        return True
    return getattr(error, "errno", None) in PASSING_CODES or is_passing(error.__cause__)
