"""Turn what a reader found into a feed: match it to the inputs, apply the options for arrays, and conform it."""

from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from calib.core.conform import as_array, channels_moved, conform, describe, fitted_shape, is_float, listing
from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError
from calib.io.readers.images import pixels
from calib.io.readers.options import PIXELS, DataOptions, flag


class Fitter:
    """The inputs of a model and the user's options, as every reader needs them."""

    def __init__(self, specs: Sequence[InputSpec], options: DataOptions) -> None:
        self.options = options
        self.model_specs = list(specs)
        self.batched, self.fixed_batch = _batch_axis(specs)
        """The inputs whose first axis is the batch, and its size if the model fixes it."""
        self.specs = [self._any_batch(spec) for spec in specs]
        """What an item must fit. A fixed batch of several rows is open here, since items are grouped to fill it."""
        self.required = [spec for spec in self.specs if spec.required] or self.specs
        """The inputs that unnamed values go to, in order."""
        self.saw_integer_pixels = False
        """Whether the options for pixels have been applied to an array of integers."""
        self._adjusts = options.cast or not PIXELS.isdisjoint(options.given())
        for target in (options.rename or {}).values():
            if target not in (names := [spec.name for spec in specs]):
                raise CalibError(f"--rename names the input {target!r}; the model's are {listing(names)}")

    def fit_item(self, item: Any, where: str) -> Feed:
        """A fresh feed from a mapping by the data's names, a tuple in the inputs' order, or the only input's value."""
        named = item if type(item) is dict else self._named(item, where)
        if self.options.rename:
            named = {**named, **{new: named[old] for new, old in self._renamed(list(named), where).items()}}
        return self.fit(named, where)

    def fit(self, named: Mapping[str, Any], where: str) -> Feed:
        """A fresh feed from values that are named after the inputs."""
        if self._adjusts:
            named = {**named, **{s.name: self._adjust(named[s.name], s, where) for s in self.specs if s.name in named}}
        return conform(named, self.specs, where)

    def has_rows(self, name: str, value: Any) -> bool:
        """Whether an input's value has the batch as its first axis."""
        return name in self.batched and value is not None and value.ndim > 0

    def rows(self, feed: Feed) -> int | None:
        """The size of a feed's batch, or None if no input has a batch axis."""
        return next((len(value) for name, value in feed.items() if self.has_rows(name, value)), None)

    def match(self, names: Sequence[str], where: str) -> dict[str, str]:
        """For each input that a file supplies, the name of its array there."""
        found = {spec.name: spec.name for spec in self.specs if spec.name in names} | self._renamed(names, where)
        if not found and len(names) == len(self.required) == 1:
            return {self.required[0].name: names[0]}
        if not found and all(f"arr_{position}" in names for position in range(len(self.required))):
            return {spec.name: f"arr_{position}" for position, spec in enumerate(self.required)}
        for spec in self.required:
            if spec.name not in found and (spec.required or not found):
                raise CalibError(
                    f"{where} lacks the input {describe(spec)}; it holds {listing(names)}. "
                    f"Name the array with --rename ARRAY={spec.name}, or fix the input with --set {spec.name}=VALUE"
                )
        return found

    def sole(self, where: str) -> InputSpec:
        """The input that a lone value goes to."""
        if len(self.required) != 1:
            raise CalibError(
                f"{where} holds one array, but the model takes {listing([spec.name for spec in self.required])}. "
                "Give arrays named after the inputs, as in an .npz or a dict, or fix the others with --set INPUT=VALUE"
            )
        return self.required[0]

    def by_position(self, count: int, where: str) -> list[InputSpec]:
        """The inputs that so many unnamed values go to."""
        if self.options.rename:
            raise CalibError(f"--rename does not apply to {where}, whose values go to the inputs in order")
        for specs in (self.required, self.specs):
            if len(specs) == count:
                return specs
        inputs = listing([spec.name for spec in self.required])
        raise CalibError(f"{where} has {count} unnamed value(s), but needs one for each of {inputs}, in that order")

    def _renamed(self, names: Sequence[str], where: str) -> dict[str, str]:
        rename = self.options.rename or {}
        if absent := [old for old in rename if old not in names]:
            raise CalibError(f"--rename names the array {absent[0]!r}, but {where} holds {listing(names)}")
        return {new: old for old, new in rename.items()}

    def _any_batch(self, spec: InputSpec) -> InputSpec:
        if spec.shape and spec.name in self.batched and self.fixed_batch not in (None, 1):
            return spec._replace(shape=(f"up to {self.fixed_batch}", *spec.shape[1:]))
        return spec

    def _named(self, item: Any, where: str) -> Mapping[str, Any]:
        if isinstance(item, Mapping):
            return item
        # A DataLoader gives its tuples as lists. A list of numbers, or one for a sequence input, is a single value.
        several = isinstance(item, list) and (
            len(self.required) != 1
            or (self.required[0].kind == "tensor" and item and (isinstance(item[0], Mapping) or _is_array(item[0])))
        )
        if several and len(self.required) == 1 and _are_rows(item):
            raise CalibError(
                f"{where} is a list of {len(item)} arrays of one shape. "
                "Stack them if they are rows of a batch, or give a tuple if only the first is the input"
            )
        if several or isinstance(item, tuple):
            if item and isinstance(item[0], Mapping) and all(spec.kind != "map" for spec in self.required[:1]):
                return item[0]
            return {spec.name: value for spec, value in zip(self.required, item, strict=False)}
        return {self.sole(where).name: item}

    def _adjust(self, value: Any, spec: InputSpec, where: str) -> Any:
        if spec.kind != "tensor" or value is None:
            return value
        array = as_array(value, spec, where)
        if not np.can_cast(array.dtype, np.float64):
            return array
        if given := sorted(PIXELS.intersection(self.options.given())):
            images = [each for each in self.required if len(each.shape or ()) > 3] or self.required
            images = [each for each in images if is_float(each.dtype)] or images
            if len(images) > 1 and len(images[0].shape or ()) <= 3:
                names = listing([each.name for each in images])
                raise CalibError(f"{flag(given[0])} applies to one input or to images, but the model takes {names}")
            if spec in images:
                array = self._as_pixels(array, spec, where)
        return _forced(array, spec.dtype) if self.options.cast else array

    def _as_pixels(self, array: NDArray[Any], spec: InputSpec, where: str) -> NDArray[Any]:
        layout, given = pixels.model_layout(spec), self.options.layout
        if given and spec.shape:
            fitting = fitted_shape(array.shape, spec.shape) is not None
            # Where only one order fits, it does not matter whether the user named the data's layout or the model's.
            orders = [given] * (layout not in (None, given)) if fitting else [given, "nhwc", "nchw"]
            moved = (channels_moved(array, spec.shape, order) for order in orders)
            array = next((each for each in moved if each is not None), array)
        shape = fitted_shape(array.shape, spec.shape)
        is_integer = array.dtype.kind in "iu"
        if shape is None or (self.options.integer_pixels and not is_integer):
            return array
        self.saw_integer_pixels |= is_integer
        axis = -3 if len(shape) > 2 and (layout or given) != "nhwc" else -1
        return pixels.normalize(array.reshape(shape), axis, self.options, where)


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not isinstance(value, np.generic)


def _are_rows(values: list[Any]) -> bool:
    """Whether a list could be one batch. A DataLoader's lists hold tensors, and never are."""
    kinds = {(value.shape, value.dtype) if isinstance(value, np.ndarray) else None for value in values}
    return len(values) > 1 and len(kinds) == 1 and None not in kinds


def _batch_axis(specs: Sequence[InputSpec]) -> tuple[frozenset[str], int | None]:
    tensors = [spec for spec in specs if spec.kind == "tensor" and spec.shape != ()]
    main = max((spec.shape or (None,) for spec in tensors if spec.required), key=len, default=(None,))
    size = main[0] if isinstance(main[0], int) else None
    if len(main) == 1 and size not in (None, 1):
        return frozenset(), None
    firsts = {spec.name: spec.shape[0] if spec.shape and isinstance(spec.shape[0], int) else None for spec in tensors}
    return frozenset(name for name, first in firsts.items() if first == size), size


def _forced(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """The nearest values that `dtype` holds."""
    if dtype.kind in "bcO":
        return array != 0 if dtype.kind == "b" else array
    wide = array.astype(np.float64)
    if is_float(dtype):
        top = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        return np.where(np.isinf(wide), wide, wide.clip(-top, top))
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    # float64 rounds the largest 64-bit integers up, out of range.
    highest = np.nextafter(float(limits.max), 0) if dtype.itemsize == 8 else limits.max
    forced: NDArray[Any] = np.rint(np.nan_to_num(wide)).clip(limits.min, highest).astype(dtype)
    return forced
