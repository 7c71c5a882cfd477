"""How the tensors of two dumps differ."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from calib.core.dump import Tensor
from calib.core.histogram import Floats, to_ranks
from calib.core.keys import Key
from calib.core.ranges import Range, RealValues, real_values

# Equal operations on equal inputs share a fingerprint, so those that also agree in name pair off first.
_LIKENESSES: tuple[tuple[str, Callable[[Tensor], Hashable]], ...] = (
    ("fingerprint", lambda tensor: tensor.info.fingerprint and (tensor.info.fingerprint, tensor.name)),
    ("fingerprint", lambda tensor: tensor.info.fingerprint),
    ("name", lambda tensor: tensor.name),
)


class Change(NamedTuple):
    """One tensor in both dumps. A mask's fill counts in none of the figures, and None means unknown."""

    name: str
    """In b."""
    a_name: str
    a_key: Key
    b_key: Key
    matched_by: str
    """"fingerprint" or "name"."""
    a_low: float | None
    a_high: float | None
    b_low: float | None
    b_high: float | None
    growth: float | None
    """The width of b's range over that of a's."""
    distance: float | None
    """Between the distributions, by Kolmogorov and Smirnov: 0 if they are the same, 1 if they do not overlap."""
    clipped: float | None
    """The share of b's values that lie outside a's range. NaN and Inf do so if a had none."""


def match(a: Sequence[Tensor], b: Sequence[Tensor]) -> list[tuple[Tensor, Tensor, str]]:
    """Pairs in b's order, and what matched each. Where several are alike, they pair off in graph order."""
    pairs: dict[int, tuple[Tensor, Tensor, str]] = {}
    for how, likeness in _LIKENESSES:
        taken = {old.row for old, _, _ in pairs.values()}
        free: defaultdict[Hashable, deque[Tensor]] = defaultdict(deque)
        for old in a:
            if old.row not in taken and likeness(old):
                free[likeness(old)].append(old)
        for new in b:
            if new.row not in pairs and (alike := free[likeness(new)]):
                pairs[new.row] = alike.popleft(), new, how
    return [pairs[row] for row in sorted(pairs)]


def change(a: Tensor, b: Tensor, matched_by: str, a_range: Range | None, b_range: Range | None) -> Change:
    """Compare a pair, given the range chosen for each."""
    old, new = real_values(a), real_values(b)
    growth = None
    if a_range and b_range:
        a_width, b_width = a_range[1] - a_range[0], b_range[1] - b_range[0]
        ratio = 1.0 if a_width == b_width else b_width / a_width if a_width else np.inf
        growth = ratio if ratio < np.inf else None
    (a_low, a_high), (b_low, b_high) = a_range or (None, None), b_range or (None, None)
    figures = growth, _distance(old, new), _clipped(new, a_range, 0 if _nonfinite(a) else _nonfinite(b))
    return Change(b.name, a.name, a.key, b.key, matched_by, a_low, a_high, b_low, b_high, *figures)


def _nonfinite(tensor: Tensor) -> int:
    return tensor.nan_count + (0 if tensor.info.mask_role else tensor.inf_count)


def _distance(a: RealValues, b: RealValues) -> float | None:
    if any(values.min is None or values.tensor.dump.minmax_only for values in (a, b)):
        return None
    ranks = [to_ranks(values.histogram.bins) for values in (a, b)]
    cuts = np.concatenate(ranks)
    totals = [np.append(0, np.cumsum(values.histogram.counts, dtype=np.float64)) for values in (a, b)]
    old, new = (sums[np.searchsorted(own, cuts, "right")] / sums[-1] for sums, own in zip(totals, ranks, strict=True))
    return float(np.abs(old - new).max())


def _clipped(values: RealValues, within: Range | None, nonfinite: int) -> float | None:
    if values.min is None or values.max is None:
        return 1.0 if nonfinite else 0.0
    if within is None:
        return 1.0
    low, high = within
    if low <= values.min and values.max <= high:
        return nonfinite / (nonfinite + values.tensor.count) if nonfinite else 0.0
    if values.tensor.dump.minmax_only:
        return None
    starts, stops = (edges.clip(values.min, values.max) for edges in values.histogram.edges())
    counts = values.histogram.counts.astype(np.float64)
    under = max(_above(-stops[::-1], -starts[::-1], counts[::-1], -low), values.min < low)
    over = max(_above(starts, stops, counts, high), values.max > high)
    return float(min((under + over + nonfinite) / (counts.sum() + nonfinite), 1))


def _above(starts: Floats, stops: Floats, counts: Floats, limit: float) -> float:
    """How many values lie above `limit`, in ascending bins."""
    at = int(np.searchsorted(stops, limit, "right"))
    if at == len(stops) or starts[at] > limit:
        return float(counts[at:].sum())
    # Values often pile up exactly on a limit, as a saturated image's do, and are then not clipped. So the bin that
    # holds the limit is taken to be no fuller than its two neighbours together.
    width = stops[at] - starts[at]
    neighbours = counts[(stops >= starts[at] - width / 2) & (starts <= stops[at] + width / 2)].sum() - counts[at]
    return float(counts[at + 1 :].sum() + min(counts[at], neighbours) * (stops[at] - limit) / width)
