"""Errors that the commands print as a short message, and checks that raise them."""

import contextlib
import difflib
import errno
import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any

# Found in the text of errors too, since tensorstore raises them as a long ValueError.
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)
# Faults of the machine or the network, which say nothing about a file.
PASSING_CODES = (
    *(errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM),
    *(errno.EHOSTDOWN, errno.ENOTCONN, errno.ESTALE, errno.ETIMEDOUT),
)


class UserError(ValueError):
    """A mistake in the input. The message names the cause and the cure."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())


class TrainingDiverged(RuntimeError):
    """The loss, the gradient or the weights stopped being finite, or the features collapsed."""


class Collapsed(TrainingDiverged):
    """The model gives all inputs the same features. The message has the cause and the cure."""


def printable(text: str) -> str:
    """A user's control characters must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def unknown(kind: str, name: object, known: Iterable[str], hint: str = "") -> UserError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    known = list(known)
    nearest = difflib.get_close_matches(str(name), known, n=1)
    suggestion = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UserError(
        f"Unknown {kind} {name!r}.{suggestion} {hint or f'Known: {a_few(known, 20)}.'}"
    )


def a_few(names: Iterable[object], most: int = 5) -> str:
    """The first few of `names`, for a message."""
    names = [str(name) for name in names]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(printable, names[:most])) + rest


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return (str(error).splitlines() or [type(error).__name__])[0][:200]


def reason(error: BaseException) -> str:
    """Why a file could not be read or written."""
    known = (os.strerror(code) for code in _DISK_ERRORS if os.strerror(code) in str(error))
    if isinstance(error, FileNotFoundError):  # gcsfs gives just the name.
        return os.strerror(errno.ENOENT)
    return getattr(error, "strerror", None) or next(known, None) or first_line(error)


@contextlib.contextmanager
def settings_of(source: object) -> Iterator[None]:
    """Around code that takes its values from a user's JSON, where any may be of any type."""
    try:
        yield
    except UserError:
        raise
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
        raise UserError(f"{source} names a file whose name is too long to exist.") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(f"{source} has a setting that is missing or wrong ({cause}).") from error


def check_choice(field: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise unknown(field, value, choices)
