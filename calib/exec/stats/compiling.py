"""Compile kernels with Numba. They allocate nothing, so they go without its runtime."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Numba's own cache first imports its whole compiler, which takes longer than recording a small model."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        return self._load_overload(sig, target_context)


def compiled(function: Function, **options: Any) -> Function:
    """A function that Python calls, and that runs without the GIL. Its machine code is kept on disk."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", _nrt=False, **options)(function)
    with suppress(RuntimeError):  # No folder is writable, so each process compiles it.
        dispatcher._cache = _QuickCache(function)
    return cast(Function, dispatcher)


def inlined(function: Function, **options: Any) -> Function:
    """A function that only kernels call."""
    options |= {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(error_model="numpy", _nrt=False, **options)(function))


def reordering(function: Function) -> Function:
    """An inlined function whose sums the compiler may reorder, without which it cannot vectorize them."""
    return inlined(function, fastmath={"reassoc", "contract", "nnan", "nsz"})
