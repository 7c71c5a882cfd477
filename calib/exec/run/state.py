"""Inputs that do not come from the data: fixed ones, empty caches, and those carried from one sample to the next."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from calib.core.conform import as_array, conform_value, describe, listing
from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError

Outputs = dict[str, Any]


class State:
    """`carry` maps outputs to inputs. `fixed` gives inputs their values, or carried ones their first value.

    In both, a `*` in a name stands for any text. An exact name outranks a pattern, and a later pattern an earlier one.
    """

    def __init__(
        self, inputs: Sequence[InputSpec], outputs: Sequence[str], carry: Mapping[str, str], fixed: Mapping[str, Any]
    ) -> None:
        self._specs = {spec.name: spec for spec in inputs}
        self.carry = _expand_carry(carry, outputs, list(self._specs))
        self._carried = set(self.carry.values())
        if len(self._carried) < len(self.carry):
            raise CalibError("--carry feeds two outputs to the same input")
        self.fixed = {
            name: _fixed_value(fixed[pattern], self._specs[name])
            for pattern in _patterns_first(fixed, list(self._specs))
            for name in _matches("--set", "input", pattern, list(self._specs))
        }
        self._self_starting = {
            spec.name
            for spec in inputs
            if spec.required and (spec.name in self._carried or spec.cache_axis is not None)
        }
        self.inputs = [
            spec._replace(
                required=spec.required and spec.name not in self._self_starting, carried=spec.name in self._carried
            )
            for spec in inputs
            if spec.name in self._carried or spec.name not in self.fixed
        ]
        """What is left for the data to supply."""

    def starts_sequence(self, feed: Feed) -> bool:
        """Whether a sample is independent of those before it."""
        return not self._carried or not self._carried.isdisjoint(feed)

    def complete(self, feed: Feed, carried: Feed) -> Feed:
        """A sample with every input. `carried` is what `following` gave for the sample before, or empty at first."""
        given = {name: value for name, value in feed.items() if value is not None or name not in self._carried}
        whole = self.fixed | ({} if self.starts_sequence(feed) else carried) | given
        unset = [spec for name, spec in self._specs.items() if name in self._self_starting and name not in whole]
        return whole | {spec.name: self._first_value(spec, whole) for spec in unset}

    def following(self, outputs: Mapping[str, Any]) -> Feed:
        """What a sample's outputs hand to the next."""
        carry = self.carry.items()
        return {
            name: conform_value(outputs[out], self._specs[name], f"the carried output {out!r}") for out, name in carry
        }

    def run_all(self, run: Callable[[Feed], Outputs], feeds: Iterable[Feed]) -> Iterator[Outputs]:
        """What `run` gives for samples in order, each of which gets the state that the one before it left."""
        carried: Feed = {}
        for feed in feeds:
            outputs = run(self.complete(feed, carried))
            carried = self.following(outputs)
            yield outputs

    def _first_value(self, spec: InputSpec, feed: Feed) -> Any:
        """Zeros, or an empty cache. An open axis is as long as the feed's axis of that name, or else as its batch."""
        if spec.kind == "sequence":
            return []
        if spec.shape is None or spec.kind != "tensor":
            raise CalibError(f"the shape of the carried input {spec.name!r} is unknown: --set its first value")
        arrays = [(self._specs[name].shape, value) for name, value in feed.items() if isinstance(value, np.ndarray)]
        named = {d: size for shape, array in arrays for d, size in zip(shape or (), array.shape, strict=False) if d}
        batch = next((len(array) for _, array in arrays if array.ndim > 1), 1)
        batch_axis = next((axis for axis, dim in enumerate(spec.shape) if not isinstance(dim, int)), None)

        def size(axis: int, dim: int | str | None) -> int:
            if isinstance(dim, int):
                return dim
            if axis == spec.cache_axis:
                return 0
            if dim and dim in named:
                return int(named[dim])
            if spec.cache_axis is not None and axis != batch_axis:
                raise CalibError(
                    f"the cache {describe(spec)} cannot start empty, as the graph does not tell the size of axis "
                    f"{axis}: save an empty array of the right shape, and give it with --set 'PATTERN=empty.npy'"
                )
            return 0 if isinstance(dim, str) and "past" in dim.lower() else batch

        return np.zeros([size(axis, dim) for axis, dim in enumerate(spec.shape)], spec.dtype)


def _patterns_first(names: Iterable[str], existing: Sequence[str]) -> list[str]:
    return sorted(names, key=lambda name: name in existing)


def _matches(flag: str, side: str, pattern: str, existing: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """The names that a pattern stands for, each with the texts that its stars match."""
    if pattern in existing:
        return {pattern: ()}
    expression = re.compile("(.*)".join(map(re.escape, re.split(r"\*+", pattern))), re.DOTALL)
    found = {name: match.groups() for name in existing if (match := expression.fullmatch(name))}
    if not found:
        raise CalibError(f"{flag} names the {side} {pattern!r}; the model's are {listing(existing)}")
    return found


def _expand_carry(carry: Mapping[str, str], outputs: Sequence[str], inputs: Sequence[str]) -> dict[str, str]:
    """Pair each output with the input in whose name the stars match the same texts."""
    pairs: dict[str, str] = {}
    for source in _patterns_first(carry, outputs):
        targets = {texts: name for name, texts in _matches("--carry", "input", carry[source], inputs).items()}
        sources = _matches("--carry", "output", source, outputs)
        found = {name: targets[texts] for name, texts in sources.items() if texts in targets}
        if not found:
            raise CalibError(
                f"--carry {source}={carry[source]} pairs nothing: the stars must match the same on both sides"
            )
        pairs |= found
    return pairs


def _fixed_value(value: Any, spec: InputSpec) -> Any:
    is_scalar = np.isscalar(value)
    if spec.kind == "tensor" and spec.dtype.kind == "f" and not isinstance(value, np.ndarray):
        # Whole numbers in an array are refused as pixels that were not normalized. Typed ones are meant as floats.
        value = as_array(value, spec, "--set")
        value = value.astype(float) if value.dtype.kind in "iu" else value
    if is_scalar and spec.kind == "tensor" and spec.shape:
        value = np.full([size if isinstance(size, int) else 1 for size in spec.shape], value)
    return conform_value(value, spec, "--set")
