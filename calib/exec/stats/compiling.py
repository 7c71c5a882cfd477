"""Compile kernels with Numba. They allocate nothing, so they go without its runtime."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import xxhash

Function = TypeVar("Function", bound=Callable[..., Any])
_KERNEL_SOURCES = (
    "core/catalog.py",
    "core/moments.py",
    "exec/plan/layout.py",
    *(f"exec/stats/{name}.py" for name in ("compiling", "pages", "scanning", "vectors")),
)
"""The files from which kernels take functions or constants."""


def compiled(function: Function, **options: Any) -> Function:
    """A function that Python calls, and that runs without the GIL. Its machine code is kept on disk where possible."""
    dispatcher = numba.njit(nogil=True, error_model="numpy", **_known(_nrt=False), **options)(function)
    # Without a cache each process compiles it: no folder may be writable, or Numba's private classes may have changed.
    with suppress(Exception):
        dispatcher._cache = _cache_class()(function)
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """A function that only kernels call."""
    options = _known(_nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def _known(**options: bool) -> dict[str, bool]:
    """Those of some undocumented options that this Numba has. They save time, and change no result."""
    try:
        from numba.core.cpu import CPUTargetOptions
    except ImportError:
        return {}
    return {name: value for name, value in options.items() if hasattr(CPUTargetOptions, name)}


@cache
def _cache_class() -> Any:
    from numba.core import caching, serialize, sigutils

    # Numba notices a change only in the file of the kernel itself, and not in those of what it calls.
    package = Path(__file__).parents[2]
    sources = xxhash.xxh3_64_intdigest(b"".join((package / file).read_bytes() for file in _KERNEL_SOURCES))

    class ChecksummedCode(caching.CompileResultCacheImpl):  # type: ignore[misc]
        """Damaged machine code would crash the process, or give wrong numbers."""

        def reduce(self, result: Any) -> tuple[int, bytes]:
            content = serialize.dumps(super().reduce(result))
            return xxhash.xxh3_64_intdigest(content, sources), content

        def rebuild(self, context: Any, payload: tuple[int, bytes]) -> Any:
            checksum, content = payload
            if xxhash.xxh3_64_intdigest(content, sources) != checksum:
                return None
            return super().rebuild(context, pickle.loads(content))

    class KernelCache(caching.FunctionCache):  # type: ignore[misc]
        """Any failure only means that the kernel is compiled again."""

        _impl_class = ChecksummedCode

        def load_overload(self, signature: Any, context: Any) -> Any:
            # Numba's own method first imports its whole compiler, which takes longer than recording a small model.
            with suppress(Exception):
                result = self._load_overload(signature, context)
                if tuple(result.signature.args) == tuple(sigutils.normalize_signature(signature)[0]):
                    return result
            return None

        def save_overload(self, signature: Any, result: Any) -> None:
            try:
                super().save_overload(signature, result)
            except Exception:  # The index may be damaged, so start a new one.
                with suppress(Exception):
                    self.flush()
                    super().save_overload(signature, result)

    return KernelCache
