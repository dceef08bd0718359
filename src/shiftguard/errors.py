"""The errors that a user can cause. Each message names the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager


class ShiftguardError(Exception):
    """Base of every error that a user can cause."""


class UnsoundError(ShiftguardError):
    """A method's assumptions do not hold for this model, data or stream."""


class OutOfMemoryError(ShiftguardError):
    """The device has no room for a pass of the model. The data is not at fault."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise ShiftguardError(message)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def root_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    reason = first_line(error)
    reason = " ".join(str(error).split()) if reason.endswith(":") else reason
    return reason[:300].rstrip(".")


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Wraps the imports of an optional feature."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ShiftguardError(
            f"This needs the package {error.name}. "
            f'Run pip install ".[{name}]" in the shiftguard folder.'
        ) from error
