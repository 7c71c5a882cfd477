"""Find the layers that cost the most accuracy, and leave as few of them in float as will do."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache

from calib.core.errors import CalibError
from calib.quant import handoff, placing
from calib.quant.drafting import Draft
from calib.quant.layers import Layer
from calib.quant.trials import Trial

MOST_FLOATS = 3
MOST_WEIGHTS, MOST_WORK = 0.08, 0.06
"""The shares of the weights and of the arithmetic that may stay in float unasked."""
_PROBE_WORK = 2e10
"""Multiplications to spend on measuring one layer, as long as that allows `_PROBE_SAMPLES`."""
_PROBE_SAMPLES = 3
_MOST_PROBES = 96
"""A deeper model is measured in runs of neighbouring layers."""
_PER_VALUE = 64
"""Moving a value in and out of float costs about as much as this many multiplications."""
_PER_DETOUR = 128
"""For each value that no longer stays in integers. A float convolution takes the sums after it into float too."""
_RETRIED = 12

Tick = Callable[[], None]


def spare(draft: Draft, trial: Trial, tick: Tick) -> list[set[str]]:
    """Ever larger sets of the most sensitive layers, each small enough to leave the model small and fast."""
    subject = draft.subject
    work = _work(draft)
    sizes = {layer.name: layer.weight.size for layer in draft.layers}
    spent = subject.total - sum(sizes.values())

    def integer_values(floats: set[str]) -> float:
        kept = [layer for layer in subject.layers if layer.name in sizes and layer.name not in floats]
        grids = placing.place(subject.network, kept, subject.target, subject.usable).grids
        return sum(subject.observed[name].size for name in grids if name in subject.observed)

    most = integer_values(set())

    def fits(names: set[str]) -> bool:
        if spent + sum(sizes[name] for name in names) > MOST_WEIGHTS * subject.total:
            return False
        cost = sum(work[name] for name in names) + _PER_DETOUR * (most - integer_values(names))
        return cost <= MOST_WORK * sum(work.values())

    sets: list[set[str]] = [set()]
    for name in _ranked(draft, [name for name in sizes if fits({name})], trial, tick)[: 2 * MOST_FLOATS]:
        if len(sets) <= MOST_FLOATS and fits(sets[-1] | {name}):
            sets.append(sets[-1] | {name})
    return sets[1:]


def reach(draft: Draft, sqnr: float, search: Trial, held: Trial, tick: Tick) -> Draft:
    """Leave the fewest layers and tables in float that give `sqnr` on both sets of samples."""
    why = f"to reach {sqnr:g} dB"

    @cache
    def figure(floats: frozenset[str]) -> float:
        network = handoff.write(draft.without(set(floats), why))
        tick()
        return min(held.sqnr(network), search.sqnr(network))

    if figure(frozenset()) >= sqnr:
        return draft
    ranked = _ranked(draft, [*(layer.name for layer in draft.layers), *sorted(draft.tables)], search, tick)
    if (best := figure(frozenset(ranked[:-1]))) < sqnr:
        raise CalibError(
            f"--min-sqnr {sqnr:g} cannot be reached: the model gives {figure(frozenset()):.1f} dB, and {best:.1f} dB "
            "with only its least sensitive layer quantized. Ask for less, or try --activations int16"
        )
    count = bisect_left(
        range(len(ranked)), True, 1, len(ranked) - 1, key=lambda n: figure(frozenset(ranked[:n])) >= sqnr
    )
    floats = frozenset(ranked[:count])
    # Errors do not simply add up, so one that ranks high may not be needed.
    for name in reversed(ranked[: count - 1][-_RETRIED:]):
        if figure(floats - {name}) >= sqnr:
            floats -= {name}
    return draft.without(set(floats), why)


def _ranked(draft: Draft, names: list[str], trial: Trial, tick: Tick) -> list[str]:
    """Worst first. One layer is quantized at a time, since its noise would be lost in that of all the others."""
    everything = {layer.name for layer in draft.layers} | draft.tables
    count = max(_PROBE_SAMPLES, math.ceil(_PROBE_WORK / (sum(_work(draft).values()) or 1)))
    few, run = trial.part(range(min(count, len(trial.feeds)))), -(-len(names) // _MOST_PROBES) or 1
    figures: dict[str, float] = {}
    for start in range(0, len(names), run):
        own = names[start : start + run]
        figures |= dict.fromkeys(own, few.sqnr(handoff.write(draft.without(everything - set(own), ""))))
        tick()
    return sorted(names, key=figures.__getitem__)


def _work(draft: Draft) -> dict[str, float]:
    """For each layer, about how many multiplications a sample takes."""
    inputs = {layer.name: draft.subject.observed[layer.input].size for layer in draft.subject.layers}

    def work(layer: Layer) -> float:
        strides = math.prod(layer.node.attribute("strides", [1])) if layer.node.operator == "Conv" else 1
        places = inputs[layer.name] / (layer.channels if layer.channel_axis else max(layer.weight.shape)) / strides
        return float(places * layer.weight.size + _PER_VALUE * inputs[layer.name])

    return {layer.name: work(layer) for layer in draft.layers}
