"""`--random`: made-up samples for a smoke test."""

import math
from functools import partial
from typing import Any

import numpy as np

from calib.core.conform import conform, describe, is_float
from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError
from calib.io.readers import limits
from calib.io.readers.fitting import Fitter
from calib.io.readers.images import pixels
from calib.io.readers.source import DataItem, DataSource
from calib.io.readers.text import roles

_SIDE, _LENGTH = 224, 32


def read(fitter: Fitter) -> DataSource:
    """Each sample depends on the seed and its position alone."""
    specs = [spec for spec in fitter.specs if spec.required]
    symbols: dict[str | None, int] = {}
    shapes = [_shape(spec, fitter, symbols) for spec in specs]
    size = sum(math.prod(shape) * spec.dtype.itemsize for spec, shape in zip(specs, shapes, strict=True))
    limits.check("a random sample", size, limits.SAMPLE_BYTES, "bytes")
    limits.check("--random", fitter.options.random or 0, limits.ITEMS, "samples")

    def load(position: int, where: str) -> Feed:
        rng = np.random.default_rng([fitter.options.seed, position])
        values = {spec.name: _value(spec, shape, rng) for spec, shape in zip(specs, shapes, strict=True)}
        return conform(values, specs, where)

    def item(position: int) -> DataItem:
        name = f"random {position}"
        return DataItem(name, name, partial(load, position, name))

    return DataSource(item, fitter.options.random)


def _shape(spec: InputSpec, fitter: Fitter, symbols: dict[str | None, int]) -> list[int]:
    if spec.kind == "map" or (spec.shape is None and spec.kind == "tensor"):
        raise CalibError(f"--random cannot tell the shape of the input {describe(spec)}: give data, or --set it")
    dims = (None,) if spec.shape is None else spec.shape
    sizes = [_LENGTH] * len(dims)
    if len(dims) == 4:
        sizes[1:] = (_SIDE, _SIDE, 3) if pixels.model_layout(spec) == "nhwc" else (3, _SIDE, _SIDE)
    if spec.name in fitter.batched:
        sizes[0] = fitter.fixed_batch or fitter.options.batch_size or 1
    for axis, dim in enumerate(dims):
        if isinstance(dim, int):
            sizes[axis] = dim
        elif roles.is_past(dim):
            sizes[axis] = 0
        elif dim and dim.isidentifier():
            sizes[axis] = symbols.setdefault(dim, sizes[axis])
    return sizes


def _value(spec: InputSpec, shape: list[int], rng: np.random.Generator) -> Any:
    role = roles.role(spec.name)
    array: Any
    if spec.dtype == object:
        array = rng.choice(["one", "two words", "and three more"], shape)
    elif role == "mask":
        array = np.ones(shape)
    elif is_float(spec.dtype):
        array = rng.standard_normal(shape, np.float32)
    else:
        # An integer is most often an index, into a table whose size is not known here.
        array = rng.integers(256 if spec.dtype == np.uint8 else 1 if role == "types" else 2, size=shape)
    array = np.asarray(array).astype(spec.dtype)
    return [array] if spec.kind == "sequence" else array
