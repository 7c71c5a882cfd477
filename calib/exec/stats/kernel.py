"""The compiled pass that reduces tensors to statistics.

A histogram has 65,536 bins, of which few are used, so it is kept as pages: one for each sign and exponent, taken from
a pool on first use. Floats are compared as integers, since only then does the compiler vectorize min and max.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

from calib.core import moments as core_moments
from calib.core.catalog import MASK_FLOOR
from calib.exec.plan.layout import LAST_AXIS
from calib.exec.stats.compiling import compiled, inlined, reordering

Array = NDArray[Any]
Pointer = Any
"""The address of a tensor's elements, which is indexed as an array is."""

PAGE, PAGES = 128, 512
"""Bins in a page, and pages in a histogram."""
LANES = 4
"""Neighbouring elements count in separate lanes: adding to one counter again and again stalls the processor."""
BLOCK = 256
"""So few elements that the processor finds their extremes while it counts the next."""
DIRECT_LIMIT = 1 << 10
"""Below this many elements, emptying the lanes costs more than it saves."""

# The columns of `Layout.views` and of `Layout.scans`.
ROW, MASKED = range(2)
AXIS, CHANNELS, SLOT = range(3)

_HEADER = object.__basicsize__ // 8
_INF = 0x7F800000
_FLOOR_KEY = int(np.float32(MASK_FLOOR).view(np.int32)) ^ 0x7FFFFFFF
_LARGEST = float(np.finfo(np.float32).max)
i32, u64 = np.int32, np.uint64
_pool = inlined(core_moments.pool)


@intrinsic  # type: ignore[untyped-decorator]
def _pointer(context: Any, address: Any, dtype: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(dtype.instance_type)(address, dtype), emit


@inlined
def _key(bits: Any) -> Any:
    """An integer that sorts as the float32 with these bits does, with NaN beyond Inf. It is its own inverse."""
    return i32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@inlined
def _value(key: Any, low: float, high: float) -> float:
    value = np.float64(i32(_key(key)).view(np.float32))
    return low if value < low else high if value > high else value


@inlined
def _widen(extremes: Array, at: int, least: float, greatest: float) -> None:
    """NaN stands for no value yet. Adding 0 turns -0 into +0."""
    if not least >= extremes[at, 0]:
        extremes[at, 0] = least + 0.0
    if not greatest <= extremes[at, 1]:
        extremes[at, 1] = greatest + 0.0


@inlined
def _span(bits: Pointer, start: Any, stop: Any) -> tuple[Any, Any]:
    least, greatest = i32(0x7FFFFFFF), i32(-0x80000000)
    for i in range(u64(start), u64(stop)):
        key = _key(bits[i])
        least = key if key < least else least
        greatest = key if key > greatest else greatest
    return least, greatest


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
def _span_and_count(bits: Pointer, halves: Pointer, size: int, stop: Any, lanes: Array) -> tuple[Any, Any]:
    """Give the extreme keys, and count the elements before `stop` in the lanes.

    Counting is slow enough to hide the wait for memory, and leaves each block in the cache for the extremes.
    """
    least, greatest = _span(bits, stop, size)
    for start in range(0, stop, BLOCK):
        end = start + BLOCK if start + BLOCK < stop else stop
        for i in range(u64(start // LANES), u64(end // LANES)):
            for lane in range(LANES):
                lanes[u64(halves[u64(2 * LANES) * i + u64(2 * lane + 1)]) * u64(LANES) + u64(lane)] += np.uint32(1)
        low, high = _span(bits, start, end)
        least, greatest = low if low < least else least, high if high > greatest else greatest
    return least, greatest


@inlined
def _clamp(value: float, low: float, high: float) -> float:
    value = low if value < low else value
    return high if value > high else value


@inlined
def _add_to_slot(
    extremes: Array,
    moments: Array,
    slot: Any,
    least: float,
    greatest: float,
    count: float,
    mean: float,
    variance: float,
) -> None:
    """Adding 0 turns -0 into +0."""
    extremes[0, slot] = least + 0.0 if least < extremes[0, slot] else extremes[0, slot]
    extremes[1, slot] = greatest + 0.0 if greatest > extremes[1, slot] else extremes[1, slot]
    pooled = _pool(moments[0, slot], moments[1, slot], moments[2, slot], count, mean, variance)
    moments[0, slot], moments[1, slot], moments[2, slot] = pooled


@reordering
def _channel_sums(
    data: int,
    size: int,
    inner: int,
    first: int,
    count: int,
    step: int,
    low: float,
    high: float,
    keys: Array,
    sums: Array,
) -> None:
    """Summarize `count` channels of finite float32 from `first` on, where the channels repeat every `step` elements.

    `keys` gets each one's extreme keys. `sums` gets its first value, and the sums of the differences from that and of
    their squares: sums of the values themselves would lose the variance when the mean dwarfs it.
    """
    bits, singles = _pointer(data, i32), _pointer(data, np.float32)
    least, greatest, origins, totals, squares = keys[0], keys[1], sums[0], sums[1], sums[2]
    for channel in range(count):
        least[channel], greatest[channel] = 0x7FFFFFFF, -0x80000000
        origins[channel] = _clamp(np.float64(singles[(first + channel) * inner]), low, high)
        totals[channel] = squares[channel] = 0.0
    for start in range(first * inner, size, step):
        if inner == 1:
            for channel in range(count):
                key, below, above = _key(bits[u64(start + channel)]), least[channel], greatest[channel]
                least[channel] = key if key < below else below
                greatest[channel] = key if key > above else above
            for channel in range(count):
                difference = _clamp(np.float64(singles[u64(start + channel)]), low, high) - origins[channel]
                totals[channel] += difference
                squares[channel] += difference * difference
        else:
            for channel in range(count):
                run = start + channel * inner
                below, above = _span(bits, run, run + inner)
                least[channel] = below if below < least[channel] else least[channel]
                greatest[channel] = above if above > greatest[channel] else greatest[channel]
                origin, total, square = origins[channel], 0.0, 0.0
                for i in range(u64(run), u64(run + inner)):
                    difference = _clamp(np.float64(singles[i]), low, high) - origin
                    total += difference
                    square += difference * difference
                totals[channel] += total
                squares[channel] += square


@inlined
def _page(table: Array, owners: Array, entry: Any) -> Any:
    """Where the pool holds the page of an entry of the table. `owners[0]` counts the pages in use."""
    page = table[entry]
    if page == 0:
        owners[0] += 1
        page = table[entry] = np.uint32(owners[0])
        owners[page] = entry
    return u64(page) * u64(PAGE)


@inlined
def _count(table: Array, owners: Array, pool: Array, tap: Any, bin_: Any) -> None:
    pool[_page(table, owners, u64(tap * PAGES + (bin_ >> 7))) + u64(bin_ & 127)] += u64(1)


@inlined
def _drain(waiting: Any, exponent: int, tap: Any, table: Array, owners: Array, pool: Array, lanes: Array) -> None:
    """Move the `waiting` elements in the lanes to a tap's pages. None has an exponent above `exponent`."""
    # Zero's pages first, then downwards from the largest value, until every element is found.
    visit = 0
    while waiting:
        page = (0 if visit < 2 else exponent + 1 - visit // 2) + visit % 2 * (PAGES // 2)
        visit += 1
        start, found = u64(page * PAGE * LANES), u64(0)
        for i in range(u64(PAGE * LANES)):
            found += u64(lanes[start + i])
        if found:
            waiting -= np.int64(found)
            target = _page(table, owners, u64(tap * PAGES + page))
            for i in range(u64(PAGE)):
                at = start + i * u64(LANES)
                pair = u64(lanes[at]) + u64(lanes[at + u64(1)])
                pool[target + i] += pair + u64(lanes[at + u64(2)]) + u64(lanes[at + u64(3)])
            for i in range(u64(PAGE * LANES)):
                lanes[start + i] = 0


@inlined
def _inner_size(dims: Pointer, rank: Any, size: int, axis: int, count: int) -> int:
    """The elements in one run of a channel; 0 if the tensor lacks these channels, as when their branch is not taken."""
    if count == 0 or axis == LAST_AXIS:
        return 1 if count and size % count == 0 else 0
    axis += rank if axis < 0 else 0
    if not 0 <= axis < rank or dims[axis] != count:
        return 0
    inner = 1
    for later in range(axis + 1, rank):
        inner *= dims[later]
    return inner


@compiled
def reduce(
    objects: Array,
    taps: Array,
    start: int,
    ndarray: int,
    wide: bool,
    binned: bool,
    first_view: Array,
    views: Array,
    view_bounds: Array,
    first_scan: Array,
    scans: Array,
    scan_bounds: Array,
    sample: Array,
    first_nonfinite: Array,
    counts: Array,
    channel_extremes: Array,
    moments: Array,
    table: Array,
    owners: Array,
    pool: Array,
    lanes: Array,
    keys: Array,
    sums: Array,
) -> int:
    """Add arrays to a tally from `start` on, and give how far it got: it stops when the pool may run out.

    `objects` holds the addresses of C-contiguous NumPy arrays, of float64 if `wide` and else of float32. Reading
    them in place spares a call for each, which for a small model would cost more than the reduction.
    """
    for position in range(start, len(objects)):
        if binned and owners[0] + PAGES >= len(owners):
            return position
        fields = _pointer(objects[position], np.int64)
        if fields[_HEADER - 1] != ndarray:
            continue
        data, tap = fields[_HEADER], np.int64(taps[position])
        rank, dims = np.int64(i32(fields[_HEADER + 1])), _pointer(fields[_HEADER + 2], np.int64)
        size = 1
        for axis in range(rank):
            size *= dims[axis]
        if size == 0:
            continue
        bits, halves = _pointer(data, i32), _pointer(data, np.uint16)
        singles, doubles = _pointer(data, np.float32), _pointer(data, np.float64)
        in_lanes = size - size % LANES if binned and not wide and size >= DIRECT_LIMIT else 0
        least, greatest = _span_and_count(bits, halves, size, in_lanes, lanes)
        top, bottom = _key(greatest) >> 23 & 255, _key(least) >> 23 & 255
        no_nan = not wide and least >= ~_INF and greatest <= _INF
        finite = u64(size)
        if no_nan and least == ~_INF:  # A mask's fill, which is too common for the slow path.
            least, finite = _above(bits, size, least)

        for view in range(first_view[tap], first_view[tap + 1]):
            row, low, high = views[view, ROW], view_bounds[view, 0], view_bounds[view, 1]
            if no_nan and greatest < _INF and (finite == size or (finite and low == -np.inf)):
                counts[row, 0] += finite
                counts[row, 2] += u64(size) - finite
                if finite < size and first_nonfinite[0] < 0 and not views[view, MASKED]:
                    first_nonfinite[0] = row
                unmasked = _value(least, low, high)
                _widen(sample, row, unmasked, _value(greatest, low, high))
                if views[view, MASKED] and unmasked <= MASK_FLOOR:
                    key, _ = _above(bits, size, _FLOOR_KEY)
                    unmasked = _value(key, low, high) if key != _INF else MASK_FLOOR
                if unmasked > MASK_FLOOR and not unmasked >= sample[row, 2]:
                    sample[row, 2] = unmasked + 0.0
                continue
            for i in range(size):
                value = doubles[i] if wide else np.float64(singles[i])
                value = low if value < low else high if value > high else value
                if value - value == 0:
                    counts[row, 0] += u64(1)
                    _widen(sample, row, value, value)
                    if value > MASK_FLOOR and not value >= sample[row, 2]:
                        sample[row, 2] = value + 0.0
                else:
                    counts[row, 1 if value != value else 2] += u64(1)
                    if first_nonfinite[0] < 0 and not (views[view, MASKED] and value < 0):
                        first_nonfinite[0] = row

        for scan in range(first_scan[tap], first_scan[tap + 1]):
            count, slot, low, high = (
                scans[scan, CHANNELS],
                scans[scan, SLOT],
                scan_bounds[scan, 0],
                scan_bounds[scan, 1],
            )
            inner = _inner_size(dims, rank, size, scans[scan, AXIS], count)
            if inner and no_nan and greatest < _INF and finite == size:
                each = np.float64(size // count)
                for first in range(0, count, keys.shape[1]):
                    some = count - first if count - first < keys.shape[1] else keys.shape[1]
                    _channel_sums(data, size, inner, first, some, count * inner, low, high, keys, sums)
                    for c in range(some):
                        shift = sums[1, c] / each
                        variance = _clamp(sums[2, c] / each - shift * shift, 0.0, np.inf)
                        below, above = _value(keys[0, c], low, high), _value(keys[1, c], low, high)
                        at = u64(slot + first + c)
                        _add_to_slot(channel_extremes, moments, at, below, above, each, sums[0, c] + shift, variance)
            elif inner:
                for i in range(size):
                    value = _clamp(doubles[i] if wide else np.float64(singles[i]), low, high)
                    if value - value == 0:
                        at = u64(slot + i // inner % count)
                        _add_to_slot(channel_extremes, moments, at, value, value, 1.0, value, 0.0)

        # Inf keeps its own bins, since a clamped view of it is finite.
        if binned and no_nan:
            _drain(in_lanes, top if top > bottom else bottom, tap, table, owners, pool, lanes)
            for i in range(u64(in_lanes), u64(size)):
                _count(table, owners, pool, tap, halves[u64(2) * i + u64(1)])
        elif binned:
            for i in range(len(lanes) if in_lanes else 0):
                lanes[i] = 0
            for i in range(size):
                value = doubles[i] if wide else np.float64(singles[i])
                if value - value == 0:
                    value = -_LARGEST if value < -_LARGEST else _LARGEST if value > _LARGEST else value
                if value == value:
                    _count(table, owners, pool, tap, np.uint16(np.float32(value).view(np.uint32) >> 16))
    return len(objects)


@compiled
def move_moments(links: Array, slots: Array, channels: Array) -> None:
    """Pool the (3, slots) moments of one sample into the (3, channels) of all tensors, and leave zeros."""
    for link in range(len(links)):
        for i in range(u64(links[link, 2])):
            slot, at = u64(links[link, 0]) + i, u64(links[link, 1]) + i
            pooled = _pool(
                channels[0, at], channels[1, at], channels[2, at], slots[0, slot], slots[1, slot], slots[2, slot]
            )
            channels[0, at], channels[1, at], channels[2, at] = pooled
    for moment in range(3):
        for column in range(u64(slots.shape[1])):
            slots[moment, column] = 0.0


@compiled
def move_pages(owners: Array, pool: Array, into_table: Array, into_owners: Array, into_pool: Array) -> None:
    """Add one pool's counts to another, which must have room, and leave zeros."""
    for page in range(1, owners[0] + 1):
        source, target = u64(page * PAGE), _page(into_table, into_owners, u64(owners[page]))
        for i in range(u64(PAGE)):
            into_pool[target + i] += pool[source + i]
            pool[source + i] = 0
