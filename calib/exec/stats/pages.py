"""Histograms as the kernels keep them.

A histogram has 65,536 bins, of which few are used, so it is kept as pages: one for each sign and exponent, taken from
a pool on first use. A large array is first counted in *lanes*, which stay in the processor's cache.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calib.exec.stats.compiling import compiled, inlined
from calib.exec.stats.vectors import Pointer

PAGE, PAGES = 128, 512
"""Bins in a page, and pages in a histogram."""
LANES = 4
"""Neighbouring elements count in separate lanes: adding to one counter again and again stalls the processor."""
_SIGN, _INF = 0x8000, 0x7F80
u64 = np.uint64  # An unsigned index spares Numba's check for a negative one.


class PagePool(NamedTuple):
    """The histograms of all taps. Page 0 is never used."""

    table: NDArray[np.uint32]
    """At `tap * PAGES + sign and exponent`, the number of that page; 0 if there is none yet."""
    owners: NDArray[np.int64]
    """For each page, its entry in `table`. `owners[0]` counts the pages in use."""
    counts: NDArray[np.uint64]


@inlined
def _start(pool: PagePool, entry: Any) -> Any:
    """Where `pool.counts` holds the page of an entry of the table."""
    page = pool.table[entry]
    if page == 0:
        pool.owners[0] += 1
        page = pool.table[entry] = np.uint32(pool.owners[0])
        pool.owners[page] = entry
    return u64(page) * u64(PAGE)


@inlined
def count_one(pool: PagePool, tap: Any, bin_: Any) -> None:
    """Count an element straight into a tap's pages."""
    pool.counts[_start(pool, u64(tap * PAGES + bin_ // PAGE)) + u64(bin_ % PAGE)] += u64(1)


@inlined
def count_in_lanes(lanes: Pointer, halves: Pointer, start: int, count: int) -> None:
    """Count some float32 from `start` on. `halves` reads them as pairs of uint16, of which the second is the bin."""
    for i in range(count):
        lanes[u64(halves[2 * (start + i) + 1]) * u64(LANES) + u64(i & (LANES - 1))] += np.uint32(1)


@inlined
def drain(lanes: Pointer, waiting: int, exponent: int, pool: PagePool, tap: Any) -> None:
    """Move the `waiting` elements in the lanes to a tap's pages. None has an exponent above `exponent`."""
    # Zero's pages first, then downwards from the largest value, until every element is found.
    visit = 0
    while waiting:
        page = (0 if visit < 2 else exponent + 1 - visit // 2) + visit % 2 * (PAGES // 2)
        visit += 1
        start, found = page * PAGE * LANES, u64(0)
        for i in range(PAGE * LANES):
            found += u64(lanes[start + i])
        if found:
            waiting -= int(np.int64(found))
            target = _start(pool, u64(tap * PAGES + page))
            for i in range(PAGE):
                at = start + i * LANES
                pool.counts[target + u64(i)] += u64(lanes[at]) + lanes[at + 1] + lanes[at + 2] + lanes[at + 3]
            for i in range(PAGE * LANES):
                lanes[start + i] = 0


@compiled
def read(
    pool: PagePool, tap: int, lowest: int, highest: int, bins: NDArray[np.uint16], counts: NDArray[np.uint64]
) -> int:
    """Write out the finite bins that a tap uses, in ascending order of value, and give how many there are.

    Their ranks, which sort as their values do, are clamped to [lowest, highest]. -0 counts as +0.
    """
    used = 0
    for first in range(0, PAGES * PAGE, PAGE):
        page = pool.table[tap * PAGES + _bin(first) // PAGE]
        for rank in range(first, first + PAGE if page else first):
            count = pool.counts[page * PAGE + _bin(rank) % PAGE]
            bin_ = _bin(lowest if rank < lowest else highest if rank > highest else rank)
            bin_ = 0 if bin_ == _SIGN else bin_
            if count and bin_ % _SIGN < _INF:
                if not used or bins[used - 1] != bin_:
                    bins[used], counts[used] = bin_, 0
                    used += 1
                counts[used - 1] += count
    return used


@inlined
def _bin(rank: int) -> int:
    """`histogram.from_ranks`, for one number."""
    return rank - _SIGN if rank >= _SIGN else 0xFFFF - rank


@compiled
def move(pool: PagePool, into: PagePool) -> None:
    """Add one pool's counts to another, which must have room, and leave zeros."""
    for page in range(1, pool.owners[0] + 1):
        source, target = u64(page * PAGE), _start(into, u64(pool.owners[page]))
        for i in range(u64(PAGE)):
            into.counts[target + i] += pool.counts[source + i]
            pool.counts[source + i] = 0
