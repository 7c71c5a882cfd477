"""Rank what was quantized by its effect on the outputs.

A tensor's own error says little: some large ones are averaged away, and some small ones are amplified. So each site
is quantized alone, and the outputs are measured. Alone, because neighbours fail together: restoring one of two ruinous
sites gains nothing, and would make each look harmless.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from calib.comparison.alignment import as_array
from calib.comparison.group_testing import AT_ONCE, find_harms
from calib.comparison.hybrid import Hybrid, Site, Values
from calib.comparison.interface import Interface
from calib.comparison.pairing import FlatGraph, shared_tensors
from calib.comparison.scorecard import Judge
from calib.core.catalog import MASK_FLOOR
from calib.core.dataset import Feed, weight
from calib.core.errors import CalibError
from calib.core.metrics import ErrorSums, decibels
from calib.exec.graph.nodes import Index
from calib.exec.run.runtime import Runtime

MOST_SAMPLES = 8
WORK = 3e11
"""The multiply-adds to spend, about ten seconds of one core. A large model gets `_LEAST_TRIALS` on one sample."""
_LEAST_TRIALS = 32
_ENOUGH_TRIALS = 64
"""Past this many, further samples are worth more than further trials."""
_MOST_TRIALS = 96
"""So the time grows only in step with the layers. On four small networks, 400 trials gave the same top ten."""
_FLOAT_ROUNDING = 1e-10
"""Noise below this share of the signal is no more than float32's own."""


class TensorError(NamedTuple):
    """What quantizing one tensor, or the layer that gives it, does to the outputs."""

    name: str
    """In the float model. `--exclude` takes a layer's, and `--override` an activation's."""
    operator: str
    cause: str
    """"activation" if the tensor is rounded. "layer" for a layer's weights, with any rescaled input."""
    added: float
    """The outputs' noise as a share of their signal, with only this quantized."""
    sqnr: float
    """The same in dB."""
    without: float | None
    """The outputs' SQNR with this and all that rank higher in float, and the rest quantized. For the top ones only."""
    local_sqnr: float
    """Of the tensor itself, with only this quantized."""
    position: int
    """In running order."""
    measured: bool
    """False if `added` is a share of what was measured for a group."""
    together: tuple[str, ...]
    """Other layers that could only be measured with this one."""


class Blame(NamedTuple):
    """The ranking, and how many samples it rests on."""

    tensors: list[TensorError]
    samples: int


def blame(
    reference: Index,
    quantized: Index,
    judge: Judge,
    feeds: Sequence[Feed],
    *,
    runtime: Runtime,
    top: int,
    memory: int,
    progress: Callable[[int, int], None] | None = None,
) -> Blame:
    """The most harmful first. `feeds` have every input of the float model. The `top` are measured one by one."""
    hybrid, baselines = _prepare(reference, quantized, judge, feeds, replace(runtime, threads=1), memory)
    # A trial starts at its first site, so on average it is half a run.
    affordable = WORK / max(hybrid.work(first := next(baselines)) / 2, 1)
    count = min(
        affordable // min(max(len(hybrid.sites), 1), _ENOUGH_TRIALS), memory // max(weight(first), 1), MOST_SAMPLES
    )
    samples = [first, *islice(baselines, max(int(count) - 1, 0))]
    local = _local_noise(hybrid, samples)
    sites = [site for site in hybrid.sites if local[site] > _FLOAT_ROUNDING]
    trials = int(np.clip(affordable / len(samples), _LEAST_TRIALS, _MOST_TRIALS))
    total, done = min(trials, len(sites)) + min(top, len(sites)), 0

    def harm(group: Collection[Site]) -> float:
        scorecard, chosen = judge.scorecard(), set(group)
        for baseline in samples:
            scorecard.add(baseline, hybrid.run(baseline, chosen), feed={n: baseline[n] for n in feeds[0]})
        return scorecard.noise

    pool = ThreadPoolExecutor(max(min(runtime.threads, AT_ONCE), 1))

    def measure(groups: Iterable[Collection[Site]]) -> list[float]:
        nonlocal done
        found = []
        for noise in pool.map(harm, groups):
            found.append(noise)
            if progress:
                progress(done := min(done + 1, total), total)
        return found

    try:
        harms, measured = find_harms(sites, local, measure, trials, top)
        ranked = sorted(sites, key=lambda site: -harms[site])
        rests = measure(ranked[rank + 1 :] for rank in range(min(top, len(ranked))))
    finally:
        pool.shutdown(cancel_futures=True)
    positions = {site: position for position, site in enumerate(sites)}
    rows: dict[tuple[str, str], TensorError] = {}
    for rank, site in enumerate(ranked):
        for culprit in site:
            row = TensorError(
                *culprit,
                added=harms[site],
                sqnr=decibels(1, harms[site]),
                without=decibels(1, rests[rank]) if rank < len(rests) else None,
                local_sqnr=decibels(1, local[site]),
                position=positions[site],
                measured=site in measured,
                together=tuple(other.name for other in site if other != culprit),
            )
            rows.setdefault((culprit.name, culprit.cause), row)
    return Blame(list(rows.values()), len(samples))


def _prepare(
    reference: Index, quantized: Index, judge: Judge, feeds: Sequence[Feed], runtime: Runtime, memory: int
) -> tuple[Hybrid, Iterator[Values]]:
    """The hybrid of the two models, and the float values at its cuts for one sample after another."""
    interface = Interface(reference, quantized)
    ours = FlatGraph(reference, runtime, dict(enumerate(feeds)))
    theirs = FlatGraph(quantized, runtime, {key: interface.feed(feed) for key, feed in ours.feeds.items()})
    feeds = [feeds[key] for key in theirs.feeds]
    shared = shared_tensors(ours, theirs, judge.needed)
    hybrid = Hybrid(ours, theirs, interface, shared, judge.needed)

    def baseline(feed: Feed) -> Values:
        values, held = dict(feed), 0
        for results in hybrid.trace(feed):
            values |= results
            if (held := held + weight(results)) > memory:
                raise CalibError("one sample's tensors need more than --memory")
        return values

    first = baseline(feeds[0])
    if impostors := _impostors(hybrid, feeds[0], first, shared, judge):
        first.clear()
        kept = {value: tensor for value, tensor in shared.items() if value not in impostors}
        hybrid = Hybrid(ours, theirs, interface, kept, judge.needed)
        first = baseline(feeds[0])
    return hybrid, chain([first], map(baseline, feeds[1:]))


def _impostors(hybrid: Hybrid, feed: Feed, baseline: Values, shared: Mapping[str, str], judge: Judge) -> set[str]:
    """The values that have a float tensor's name and not its meaning, as when a quantizer rescales in place.

    They show by being far from the float tensor while the outputs are not.
    """
    noises: dict[str, float] = {}
    outputs: Values = {}
    for results in hybrid.trace(feed, quantized=True):
        outputs |= {name: value for name, value in results.items() if name in judge.needed}
        noises |= {name: _noise(baseline[name], value) for name, value in results.items() if name not in judge.needed}
    scorecard = judge.scorecard()
    scorecard.add(baseline, outputs, feed=feed)
    far = {name for name, noise in noises.items() if noise > max(0.01, 10 * scorecard.noise)}
    # A rounding may clip much of a sound tensor to no effect, as before a function that is flat there.
    return {name for name in far if shared[name] in far}


def _local_noise(hybrid: Hybrid, samples: list[Values]) -> dict[Site, float]:
    found: dict[Site, float] = defaultdict(float)
    for baseline in samples:
        for site, results in hybrid.local_results(baseline):
            found[site] += max(_noise(baseline[name], value) for name, value in results.items()) / len(samples)
    return found


def _noise(wanted: object, actual: object) -> float:
    """As a share of the signal."""
    ours, theirs = as_array(wanted), as_array(actual)
    if ours is None or theirs is None or ours.shape != theirs.shape or ours.dtype.kind != "f":
        return float(not np.array_equal(ours, theirs))  # type: ignore[arg-type]
    ours = np.where(ours <= MASK_FLOOR, np.nan, ours) if ours.size and ours.min() <= MASK_FLOOR else ours
    sums = ErrorSums.of(ours.reshape(-1, 1), theirs.reshape(-1, 1))
    return sums.noise / sums.energy if sums.energy else float(sums.noise > 0)
