"""Choose and order a source's items: `--limit` and `--shuffle`."""

import heapq
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from calib.io.readers.options import DataOptions
from calib.io.readers.source import DataItem, DataSource

_CHUNK = 1 << 20


def select(source: DataSource, options: DataOptions) -> Iterator[DataItem]:
    """The items to use, in order.

    A shuffle sorts by a random key for each position. So a seed picks the same items whatever holds them, and a
    larger limit only adds to them.
    """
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
