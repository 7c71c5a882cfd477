"""Inputs that do not come from the data: fixed ones, and those carried from one sample to the next."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from calib.core.conform import conform_value
from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError

Outputs = dict[str, Any]


class State:
    """`carry` maps outputs to inputs. `fixed` gives inputs their values, or carried ones their first value."""

    def __init__(
        self, inputs: Sequence[InputSpec], outputs: Sequence[str], carry: Mapping[str, str], fixed: Mapping[str, Any]
    ) -> None:
        self._specs, self.carry = {spec.name: spec for spec in inputs}, dict(carry)
        _check("--carry", "output", list(carry), outputs)
        _check("--carry", "input", list(carry.values()), list(self._specs))
        _check("--set", "input", list(fixed), list(self._specs))
        self._carried = set(carry.values())
        if len(self._carried) < len(carry):
            raise CalibError("--carry feeds two outputs to the same input")
        self.fixed = {name: _fixed_value(value, self._specs[name]) for name, value in fixed.items()}
        self.inputs = [
            spec._replace(required=False) if spec.name in self._carried else spec
            for spec in inputs
            if spec.name in self._carried or spec.name not in fixed
        ]
        """What is left for the data to supply."""

    def starts_sequence(self, feed: Feed) -> bool:
        """Whether a sample is independent of those before it."""
        return not self._carried or not self._carried.isdisjoint(feed)

    def complete(self, feed: Feed, carried: Feed) -> Feed:
        """A sample with every input. `carried` is what `following` gave for the sample before, or empty at first."""
        whole = self.fixed | ({} if self.starts_sequence(feed) else carried) | feed
        unset = [name for name in self._carried if name not in whole and self._specs[name].required]
        return whole | {name: self._zeros(self._specs[name], whole) for name in unset}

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

    def _zeros(self, spec: InputSpec, feed: Feed) -> Any:
        if spec.kind == "sequence":
            return []
        if spec.shape is None or spec.kind != "tensor":
            raise CalibError(f"the shape of the carried input {spec.name!r} is unknown: --set its first value")
        arrays = [(self._specs[name].shape, value) for name, value in feed.items() if isinstance(value, np.ndarray)]
        bound = {dim: size for shape, array in arrays for dim, size in zip(shape or (), array.shape, strict=False)}
        batch = next((len(array) for _, array in arrays if array.ndim > 1), 1)

        def size(dim: int | str | None) -> int:
            if isinstance(dim, int):
                return dim
            # A key/value cache starts with no past. Any other open axis of a state is the batch.
            return bound[dim] if dim and dim in bound else 0 if dim and "past" in dim.lower() else batch

        return np.zeros([size(dim) for dim in spec.shape], spec.dtype)


def _check(flag: str, side: str, names: Sequence[str], existing: Sequence[str]) -> None:
    for name in names:
        if name not in existing:
            raise CalibError(f"{flag} names the {side} {name!r}; the model's are {', '.join(map(repr, existing))}")


def _fixed_value(value: Any, spec: InputSpec) -> Any:
    if spec.kind == "tensor" and spec.shape and np.isscalar(value):
        value = np.full([size if isinstance(size, int) else 1 for size in spec.shape], value)
    if spec.kind == "tensor" and spec.dtype.kind == "f" and not isinstance(value, np.ndarray):
        # Whole numbers that were typed, unlike those in an array, are not pixels.
        value = np.asarray(value)
        value = value.astype(float) if value.dtype.kind in "iu" else value
    return conform_value(value, spec, "--set")
