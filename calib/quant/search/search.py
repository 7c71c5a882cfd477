"""The search: try each change on samples, and keep those that help."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from calib.core.errors import CalibError
from calib.quant import pipeline
from calib.quant.passes import precision
from calib.quant.plan import QuantPlan, Relief
from calib.quant.prepare.prepared import Prepared
from calib.quant.search import fitting
from calib.quant.search.goal import Goal, reach
from calib.quant.search.progress import Status, Watcher
from calib.quant.search.samples import KeptSample
from calib.quant.search.trial import Bench, Score, Trial
from calib.quant.sensitivity.gains import Gains

MOST_SCORED = 16
"""Candidates are told apart on this many samples, unless a metric or a carried state needs all."""
DOUBTFUL, CLEAR_LEAD = 14.0, 1.0
"""In dB: the SQNR under which other ranges are tried, and what they must gain."""
MUCH_SPARED = 12.0
"""In the dB by which `precision` prices speed and size."""
LEAST_GAIN, MOST_HOPED = 0.2, 3.0
"""In dB: more precision must gain the first, and is not tried if it would have to gain the second."""
_CONSIDERED = 24
_FITTED = "fitted weights and biases"


class Outcome(NamedTuple):
    """What a search found. The scores are the user's metric, or else the SQNR in dB."""

    searched: int
    held_back: int
    before: float
    """From the dump alone, on the samples that the search did not use."""
    after: float
    kept: list[str]
    """The changes that helped."""
    unit: str
    overruled: bool = False
    """Whether those samples rejected the changes."""

    def lines(self) -> list[str]:
        """For the summary."""
        kept = f"kept {', '.join(self.kept)}" if self.kept else "nothing reliably beat the dump alone"
        before, after = (_text(score, self.unit) for score in (self.before, self.after))
        measure = "SQNR" if self.unit else "the metric"
        gain = f" On {self.held_back:,} more, {measure} went from {before} to {after}." if self.kept else ""
        return [f"Searched on {self.searched:,} samples: {kept}.{gain}"]


def _text(score: float, unit: str) -> str:
    return f"{score:.1f}{unit}" if unit else f"{score:.6g}"


@dataclass
class Search:
    """One search, which starts from the plan that the dump alone gives."""

    prepared: Prepared
    gains: Gains
    bench: Bench
    samples: Sequence[KeptSample]
    watch: Watcher

    def run(self, start: QuantPlan, held: Trial) -> tuple[QuantPlan, Outcome]:
        """The best plan. If it scores worse on `held` than `start` does, that stays."""
        unit = "" if self.bench.metric else " dB"
        stride = 1 if self.bench.metric or self.bench.state.carry else -(-len(self.samples) // MOST_SCORED)
        self._trial, self._unit = Trial(self.bench, self.samples[::stride]), unit
        self._kept: list[str] = []
        self._cheaper = False
        if start.config.block_size and not start.edges and not start.pins.weights:
            # With nothing but blocks there is one change to try, and the held-back samples judge it anyway.
            self._plan, self._kept = self._fitted(start, ""), [_FITTED]
        else:
            self.watch(Status("Measuring the start", 0, 1))
            self._plan, self._score = start, self._trial.score(start)
            self._take_back()
            self._other_ranges()
            self._fit()
            self._spare()
        first = held.score(start)
        last = held.score(self._plan) if self._kept else first
        before, after = first.value, last.value
        # A language model's logits can gain in what they predict and still lose a little SQNR.
        predicts_better = not self.bench.metric and _divergence(last) < _divergence(first)
        # A plan that leaves less in float may be somewhat less accurate.
        if after < (min(before - 6, precision.POOR) if self._cheaper else before) and not predicts_better:
            return start, Outcome(len(self.samples), len(held), before, before, [], unit, overruled=True)
        return self._plan, Outcome(len(self.samples), len(held), before, after, self._kept, unit)

    def _report(self, stage: str, done: int, total: int) -> None:
        self.watch(Status(stage, done, total, _text(self._score.value, self._unit)))

    def _keep_if_better(self, plan: QuantPlan, change: str, cost: float = 0.0) -> bool:
        score = self._trial.score(plan)
        if better := score.value - (0 if self.bench.metric else cost) > self._score.value:
            self._plan, self._score = plan, score
            self._kept += [change] * (change not in self._kept)
        return better

    def _other_ranges(self) -> None:
        """Where the result is poor, the prediction behind smoothing and ranges may be wrong, so plain ways get a try.

        They need a clear lead, since samples that were recorded never show what a range leaves room for.
        """
        config = self._plan.config
        smoothed = any(each.smoothed and not each.block_bits for each in self._plan.layers.values())
        changes = {"no smoothing": "smoothing"} if smoothed else {}
        changes |= {"minmax ranges": "range_search"} if self._plan.edges and not config.method else {}
        for done, (change, skipped) in enumerate(changes.items()):
            if skipped not in config.skip and (self.bench.metric or self._score.value < DOUBTFUL):
                self._report("Trying other ranges", done, len(changes))
                other = replace(self._plan.config, skip=self._plan.config.skip | {skipped})
                self._keep_if_better(pipeline.make(self.prepared, self.gains, other), change, CLEAR_LEAD)

    def _take_back(self) -> None:
        """Where the prediction spared much, find by measuring how little would do nearly as well."""
        start, sqnr = self._plan, self._score.card.sqnr
        if self.bench.metric or precision.spent(start) < MUCH_SPARED:
            return
        plain = pipeline.make(self.prepared, self.gains, replace(start.config, skip=start.config.skip | {"precision"}))
        with suppress(CalibError):  # It cannot be reached.
            goal = Goal(min_sqnr=min(sqnr - 3, precision.POOR + 3))
            plan = reach(plain, goal, [self._trial], self.watch, precision.SENSITIVE)
            score = self._trial.score(plan)
            gained = precision.worth(start, score.card.sqnr) - precision.worth(start, sqnr)
            if gained > precision.spent(plan) - precision.spent(start):
                self._plan, self._score, self._cheaper = plan, score, True
                self._kept.append("less in float")

    def _fit(self) -> None:
        self._keep_if_better(self._fitted(self._plan, _text(self._score.value, self._unit)), _FITTED)

    def _fitted(self, plan: QuantPlan, best: str) -> QuantPlan:
        def advance(share: float) -> None:
            self.watch(Status("Fitting weights", round(100 * share), 100, best))

        advance(0)
        return fitting.fitted(plan, self.bench, self.samples, advance)

    def _spare(self) -> None:
        plan = self._plan
        groups = [] if "precision" in plan.config.skip or plan.config.block_size else _worth_trying(plan)
        for done, group in enumerate(groups):
            sqnr = self._score.card.sqnr
            cost = sum(each.cost for each in group) / (precision.urgency(plan) if sqnr < precision.POOR else 1)
            if not (sqnr < precision.GOOD and cost < MOST_HOPED):
                continue
            candidate = pipeline.amended(self._plan, precision.joined(group))
            if candidate.with_mode("integer", "weight-only"):
                self._report("Sparing sensitive tensors", done, len(groups))
                self._keep_if_better(candidate, "more precision for the most sensitive", max(cost, LEAST_GAIN))


def _divergence(score: Score) -> float:
    """KL from the float model, or zero if it is no language model."""
    return sum(output.kl or 0.0 for output in score.card.outputs.values())


def _worth_trying(plan: QuantPlan) -> list[list[Relief]]:
    """A few groups of reliefs, each of which takes one run to judge."""
    ranked = precision.reliefs(plan)
    # The prediction is least sure of the tensors that are furthest from the outputs.
    first = [each for each in ranked if not each.pins.tensors.keys().isdisjoint(plan.graph.main.inputs)]
    dynamic = [each for each in ranked if any(pin.form == "dynamic" for pin in each.pins.tensors.values())]
    rest = [each for each in ranked[:_CONSIDERED] if each not in first and each not in dynamic]
    return [group for group in (first, dynamic[:8], rest[:1], rest[1:3], rest[3:8]) if group]
