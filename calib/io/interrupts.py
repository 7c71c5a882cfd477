"""Let Ctrl-C, SIGTERM and SIGHUP stop work cleanly, and only where that is safe.

Python runs a signal's handler between any two instructions of the main thread. The exception that the handler raises
can therefore cut a series of renames in half. It can also be lost: h5py drops what is raised in a callback, Python
drops what is raised in a finalizer, and an import turns it into an ImportError.
"""

import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from types import FrameType
from typing import TypeVar

# SIGINT is last, because Python's own handler raises: once that is back, no other is left to restore.
STOPS = [signal.Signals[name] for name in ("SIGHUP", "SIGTERM", "SIGINT") if hasattr(signal, name)]

T = TypeVar("T")


class _Signalled(BaseException):
    """Raised in place of SystemExit at first, which would be taken for a data loader's own call of `sys.exit`."""


class _Delivery(IntEnum):
    """When a signal takes effect."""

    AT_ONCE = 0
    AT_CHECKS = 1
    AFTER_BLOCK = 2


class _Watch:
    """Receives the signals, and passes them on to the handlers that were there before."""

    def __init__(self) -> None:
        handlers = {number: signal.getsignal(number) for number in STOPS}
        # A signal that is ignored, as under nohup, stays ignored. None is a handler that was not set from Python.
        self.earlier = {int(number): each for number, each in handlers.items() if each not in (signal.SIG_IGN, None)}
        self.earlier_unraisable_hook = sys.unraisablehook
        self.delivery = _Delivery.AT_ONCE
        self.pending: list[int] = []
        self.stop: BaseException | None = None
        """The exception that must end the work, once a signal has taken effect."""

    def receive(self, number: int, frame: FrameType | None) -> None:
        self.pending.append(number)
        # An exception raised on the way into or out of a context manager would skip its clean-up.
        between_blocks = frame is not None and frame.f_globals.get("__name__") in ("contextlib", __name__)
        if self.delivery == _Delivery.AT_ONCE and not between_blocks:
            self.deliver(frame)

    def deliver(self, frame: FrameType | None = None) -> None:
        while self.pending:
            number = self.pending.pop(0)
            handler = self.earlier[number]
            if not callable(handler):
                self.stop = self.stop or SystemExit(128 + number)
                raise _Signalled
            try:
                handler(number, frame)
            except BaseException as stop:
                self.stop = self.stop or stop
                raise

    def report_unraisable(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """Keep Python from printing a signal's exception that a finalizer dropped, since it will be raised again."""
        if unraisable.exc_value is not self.stop and not isinstance(unraisable.exc_value, _Signalled):
            self.earlier_unraisable_hook(unraisable)


class _ThreadState(threading.local):
    watch: _Watch | None = None
    """Always None outside the main thread: no other runs handlers, or may set them."""


_thread = _ThreadState()


@contextmanager
def unwinding() -> Iterator[None]:
    """Make a signal end the block with an exception, so that `finally` clauses run.

    That is KeyboardInterrupt for Ctrl-C. For a signal that would have killed the process it is SystemExit, with the
    shell's usual status. The block ends with it even if something inside dropped it or raised another in its place.
    """
    with _watching() as watch:
        try:
            yield
        finally:
            if watch and watch.stop and watch.delivery != _Delivery.AFTER_BLOCK:
                raise watch.stop from None


def deferred() -> AbstractContextManager[None]:
    """Inside `unwinding`, let the block run to its end before a signal takes effect."""
    return _delivering(_Delivery.AFTER_BLOCK)


def only_at_checks() -> AbstractContextManager[None]:
    """Inside `unwinding`, let a signal take effect only in a call of `check`, or when the block ends."""
    return _delivering(_Delivery.AT_CHECKS)


def check() -> None:
    """Stop here if a signal is waiting, or if its exception was lost. Inside `deferred`, do nothing."""
    watch = _thread.watch
    if watch and watch.delivery != _Delivery.AFTER_BLOCK:
        watch.deliver()
        if watch.stop:
            raise watch.stop


def checking(items: Iterable[T]) -> Iterator[T]:
    """The same items, with a `check` before each."""
    for item in items:
        check()
        yield item


@contextmanager
def _watching() -> Iterator[_Watch | None]:
    if _thread.watch or threading.current_thread() is not threading.main_thread():
        yield _thread.watch
        return
    watch = _Watch()
    try:
        watch.delivery, _thread.watch = _Delivery.AFTER_BLOCK, watch
        for number in reversed(watch.earlier):
            signal.signal(number, watch.receive)
        sys.unraisablehook = watch.report_unraisable
        watch.delivery = _Delivery.AT_ONCE
        watch.deliver()
        yield watch
    except _Signalled:
        raise watch.stop or SystemExit(1) from None
    finally:
        watch.delivery, _thread.watch = _Delivery.AFTER_BLOCK, None
        if sys.unraisablehook == watch.report_unraisable:
            sys.unraisablehook = watch.earlier_unraisable_hook
        for number, handler in watch.earlier.items():
            if signal.getsignal(number) == watch.receive:
                signal.signal(number, handler)
        for number in watch.pending:
            signal.raise_signal(number)


@contextmanager
def _delivering(delivery: _Delivery) -> Iterator[None]:
    watch = _thread.watch
    if watch is None:
        yield
        return
    before = watch.delivery
    try:
        watch.delivery = max(before, delivery)
        yield
    finally:
        watch.delivery = before
        if before == _Delivery.AT_ONCE:
            watch.deliver()
