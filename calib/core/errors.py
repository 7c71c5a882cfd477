"""The errors that a user can cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class CalibError(Exception):
    """Base of every error that a user can cause. The message names the cause and, where there is one, the remedy."""


class UnknownTensorError(CalibError, KeyError):
    """No recorded tensor has this name or key."""

    __str__ = Exception.__str__  # KeyError would quote the message.


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the import of an optional library, so that its absence gives the install command."""
    try:
        yield
    except ImportError as error:
        raise CalibError(f"this needs {error.name}: pip install 'onnx-calib[{extra}]'") from error
