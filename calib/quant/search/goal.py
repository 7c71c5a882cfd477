"""Raise precision where it helps most, until a plan is as good as it must be."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from calib.comparison.scorecard import Scorecard
from calib.core.errors import CalibError
from calib.quant import pipeline
from calib.quant.passes import precision
from calib.quant.plan import QuantPlan, Relief
from calib.quant.search.progress import Status, Watcher
from calib.quant.search.trial import Trial

REPAIRED = 15.0
"""The dB that a broken model is raised to, so that other samples do not find it broken again."""
_NEEDLES = 3
"""A bisection finds the last relief of the ranking that the goal needs. It is repeated so many times on those before
that one, so that a relief that was ranked too low does not bring along all that were ranked above it."""


class Goal(NamedTuple):
    """What a model must reach. With neither figure, it must only not be plainly broken."""

    min_sqnr: float | None = None
    max_drop: float | None = None

    @property
    def asked(self) -> bool:
        """Whether the user set it."""
        return self != Goal()

    def missed(self, card: Scorecard) -> str:
        """A sentence that says how a model falls short, or "" if it does not."""
        if self.max_drop is not None:
            if not card.accuracy:
                raise CalibError("--max-drop needs labels, and no sample has one: see --labels")
            if card.accuracy.drop > self.max_drop:
                return f"Accuracy falls by {card.accuracy.drop:.2f} points, over --max-drop {self.max_drop:g}."
        if self.min_sqnr is not None and not card.sqnr >= self.min_sqnr:
            return f"The SQNR is {card.sqnr:.2f} dB, under --min-sqnr {self.min_sqnr:g}."
        return "" if self.asked else card.broken


def reach(plan: QuantPlan, goal: Goal, trials: Sequence[Trial], watch: Watcher, reason: str = "") -> QuantPlan:
    """The plan with the fewest reliefs, from the top of their ranking, that meets the goal in every trial."""
    flag = "--min-sqnr" if goal.min_sqnr is not None else "--max-drop"
    ranked = precision.reliefs(plan, reason or (f"to reach {flag}" if goal.asked else "to repair the model"))
    # To leave every weight in float would meet any goal, and quantize nothing.
    if floats := [at for at, each in enumerate(ranked) if each.pins.weights]:
        del ranked[floats[-1]]
    attempts = _Attempts(plan, goal, trials, watch, 2 + _NEEDLES * (len(ranked).bit_length() + 1))
    if not attempts.meets(ranked, strictly=False):
        asked = f"{flag} cannot be reached" if goal.asked else "the quantized model is broken, and cannot be repaired"
        most = "even with the weights of only one layer rounded" if floats else "in the integers that are allowed"
        most = "even with 8 bits for nearly all weights" if plan.config.block_size else most
        raise CalibError(f"{asked}, {most}. {attempts.missed}")
    attempts.strictly = not goal.asked and attempts.meets(ranked, strictly=True)
    needed: list[Relief] = []
    for _ in range(_NEEDLES):
        count = bisect_left(range(len(ranked)), True, key=lambda n: attempts.meets([*needed, *ranked[:n]]))
        needed, ranked = [*needed, *ranked[count - 1 : count]], ranked[: max(count - 1, 0)]
        if not ranked or attempts.meets(needed):
            ranked = []
            break
    return pipeline.amended(plan, precision.joined([*needed, *ranked]))


@dataclass
class _Attempts:
    plan: QuantPlan
    goal: Goal
    trials: Sequence[Trial]
    watch: Watcher
    most: int
    strictly: bool = False
    missed: str = ""
    """By the last attempt."""

    def __post_init__(self) -> None:
        self._cards: dict[frozenset[int], list[Scorecard]] = {}

    def meets(self, reliefs: list[Relief], strictly: bool | None = None) -> bool:
        key = frozenset(map(id, reliefs))
        if key not in self._cards:
            self.watch(Status("Raising precision", min(len(self._cards), self.most), self.most))
            candidate = pipeline.amended(self.plan, precision.joined(reliefs))
            self._cards[key] = [trial.score(candidate).card for trial in self.trials]
        cards = self._cards[key]
        self.missed = next(filter(None, map(self.goal.missed, cards)), "")
        margin = self.strictly if strictly is None else strictly
        return not self.missed and (not margin or all(card.sqnr >= REPAIRED for card in cards))
