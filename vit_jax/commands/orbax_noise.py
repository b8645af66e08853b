"""When one array fails, orbax abandons the others, and each prints a traceback."""

import functools
import logging
import re
import sys
from typing import Any

_ABANDONED = re.compile("Event loop is closed|TensorStore|tensorstore|OCDBT")


@functools.cache
def hush() -> None:
    """Drops those, in a command, whose process is ours. The failure itself is still raised."""
    before = sys.unraisablehook

    def unless_abandoned(event: Any) -> None:
        code = getattr(event.object, "cr_code", None)
        if not (_ABANDONED.search(str(event.exc_value)) or (code and "orbax" in code.co_filename)):
            before(event)

    def is_news(record: logging.LogRecord) -> bool:
        if not record.exc_info:
            return True
        return not ("orbax" in record.pathname or _ABANDONED.search(str(record.exc_info[1])))

    sys.unraisablehook = unless_abandoned
    for logger in ("asyncio", "absl"):
        logging.getLogger(logger).addFilter(is_news)
