"""A dataclass field whose value may be worked out when it is first read."""

from collections.abc import Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Deferrable(Generic[Value]):
    """The field takes a value, or a function that gives one. It is None by default."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, value: Value | Callable[[], Value | None] | None) -> None:
        vars(instance)[self._name] = value

    def __get__(self, instance: object, owner: type | None = None) -> Value | None:
        if instance is None:
            return None
        value: Value | Callable[[], Value | None] | None = vars(instance)[self._name]
        if callable(value):
            value = vars(instance)[self._name] = value()
        return value
