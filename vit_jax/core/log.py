"""The package's logger. It writes to stderr, above any progress bar."""

import logging
import sys

from tqdm import tqdm

from vit_jax.core.errors import printable_lines


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + printable_lines(self.format(record)), file=sys.stderr)


# Set up here so that a notebook shows what was loaded and trained without any configuration.
log = logging.getLogger("vit_jax")
log.addHandler(_AboveProgressBar())
log.setLevel(logging.INFO)
log.propagate = False
