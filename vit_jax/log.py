"""The package's logger. It writes to stderr, above any progress bar."""

import logging
import sys

from tqdm import tqdm


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)


# Set up here so that a notebook shows what was loaded and trained without any configuration.
log = logging.getLogger("vit_jax")
log.addHandler(_AboveProgressBar())
log.setLevel(logging.INFO)
log.propagate = False


def printable(text: str) -> str:
    """A user's control characters must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
