"""The compiled function that reduces tensors to statistics.

Where NaN and Inf may be present, floats are compared by integer *keys*, whose min and max the compiler vectorizes.
"""

import ctypes
import sys
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calib.core.catalog import MASK_FLOOR
from calib.core.errors import CalibError
from calib.core.histogram import Floats
from calib.exec.plan.layout import AXIS, CHANNELS, LAST_AXIS, MASKED, ROW, SLOT, KernelTables
from calib.exec.stats import pages, scanning
from calib.exec.stats.compiling import compiled, inlined
from calib.exec.stats.pages import MOST_PAGES, PagePool
from calib.exec.stats.scanning import FIRST_HALF, SECOND_HALF, ScanSums, clamp
from calib.exec.stats.vectors import Pointer, pointer

DIRECT_LIMIT = 1 << 10
"""Below this many elements, emptying the lanes costs more than it saves."""
UNREADABLE = -1

# The positions, in 8-byte words, of the fields of NumPy's array object that the kernel reads.
_TYPE, _DATA, _RANK, _DIMS, _FLAGS = (object.__basicsize__ // 8 + word for word in (-1, 0, 1, 2, 6))
_C_CONTIGUOUS = 1
_ITEMS = object.__basicsize__ // 8 + 1
"""Likewise, where a Python list has the address of its items."""

_INF = 0x7F800000
_FLOOR_KEY = int(np.float32(MASK_FLOOR).view(np.int32)) ^ 0x7FFFFFFF
_LARGEST = float(np.finfo(np.float32).max)
i32, u64 = np.int32, np.uint64


class SampleTally(NamedTuple):
    """What the kernel keeps apart for each sample."""

    extremes: Floats
    """(tensors, 3): min, max and unmasked min."""
    first_nonfinite: NDArray[np.int64]
    """One element: the first row that was not finite, or -1."""
    moments: Floats
    """(3, slots): count, mean and variance. Their rounding depends on the order in which samples are pooled."""


class RunningTally(NamedTuple):
    """What the kernel adds up over samples."""

    counts: NDArray[np.uint64]
    """(tensors, 3): finite, NaN and Inf values."""
    channel_extremes: Floats
    """(2, slots): min and max, which start at Inf and -Inf."""


@cache
def check_array_layout() -> None:
    """Make sure that lists and NumPy's arrays are as the kernel takes them to be. That is no public interface."""
    array = np.zeros((3, 5, 7), np.float32)
    arrays = [array, array.T]
    items = (ctypes.c_int64 * 2).from_address(ctypes.c_int64.from_address(id(arrays) + 8 * _ITEMS).value)
    if list(items) != list(map(id, arrays)):
        raise CalibError(f"calib cannot read the lists of Python {sys.version}: upgrade calib, or use CPython")
    for each in arrays:
        words = (ctypes.c_int64 * (_FLAGS + 1)).from_address(id(each))
        found = words[_TYPE], words[_DATA], words[_RANK] & 0xFFFFFFFF, words[_FLAGS] & _C_CONTIGUOUS
        known = sys.byteorder == "little" and found == (id(np.ndarray), each.ctypes.data, 3, each is array)
        if not known or tuple((ctypes.c_int64 * 3).from_address(words[_DIMS])) != each.shape:
            raise CalibError(
                f"calib cannot read the arrays of NumPy {np.__version__} here: upgrade calib, or use NumPy 2"
            )


@inlined
def _key(bits: Any) -> Any:
    """An integer that sorts as the float32 with these bits does, with NaN beyond Inf. It is its own inverse."""
    return i32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@inlined
def _value(key: Any, low: float, high: float) -> Any:
    return clamp(np.float64(i32(_key(key)).view(np.float32)), low, high)


@inlined
def _span(bits: Pointer, size: int) -> tuple[Any, Any]:
    """The least and the greatest key."""
    least, greatest = i32(0x7FFFFFFF), i32(-0x80000000)
    for i in range(size):
        key = _key(bits[i])
        least = key if key < least else least
        greatest = key if key > greatest else greatest
    return least, greatest


@inlined
def _span_of_sums(sums: ScanSums, channels: int) -> tuple[bool, Any, Any]:
    """Whether all that a scan saw was finite, and if so its least and greatest key."""
    finite = True
    for channel in range(u64(channels)):
        finite &= sums.squares[channel] < np.inf
    least, _ = _span(pointer(sums.least.ctypes.data, i32), channels)
    _, greatest = _span(pointer(sums.greatest.ctypes.data, i32), channels)
    return finite, least, greatest


@inlined
def _above(bits: Pointer, size: int, floor: Any) -> tuple[Any, Any]:
    """The least key above `floor`, and how many are."""
    least, count = i32(_INF), u64(0)
    for i in range(size):
        key = _key(bits[i])
        count += u64(key > i32(floor))
        key = key if key > i32(floor) else i32(_INF)
        least = key if key < least else least
    return least, count


@inlined
def _element(data: int, wide: bool, at: int) -> Any:
    return pointer(data, np.float64)[at] if wide else np.float64(pointer(data, np.float32)[at])


@inlined
def _run_length(fields: Pointer, size: int, axis: int, channels: int) -> int:
    """How many consecutive elements a channel has; 0 if the array lacks these channels, as when it only broadcasts."""
    if axis == LAST_AXIS:
        return 1 if size % channels == 0 else 0
    rank, dims = np.int64(i32(fields[_RANK])), pointer(fields[_DIMS], np.int64)
    axis += int(rank) if axis < 0 else 0
    if not 0 <= axis < rank or dims[axis] != channels:
        return 0
    run = 1
    for later in range(axis + 1, rank):
        run *= dims[later]
    return run


@inlined
def _widen(sample: SampleTally, row: int, least: float, greatest: float, unmasked: float) -> None:
    """NaN stands for no value yet. Adding 0 turns -0 into +0."""
    if not least >= sample.extremes[row, 0]:
        sample.extremes[row, 0] = least + 0.0
    if not greatest <= sample.extremes[row, 1]:
        sample.extremes[row, 1] = greatest + 0.0
    if unmasked > MASK_FLOOR and not unmasked >= sample.extremes[row, 2]:
        sample.extremes[row, 2] = unmasked + 0.0


@inlined
def _add_views(
    data: int,
    size: int,
    wide: bool,
    span: Any,
    tap: int,
    tables: KernelTables,
    sample: SampleTally,
    tally: RunningTally,
) -> None:
    """Add an array's extremes and counts to each tensor that it is part of. `span` has its extreme keys."""
    bits, (least, greatest) = pointer(data, i32), span
    # The only value that is not finite, and yet common enough to need a fast path, is a mask's -Inf.
    usual, finite = not wide and least >= ~_INF and greatest < _INF, u64(size)
    if usual and least == ~_INF:
        least, finite = _above(bits, size, least)
    for view in range(tables.first_view[tap], tables.first_view[tap + 1]):
        row, masked = tables.views[view, ROW], tables.views[view, MASKED]
        low, high = tables.view_bounds[view, 0], tables.view_bounds[view, 1]
        if usual and (finite == size or (finite and low == -np.inf)):
            tally.counts[row, 0] += finite
            tally.counts[row, 2] += u64(size) - finite
            if finite < size and sample.first_nonfinite[0] < 0 and not masked:
                sample.first_nonfinite[0] = row
            unmasked = lowest = _value(least, low, high)
            if masked and lowest <= MASK_FLOOR:
                key, _ = _above(bits, size, _FLOOR_KEY)
                unmasked = _value(key, low, high) if key != _INF else MASK_FLOOR
            _widen(sample, row, lowest, _value(greatest, low, high), unmasked)
            continue
        for i in range(size):
            value = clamp(_element(data, wide, i), low, high)
            if value - value == 0:
                tally.counts[row, 0] += u64(1)
                _widen(sample, row, value, value, value)
            else:
                tally.counts[row, 1 if value != value else 2] += u64(1)
                if sample.first_nonfinite[0] < 0 and not (masked and value < 0):
                    sample.first_nonfinite[0] = row


@inlined
def _add_scans(
    fields: Pointer,
    size: int,
    wide: bool,
    tap: int,
    lanes: Pointer,
    in_lanes: bool,
    tables: KernelTables,
    sample: SampleTally,
    tally: RunningTally,
    sums: ScanSums,
) -> tuple[Any, Any]:
    """Add an array to its channels' extremes and moments, count it if `in_lanes`, and give its extreme keys."""
    data, first, last = fields[_DATA], tables.first_scan[tap], tables.first_scan[tap + 1] - 1
    # The first scan is unclamped. It gives the extremes of the whole, and counts the histogram. The last helps with
    # that if it takes the same path through the array, as that of a Relu does.
    helped = in_lanes and first < last and tables.scans[first, AXIS] == tables.scans[last, AXIS]
    helped = helped and tables.scans[first, CHANNELS] == tables.scans[last, CHANNELS]
    finite, least, greatest, in_sums = False, i32(0), i32(0), (0, 0, 0.0, 0.0)
    for scan in range(first, last + 1):
        channels, slot = tables.scans[scan, CHANNELS], tables.scans[scan, SLOT]
        low, high = tables.scan_bounds[scan, 0], tables.scan_bounds[scan, 1]
        run = _run_length(fields, size, tables.scans[scan, AXIS], channels) if channels else 0
        counting = FIRST_HALF * (in_lanes and scan == first)
        counting |= SECOND_HALF * (in_lanes and scan == (last if helped else first))
        # `sums` may hold this scan already, if the one before it named the same axis in another way.
        if counting or (scan == first and not wide) or (finite and run and in_sums != (channels, run, low, high)):
            scanning.scan(data, size, channels if run else 1, run, low, high, lanes, counting, sums)
            in_sums = channels, run, low, high
            if scan == first:
                finite, least, greatest = _span_of_sums(sums, channels if run else 1)
        if run and finite:
            scanning.add_sums(sums, channels, size / channels, tally.channel_extremes, sample.moments, slot)
        elif run:
            for i in range(size):
                value = clamp(_element(data, wide, i), low, high)
                if value - value == 0:
                    scanning.widen_slot(tally.channel_extremes, slot + i // run % channels, value, value)
                    scanning.pool_slot(sample.moments, slot + i // run % channels, 1.0, value, 0.0)
    return (least, greatest) if finite or wide else _span(pointer(data, i32), size)


@inlined
def _add_histogram(
    data: int, size: int, wide: bool, span: Any, tap: int, lanes: NDArray[np.uint32], in_lanes: bool, pool: PagePool
) -> None:
    """Count an array in a tap's pages. Inf keeps its own bins, since a clamped view of it is finite."""
    least, greatest = span
    no_nan = not wide and least >= ~_INF and greatest <= _INF
    if no_nan and in_lanes:
        top, bottom = _key(greatest) >> 23 & 255, _key(least) >> 23 & 255
        pages.drain(lanes, size, top if top > bottom else bottom, pool, tap)
    elif no_nan:
        for i in range(size):
            pages.count_one(pool, tap, pointer(data, np.uint16)[2 * i + 1])
    else:
        for i in range(len(lanes) if in_lanes else 0):
            lanes[i] = 0
        for i in range(size):
            value = _element(data, wide, i)
            if value - value == 0:
                value = clamp(value, -_LARGEST, _LARGEST)
            if value == value:
                pages.count_one(pool, tap, np.uint16(np.float32(value).view(np.uint32) >> 16))


@compiled
def reduce(
    arrays: int,
    taps: NDArray[np.int64],
    start: int,
    identities: tuple[int, int],
    wide: bool,
    tables: KernelTables,
    sample: SampleTally,
    tally: RunningTally,
    pool: PagePool,
    scratch: tuple[NDArray[np.uint32], ScanSums],
) -> int:
    """Add arrays to a tally from `start` on, and give how far it got: it stops when the pool may run out.

    `arrays` is the address of a list with a C-contiguous NumPy array for each tap, of float64 if `wide` and else of
    float32. Reading them in place spares a call for each, which for a small model would cost more than the reduction.
    None is passed over, and any other object gives `UNREADABLE`. `identities` are the addresses of `numpy.ndarray` and
    of None.
    """
    binned, lanes, sums = len(pool.table) > 0, pointer(scratch[0].ctypes.data, np.uint32), scratch[1]
    objects = pointer(pointer(arrays, np.int64)[_ITEMS], np.int64)
    for position in range(start, len(taps)):
        if binned and pool.owners[0] + MOST_PAGES >= len(pool.owners):
            return position
        if objects[position] == identities[1]:
            continue
        fields = pointer(objects[position], np.int64)
        if fields[_TYPE] != identities[0] or not fields[_FLAGS] & _C_CONTIGUOUS:
            return UNREADABLE
        data, tap, size = fields[_DATA], taps[position], 1
        for axis in range(i32(fields[_RANK])):
            size *= pointer(fields[_DIMS], np.int64)[axis]
        if size == 0:
            continue

        in_lanes = binned and not wide and DIRECT_LIMIT <= size < 1 << 32
        span = _add_scans(fields, size, wide, tap, lanes, in_lanes, tables, sample, tally, sums)
        _add_views(data, size, wide, span, tap, tables, sample, tally)
        if binned:
            _add_histogram(data, size, wide, span, tap, scratch[0], in_lanes, pool)
    return len(taps)
