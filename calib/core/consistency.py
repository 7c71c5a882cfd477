"""Check that the parts of a dump that was read from a file make sense together."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from calib.core import shards
from calib.core.dump import Dump
from calib.core.errors import CalibError
from calib.core.keys import KINDS

_OPTION_TYPES: dict[str, tuple[type, type]] = {
    "minmax_only": (bool, object),
    "memory": (int, object),
    "providers": (list, str),
    "carry": (dict, str),
    "set": (dict, object),
    "empty_shapes": (dict, list),
    "only": (list, str),
}
"""The type of each option, and that of what it holds."""


def check(dump: Dump) -> None:
    """Raise a ValueError that names the first part that is malformed, or that refers to what the dump lacks."""
    catalog, samples, totals = dump.catalog, dump.samples, dump.totals
    if not isinstance(dump.options, dict) or not _holds(dump.versions, dict, str):
        raise ValueError("its options or versions are malformed")
    for name, value in dump.options.items():
        if name in _OPTION_TYPES and not _holds(value, *_OPTION_TYPES[name]):
            raise ValueError(f"its option {name!r} is malformed")
    for dataset in dump.datasets:
        try:
            if not isinstance(json.loads(dataset.options), dict) or not shards.held(dataset):
                raise ValueError
        except (ValueError, TypeError, CalibError) as error:
            raise ValueError(f"the options of its dataset {dataset.name!r} are malformed") from error
    tensors = [*catalog.tensors, *catalog.skipped]
    _within("outputs", catalog.outputs.values(), 0, len(catalog.tensors))
    _within("tensors/model", (tensor.key.model for tensor in tensors), 0, len(catalog.models))
    _within("subgraphs/model", (graph.model for graph in catalog.subgraphs), 0, len(catalog.models))
    _within("samples/dataset", np.unique(samples.dataset), 0, len(dump.datasets))
    _within("samples/first_nonfinite", np.unique(samples.first_nonfinite), -1, len(catalog.tensors))
    if not {tensor.key.kind for tensor in tensors} <= set(KINDS):
        raise ValueError("tensors/kind holds an unknown kind")
    if any(histogram.bins.dtype != np.uint16 for histogram in totals.histograms[:1]):
        raise ValueError("histograms/bins is of the wrong type")
    binned = np.array([len(histogram.bins) > 0 for histogram in totals.histograms], bool)
    if not dump.minmax_only and ((totals.counts[:, 0] > 0) & ~binned).any():
        raise ValueError("a tensor has values, but no histogram")


def _holds(value: Any, outer: type, inner: type) -> bool:
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, outer) and all(isinstance(member, inner) for member in members)


def _within(name: str, positions: Iterable[int], start: int, stop: int) -> None:
    if not all(start <= position < stop for position in positions):
        raise ValueError(f"{name} refers to a row that does not exist")
