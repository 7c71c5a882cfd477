"""Run NumPy's work side by side, and keep the threads of its BLAS library out of the way.

Those threads spin for a tenth of a second after each product, on the processors that ONNX Runtime or our own threads
need. They gain little on one layer's matrices, so a thread for each layer is faster.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from calib.exec.run.parallelism import cpus

Item = TypeVar("Item")
Result = TypeVar("Result")

_limits: dict[object, int] = {}
"""Those of the `blas_threads` blocks that are open, on any thread. The latest holds for the whole process."""
_users_own: list[int] = []
"""Each library's threads before the first of those blocks."""
_lock = threading.Lock()


@contextmanager
def blas_threads(most: int) -> Iterator[None]:
    """Limit the threads of matrix products. They never get more than the user gave them."""
    block = object()
    with _lock:
        if not _limits:
            _users_own[:] = [library.num_threads for library in _libraries()]
        _limits[block] = most
        _apply_latest()
    try:
        yield
    finally:
        with _lock:
            del _limits[block]
            _apply_latest()


def side_by_side(work: Callable[[Item], Result], items: Sequence[Item], most: int) -> list[Result]:
    """The result for each item, on at most `most` threads. Matrix products get the processors that are left over."""
    processors = cpus()
    threads = max(min(most, processors, len(items)), 1)
    with blas_threads(processors // threads):
        pool = ThreadPoolExecutor(threads, "calib")
        try:
            return list(pool.map(work, items) if threads > 1 else map(work, items))
        finally:
            pool.shutdown(cancel_futures=True)


def _apply_latest() -> None:
    for library, own in zip(_libraries(), _users_own, strict=True):
        library.set_num_threads(min([own, *list(_limits.values())[-1:]]))


@cache
def _libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)
