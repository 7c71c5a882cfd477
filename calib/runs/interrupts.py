"""Let Ctrl-C and SIGTERM stop a run only where its progress can be saved."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

STOPS = [signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class _Signalled(BaseException):
    """Not yet SystemExit, which would be taken for a data loader's own call of `sys.exit`."""


@contextmanager
def unwinding() -> Iterator[None]:
    """Make the signals that would end the process on the spot raise SystemExit, with the shell's usual status."""

    def leave(number: int, _: FrameType | None) -> None:
        raise _Signalled(number)

    try:
        with _handling((number for number in STOPS if signal.getsignal(number) == signal.SIG_DFL), leave):
            yield
    except _Signalled as signalled:
        raise SystemExit(128 + signalled.args[0]) from None


@contextmanager
def deferred() -> Iterator[None]:
    """Hold back Python's handlers of those signals until the block ends."""
    arrived: list[int] = []
    try:
        handled = (number for number in STOPS if callable(signal.getsignal(number)))
        with _handling(handled, lambda number, _: arrived.append(number)):
            yield
    finally:
        for number in arrived:
            signal.raise_signal(number)


@contextmanager
def _handling(numbers: Iterable[int], handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    # No other thread runs handlers, or may set them.
    on_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in numbers if on_main}
    try:
        for number in previous:
            signal.signal(number, handler)
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
