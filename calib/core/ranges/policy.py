"""Choose the ranges of many tensors: one method, with overrides for some."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from calib.core import arguments, patterns
from calib.core.catalog import TensorInfo
from calib.core.dump import Tensor
from calib.core.errors import CalibError
from calib.core.keys import Key
from calib.core.ranges import methods
from calib.core.ranges.grid import Grid, Range

Override = str | Range | Mapping[str, Any]
"""A method, a fixed (low, high), or options such as {"method": "percentile", "percentile": 99.9, "bits": 16}."""

_GRID_OPTIONS = ("bits", "symmetric", "power_of_two")


class RangeChoice(NamedTuple):
    """A range, and the grid that it was chosen for."""

    low: float
    high: float
    grid: Grid


class Ranges(dict[str, Range]):
    """(low, high) by tensor name, in graph order. Tensors that share a name have the union of their ranges."""

    def __init__(self, chosen: Mapping[Key, RangeChoice], names: Mapping[str, Sequence[Tensor]]) -> None:
        united = {name: union(chosen.get(tensor.key) for tensor in tensors) for name, tensors in names.items()}
        super().__init__({name: (choice.low, choice.high) for name, choice in united.items() if choice})
        self.by_key = {key: (low, high) for key, (low, high, _) in chosen.items()}
        """The range of each tensor that has one."""
        self.empty = [name for name in names if name not in self]
        """The names that have no range, since they never held a finite value."""


class _Rule(NamedTuple):
    method: str | Range
    grid: Grid
    arguments: Mapping[str, Any]

    def apply(self, tensors: Sequence[Tensor]) -> RangeChoice | None:
        if isinstance(self.method, str):
            ranges = [methods.find(tensor, self.method, self.grid, self.arguments) for tensor in tensors]
        else:
            ranges = [self.grid.fit(*self.method)]
        return union(RangeChoice(low, high, self.grid) for low, high in filter(None, ranges))


def choose_all(tensors: Sequence[Tensor], method: str = "minmax", **options: Any) -> dict[Key, RangeChoice]:
    """The range of each tensor that has one. `options` are those of `choose_each`."""
    chosen = choose_each([(tensor.info, [tensor]) for tensor in tensors], method, **options)
    return {tensor.key: choice for tensor, choice in zip(tensors, chosen, strict=True) if choice}


def choose_each(
    pairs: Sequence[tuple[TensorInfo, Sequence[Tensor]]],
    method: str = "minmax",
    *,
    overrides: Mapping[str, Override] | None = None,
    **options: Any,
) -> list[RangeChoice | None]:
    """For each tensor of a model, a range that covers the recorded ones beside it. `options` are those of `choose`.

    An override applies to the tensors whose name or operator its key matches, with `*` and `?` as wildcards. Where
    several match, the last wins.
    """
    arguments.check("overrides", overrides, Mapping[str, Any] | None)
    shared = {"method": method, **options}
    default = _rule(shared, {})
    special = {pattern: _rule(shared, _options(pattern, value)) for pattern, value in (overrides or {}).items()}
    used = {name for rule in (default, *special.values()) for name in rule.arguments}
    methods.arguments(method, {name: options[name] for name in options if name not in {*used, *_GRID_OPTIONS}})
    rules: dict[int, _Rule] = {}
    for pattern, rule in special.items():
        rows = [at for at, (info, _) in enumerate(pairs) if patterns.matches(pattern, info.name, info.operator)]
        if not rows:
            raise CalibError(f"the override {pattern!r} matches no tensor's name or operator; `calib show` lists them")
        rules.update(dict.fromkeys(rows, rule))
    return [rules.get(at, default).apply(tensors) for at, (_, tensors) in enumerate(pairs)]


def union(choices: Iterable[RangeChoice | None]) -> RangeChoice | None:
    """The least range that covers them all, on the grid of the first."""
    known = [choice for choice in choices if choice]
    if len(known) < 2:
        return known[0] if known else None
    grid = known[0].grid
    return RangeChoice(*grid.fit(min(choice.low for choice in known), max(choice.high for choice in known)), grid)


def _options(pattern: str, override: Override) -> Mapping[str, Any]:
    if isinstance(override, Mapping):
        return {**override, "range": _fixed(pattern, override["range"])} if "range" in override else override
    if isinstance(override, str):
        return {"method": override}
    return {"range": _fixed(pattern, override)}


def _fixed(pattern: str, override: Any) -> Range:
    pair = isinstance(override, tuple | list) and len(override) == 2 and all(isinstance(x, Real) for x in override)
    if not pair or not -math.inf < override[0] <= override[1] < math.inf:
        raise CalibError(
            f"the override {pattern!r} takes a method, or a finite low and high in order; not {override!r}"
        )
    return float(override[0]), float(override[1])


def _rule(shared: Mapping[str, Any], own: Mapping[str, Any]) -> _Rule:
    options = {**shared, **own}
    grid = Grid(**{name: options[name] for name in _GRID_OPTIONS if name in options})
    if "range" in own:
        return _Rule(own["range"], grid, {})
    takes = methods.look_up(options["method"]).defaults
    given = [name for name in options if name in takes or (name in own and name not in ("method", *_GRID_OPTIONS))]
    return _Rule(options["method"], grid, methods.arguments(options["method"], {name: options[name] for name in given}))
