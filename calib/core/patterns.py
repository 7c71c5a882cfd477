"""The patterns by which users pick tensors."""

from collections.abc import Iterable, Sequence, Set
from fnmatch import fnmatchcase
from typing import NamedTuple

from calib.core.catalog import TensorInfo
from calib.core.errors import CalibError

LEFT_OUT = "--only does not name it"
"""The reason for which a tensor is skipped."""


def matches(pattern: str, name: str, operator: str) -> bool:
    """Whether a pattern is a tensor's operator or matches its whole name, with `*` and `?` as wildcards."""
    # Brackets are common in names, so they are no wildcard.
    return pattern == operator or fnmatchcase(name, pattern.replace("[", "[[]"))


class TensorFilter(NamedTuple):
    """The tensors to record: those that match one of `patterns`, and those with exactly one of `names`."""

    patterns: tuple[str, ...] = ()
    names: frozenset[str] = frozenset()

    @staticmethod
    def of(only: str | Sequence[str] | Set[str] | None) -> "TensorFilter | None":
        """A set holds exact names, and anything else patterns. None stands for every tensor."""
        if only is None:
            return None
        if isinstance(only, Set):
            return TensorFilter(names=frozenset(only))
        if not only and not isinstance(only, str):
            raise CalibError("only= is empty, so nothing would be recorded: give a pattern, or leave it out")
        return TensorFilter((only,) if isinstance(only, str) else tuple(only))

    def keeps(self, name: str, operator: str) -> bool:
        """Whether a tensor is to be recorded."""
        return name in self.names or any(matches(pattern, name, operator) for pattern in self.patterns)

    def check(self, recorded: Iterable[TensorInfo]) -> None:
        """Refuse a pattern that picked nothing, as it is likely misspelt, and likewise a whole set of names."""
        tensors = list(recorded)
        if not self.patterns and not tensors:
            raise CalibError("only= matches no float tensor: a set holds exact names, and a list holds patterns")
        for pattern in self.patterns:
            if not any(matches(pattern, tensor.name, tensor.operator) for tensor in tensors):
                raise CalibError(
                    f"--only {pattern!r} matches no float tensor's name or operator; `calib plan` lists them"
                )
