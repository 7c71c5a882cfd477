"""Choose and order a source's items: `--limit` and `--shuffle`."""

import heapq
import warnings
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from calib.core.labels import Label
from calib.io.readers.options import DataOptions
from calib.io.readers.source import DataItem, DataSource

_CHUNK = 1 << 20
_TELLING_LABELS = 16
"""Fewer labels than this may be in order by chance."""


def select(source: DataSource, options: DataOptions) -> Iterator[DataItem]:
    """The items to use, in order.

    A shuffle sorts by a random key for each position. So a seed picks the same items whatever holds them, and a
    larger limit only adds to them.
    """
    chosen, limit = _chosen(source, options), options.limit
    # What can only be read in order is counted no further than the limit.
    nothing_cut = not isinstance(source.items, Iterator) and (source.count or 0) <= (limit or 0)
    if not limit or options.shuffle or nothing_cut:
        return chosen
    return _warning_if_sorted(chosen, limit, bool(source.class_folders))


def _warning_if_sorted(items: Iterator[DataItem], limit: int, in_class_folders: bool) -> Iterator[DataItem]:
    """Pass on the first items of some data, and then warn if their labels show that it is sorted by class."""
    count, in_order = 0, True
    last: Label = None
    for item in items:
        label: Label = item.labels[0] if item.labels else None
        is_class = isinstance(label, int | str)
        in_order = in_order and is_class and (not count or (type(label) is type(last) and label >= last))
        count, last = count + 1, label
        yield item
    if count == limit >= _TELLING_LABELS and (in_order or in_class_folders):
        warnings.warn(
            f"the data seems to be sorted by class, so its first {limit:,} samples are no fair share of it: "
            "add --shuffle to --limit",
            stacklevel=2,
        )


def _chosen(source: DataSource, options: DataOptions) -> Iterator[DataItem]:
    items, limit = source.items, options.limit
    if not isinstance(items, Iterator):
        count = source.count or 0
        return map(items, map(int, shuffled(count, limit, options.seed)) if options.shuffle else range(count)[:limit])
    if not options.shuffle or source.shuffled:
        return islice(items, limit)
    bits = np.random.PCG64(options.seed)

    def key(_: DataItem) -> int:
        return bits.random_raw()

    return iter(heapq.nsmallest(limit, items, key) if limit else sorted(items, key=key))


def shuffled(count: int, limit: int | None, seed: int) -> NDArray[np.intp]:
    """The first `limit` of `count` positions, once they are shuffled."""
    # Unlike Generator's methods, a bit generator's stream is the same in every version of NumPy.
    bits = np.random.PCG64(seed)
    keys, positions = np.zeros(0, np.uint64), np.zeros(0, np.intp)
    step = max(_CHUNK, limit or count)
    for start in range(0, count, step):
        drawn = bits.random_raw(min(step, count - start))
        kept = np.flatnonzero(drawn < keys[-1]) if start else np.arange(len(drawn))
        keys, positions = np.concatenate([keys, drawn[kept]]), np.concatenate([positions, start + kept])
        order = np.argsort(keys, kind="stable")[:limit]
        keys, positions = keys[order], positions[order]
    return positions
