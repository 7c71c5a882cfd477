"""The decorator on every public function: it checks the arguments' types, and cleans up after the call."""

import functools
import inspect
import os
import reprlib
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

import numpy as np

from calib.core.errors import CalibError

P = ParamSpec("P")
R = TypeVar("R")

cleanup: ContextVar[ExitStack] = ContextVar("cleanup")
"""What is entered on `cleanup.get()` is closed when the running public function returns."""

_WORDS = {
    type(None): "None",
    bool: "True or False",
    int: "an integer",
    float: "a number",
    str: "a string",
    os.PathLike: "a path",
    Callable: "a function",
}


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function or a method raise `CalibError` for an argument that does not fit its annotation.

    NumPy's scalars pass for Python's, and any iterable but a string or a mapping passes for a sequence. Protocols and
    `**options` are left for the function to check. Annotations are read at the first call, not at import.
    """

    @functools.wraps(function)
    def checking(*args: P.args, **kwargs: P.kwargs) -> R:
        positional, hints = _parameters(function)
        for name, value in (*zip(positional, args, strict=False), *kwargs.items()):
            check(name, value, hints.get(name, Any), f"{function.__qualname__.removesuffix('.__init__')}: ")
        with ExitStack() as stack:
            stack.callback(cleanup.reset, cleanup.set(stack))
            return function(*args, **kwargs)

    return checking


def check(name: str, value: Any, hint: Any, where: str = "") -> None:
    """Refuse an argument that does not fit the annotation `hint`. For those that arrive in `**options`."""
    if not _fits(value, hint):
        came = f"{type(value).__name__} {reprlib.repr(value)}"
        raise CalibError(f"{where}`{name}` takes {_describe(hint)}, not the {came}")


class _Unimported:
    """Stands for a class that is imported only under TYPE_CHECKING. Values are matched to it by their class's name."""


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[list[str], dict[str, Any]]:
    """The names of the positional parameters, and the annotations of all that have names."""
    parameters = inspect.signature(function).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    stand_ins: dict[str, type] = {}
    while True:
        try:
            hints = typing.get_type_hints(function, localns=stand_ins)
            break
        except NameError as error:
            stand_ins[str(error.name)] = type(str(error.name), (_Unimported,), {})
    return [p.name for p in named if p.kind != p.KEYWORD_ONLY], {p.name: hints.get(p.name, Any) for p in named}


def _fits(value: Any, hint: Any) -> bool:
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (typing.Union, types.UnionType):
        return any(_fits(value, part) for part in parts)
    if kind is typing.Literal:
        return any(type(value) is type(part) and value == part for part in parts)
    if kind is Any or not isinstance(kind, type) or typing.Protocol in kind.__bases__:
        return True
    if issubclass(kind, _Unimported):
        return any(base.__name__ == kind.__name__ for base in type(value).__mro__)
    if kind is bool:
        return isinstance(value, Integral | np.bool_) and value in (0, 1)
    if kind in (int, float):
        return isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    if kind in (Mapping, dict) and parts:
        return isinstance(value, Mapping) and all(_fit_in_turn(item, parts) for item in value.items())
    if kind is tuple and parts and ... not in parts:
        return _is_series(value) and isinstance(value, Collection) and _fit_in_turn(value, parts)
    if kind in (Iterable, Collection, Sequence, list, tuple) and parts:
        # An iterator's items cannot be looked at without using them up.
        return _is_series(value) and (not isinstance(value, Collection) or all(_fits(v, parts[0]) for v in value))
    return isinstance(value, kind)


def _fit_in_turn(values: Collection[Any], hints: tuple[Any, ...]) -> bool:
    return len(values) == len(hints) and all(map(_fits, values, hints))


def _is_series(value: Any) -> bool:
    return (
        isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) and getattr(value, "ndim", 1) > 0
    )


def _describe(hint: Any) -> str:
    kind, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (typing.Union, types.UnionType):
        return " or ".join(_describe(part) for part in parts if part is not str or os.PathLike[str] not in parts)
    if kind is typing.Literal:
        return " or ".join(map(repr, parts))
    if kind in (Mapping, dict) and parts:
        return f"{{{_describe(parts[0])}: {_describe(parts[1])}}}"
    if kind is tuple and parts and ... not in parts:
        return f"({', '.join(map(_describe, parts))})"
    if kind in (Iterable, Collection, Sequence, list, tuple) and parts:
        return f"[{_describe(parts[0])}, ...]"
    return "anything" if kind is Any else _WORDS.get(kind) or getattr(kind, "__name__", str(kind))
