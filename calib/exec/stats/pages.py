"""Histograms as the kernels keep them.

A histogram has 65,536 bins, of which few are used, so it is kept as pages: one for each sign and exponent, taken from
a pool on first use. A large array is first counted in *lanes*, which stay in the processor's cache.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calib.exec.stats.compiling import compiled, inlined
from calib.exec.stats.vectors import Pointer, pointer

PAGE, PAGES = 128, 512
"""Bins in a page, and pages in a histogram."""
MOST_PAGES = 2 * PAGES
"""That one histogram can take from a pool, with its carries."""
LANES = 4
"""Neighbouring elements count in separate lanes: adding to one counter again and again stalls the processor."""
LANE_STRIDE = PAGES * PAGE + 272
"""The counters from one lane to the next. A power of two would put the same bin of every lane into one cache set."""
_SIGN, _INF = 0x8000, 0x7F80
u32, u64 = np.uint32, np.uint64  # An unsigned index spares Numba's check for a negative one.


class PagePool(NamedTuple):
    """The histograms of all taps. Page 0 is never used.

    Counters have 32 bits, which halves the memory that each sample touches. A page in which one overflows gets a second
    page, of *carries*, with the upper 32 bits.
    """

    table: NDArray[np.uint32]
    """At `tap * PAGES + sign and exponent`, the number of that page; 0 if there is none yet. The second half is for
    the carries."""
    owners: NDArray[np.int64]
    """For each page, its entry in `table`. `owners[0]` counts the pages in use."""
    counts: NDArray[np.uint32]
    """A page is cleared when it is taken, so that the others take no memory."""


@inlined
def _page(pool: PagePool, entry: Any) -> Pointer:
    """The counters of an entry of the table."""
    if pool.table[entry] == 0:
        pool.owners[0] += 1
        pool.table[entry], pool.owners[pool.owners[0]] = u32(pool.owners[0]), entry
        for i in range(PAGE):
            pool.counts[u64(pool.owners[0] * PAGE + i)] = 0
    return pointer(pool.counts.ctypes.data + pool.table[entry] * u64(PAGE * pool.counts.itemsize), u32)


@inlined
def _carries(pool: PagePool, entry: Any) -> Any:
    return u64(entry) + u64(len(pool.table) // 2)


@inlined
def _move_page(source: Pointer, pool: PagePool, entry: Any) -> None:
    """Add a page of counters to an entry's, and leave zeros."""
    target, overflows = _page(pool, entry), u32(0)
    for i in range(PAGE):
        total = u32(target[i] + source[i])
        target[i], overflows = total, u32(overflows | u32(total < source[i]))
    if overflows:
        carries = _page(pool, _carries(pool, entry))
        for i in range(PAGE):
            carries[i] += u32(target[i] < source[i])
    for i in range(PAGE):
        source[i] = 0


@inlined
def count_one(pool: PagePool, tap: Any, bin_: Any) -> None:
    """Count an element straight into a tap's pages."""
    entry, at = u64(tap * PAGES + bin_ // PAGE), u64(bin_ % PAGE)
    counters = _page(pool, entry)
    counters[at] += u32(1)
    if counters[at] == 0:
        _page(pool, _carries(pool, entry))[at] += u32(1)


@inlined
def count_in_lanes(lanes: Pointer, halves: Pointer, start: int, count: int) -> None:
    """Count some float32 from `start` on. `halves` reads them as pairs of uint16, of which the second is the bin."""
    for i in range(count):
        lanes[u64(halves[2 * (start + i) + 1]) + u64((i & (LANES - 1)) * LANE_STRIDE)] += u32(1)


@inlined
def drain(lanes: NDArray[np.uint32], waiting: int, exponent: int, pool: PagePool, tap: Any) -> None:
    """Move the `waiting` elements in the lanes to a tap's pages. None has an exponent above `exponent`."""
    # Zero's pages first, then downwards from the largest value, until every element is found.
    visit = 0
    while waiting:
        page = (0 if visit < 2 else exponent + 1 - visit // 2) + visit % 2 * (PAGES // 2)
        visit += 1
        counters, found = pointer(lanes.ctypes.data + u64(page * PAGE * lanes.itemsize), u32), u32(0)
        for i in range(PAGE):
            for lane in range(1, LANES):
                counters[i] += counters[lane * LANE_STRIDE + i]
                counters[lane * LANE_STRIDE + i] = 0
            found = u32(found + counters[i])
        if found:
            waiting -= int(np.int64(found))
            _move_page(counters, pool, u64(tap * PAGES + page))


@compiled
def read(
    pool: PagePool, tap: int, lowest: int, highest: int, bins: NDArray[np.uint16], counts: NDArray[np.uint64]
) -> int:
    """Write out the finite bins that a tap uses, in ascending order of value, and give how many there are.

    Their ranks, which sort as their values do, are clamped to [lowest, highest]. -0 counts as +0.
    """
    used = 0
    for first in range(0, PAGES * PAGE, PAGE):
        entry = tap * PAGES + _bin(first) // PAGE
        page, carries = pool.table[entry], pool.table[_carries(pool, entry)]
        for rank in range(first, first + PAGE if page else first):
            count = u64(pool.counts[page * PAGE + _bin(rank) % PAGE])
            count += u64(pool.counts[carries * PAGE + _bin(rank) % PAGE]) << u64(32) if carries else u64(0)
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
        _move_page(_page(pool, pool.owners[page]), into, u64(pool.owners[page]))
