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

_limits: list[int] = []
"""Those of the `blas_threads` blocks that are open, on any thread. The setting is the whole process's."""
_limits_lock = threading.Lock()
_first_limiter: list[Any] = []
"""It knows the user's own setting."""


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """Give matrix products so many threads. The user's own setting is back once no such block is open."""
    with _limits_lock:
        limiter = _blas().limit(limits=count)
        _first_limiter.extend([] if _limits else [limiter])
        _limits.append(count)
    try:
        yield
    finally:
        with _limits_lock:
            _limits.remove(count)
            if _limits:
                _blas().limit(limits=_limits[-1])
            else:
                _first_limiter.pop().restore_original_limits()


def side_by_side(work: Callable[[Item], Result], items: Sequence[Item], most: int) -> list[Result]:
    """The result for each item, on at most `most` threads. Matrix products get the processors that are left over."""
    threads = max(min(most, cpus(), len(items)), 1)
    with blas_threads(cpus() // threads), _pool(threads) as pool:
        return list(pool.map(work, items) if threads > 1 else map(work, items))


@contextmanager
def _pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    pool = ThreadPoolExecutor(threads, "calib")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")
