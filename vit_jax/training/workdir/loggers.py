"""Users' own loggers, such as one for an experiment tracker."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from vit_jax.core.errors import UserError, first_line
from vit_jax.core.log import log

Factory = Callable[[str, dict[str, Any]], Any]

LOGGERS: dict[str, Factory] = {}


def register_logger(name: str, factory: Factory | None) -> None:
    """Sends the metrics of every later run to a logger of your own. `None` removes it again.

    At each launch, host 0 calls `factory(workdir, fields)` with the config as a flat dict. The
    result must have `log(step, values)`, which gets each line of `metrics.jsonl`, and `close()`. A
    logger that raises an error is dropped with a warning, and the run goes on.
    """
    if factory is None:
        LOGGERS.pop(name, None)
    elif not callable(factory):
        raise UserError(f"The logger {name!r} must be a class or a function, not {factory!r}.")
    else:
        LOGGERS[name] = factory


class Loggers:
    """All that are registered, for one launch."""

    def __init__(self, workdir: str, fields: Mapping[str, Any]) -> None:
        self._open: dict[str, Any] = {}
        for name, factory in LOGGERS.items():
            with self._guarding(name):
                self._open[name] = factory(workdir, dict(fields))

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        for name, logger in list(self._open.items()):
            with self._guarding(name):
                logger.log(step, dict(values))

    def close(self) -> None:
        for name, logger in list(self._open.items()):
            with self._guarding(name):
                logger.close()

    @contextlib.contextmanager
    def _guarding(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A tracker's outage must not cost a run.
            self._open.pop(name, None)
            cause = f"{type(error).__name__}: {first_line(error)}"
            log.warning(f"The logger {name!r} failed ({cause}). The run goes on without it.")
