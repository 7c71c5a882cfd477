"""Try candidates on real data, keep the best, and confirm it on samples that were held back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from calib.quant import drafting, fitting, handoff, moments, sensitivity
from calib.quant.drafting import Draft, Recipe
from calib.quant.trials import Trial

GOOD_ENOUGH = 35.0
"""From this SQNR on, no layer is left in float unasked."""
WORTH_A_FLOAT = 0.4
"""The dB that each layer in float must gain."""
_METHODS: list[tuple[str, dict[str, float]]] = [("minmax", {}), ("mse", {}), ("percentile", {"percentile": 99.999})]
_STRENGTHS = (0.5, 0.0)


class Outcome(NamedTuple):
    """What a search found. The scores are on the samples that were held back."""

    searched: int
    held_back: int
    before: float
    """From the dump alone."""
    after: float
    kept: list[str]
    """The changes that helped."""
    unit: str

    def lines(self) -> list[str]:
        """For the summary."""
        kept = f"kept {', '.join(self.kept)}" if self.kept else "nothing reliably beat the dump alone"
        before, after = (f"{score:.1f}" if self.unit else f"{score:.6g}" for score in (self.before, self.after))
        return [
            f"Searched on {self.searched:,} samples: {kept}.",
            f"On {self.held_back:,} others, {'SQNR' if self.unit else 'the metric'} is {after}{self.unit}, "
            f"against {before}{self.unit} from the dump alone.",
        ]


class _Candidate(NamedTuple):
    draft: Draft
    recipe: Recipe
    score: float
    changes: dict[str, str]
    parent: "_Candidate | None" = None
    """The one that it beat."""


@dataclass
class Search:
    """`progress` is told how many candidates have been tried."""

    samples: Trial
    held: Trial
    progress: Callable[[int, int | None], None] | None
    _tried: int = 0

    def run(self, start: Draft, recipe: Recipe, min_sqnr: float | None) -> tuple[Draft, Outcome]:
        """Improve on `start`, which came from `recipe`. What the user fixed in that stays."""
        best = self._rounding(self._recipes(_Candidate(start, recipe, self._score(start), {})))
        before = self.held.score(handoff.write(start))
        # Undo the latest changes until the rest hold up.
        while (after := self.held.score(handoff.write(best.draft)) if best.parent else before) < before:
            best = best.parent or best
        draft, kept, unit = best.draft, list(best.changes.values()), "" if self.held.metric else " dB"
        if min_sqnr is not None:
            spared = sensitivity.reach(draft, min_sqnr, self.samples, self.held, self._tick)
        else:
            spared = self._floats(draft)
        if count := len(spared.floats) - len(draft.floats):
            score = self.held.score(handoff.write(spared))
            if min_sqnr is not None or score > after:
                draft, after, kept = spared, score, [*kept, f"{count:,} in float"]
        return draft, Outcome(len(self.samples.feeds), len(self.held.feeds), before, after, kept, unit)

    def _tick(self) -> None:
        self._tried += 1
        if self.progress:
            self.progress(self._tried, None)

    def _score(self, draft: Draft) -> float:
        self._tick()
        return self.samples.score(handoff.write(draft))

    def _better(self, best: _Candidate, draft: Draft, recipe: Recipe, **change: str) -> _Candidate:
        score = self._score(draft)
        return _Candidate(draft, recipe, score, best.changes | change, best) if score > best.score else best

    def _recipes(self, best: _Candidate) -> _Candidate:
        subject, given = best.draft.subject, best.recipe

        def attempt(recipe: Recipe, **change: str) -> _Candidate:
            return self._better(best, drafting.draft(subject, recipe), recipe, **change)

        best = attempt(replace(given, measured=moments.measure(subject, self.samples)), moments="measured channels")
        for method, parameters in _METHODS if given.method is None and subject.has_histograms else ():
            best = attempt(replace(best.recipe, method=method, parameters=parameters), method=f"{method} ranges")
        for strength in _STRENGTHS if given.strength else ():
            change = f"smoothing up to {strength}" if strength else "no smoothing"
            best = attempt(replace(best.recipe, strength=strength), strength=change)
        return best

    def _rounding(self, best: _Candidate) -> _Candidate:
        fitted = replace(best.draft, fits=fitting.fit(best.draft, self.samples))
        best = self._better(best, fitted, best.recipe, fit="fitted weights and biases")
        return self._better(best, replace(best.draft, corrects_bias=False), best.recipe, bias="no bias correction")

    def _floats(self, draft: Draft) -> Draft:
        network = handoff.write(draft)
        sqnr = self.samples.sqnr(network)
        if sqnr >= GOOD_ENOUGH:
            return draft
        best, score, count = draft, self.samples.score(network) if self.samples.metric else sqnr, 0
        for names in sensitivity.spare(draft, self.samples, self._tick):
            spared = draft.without(names, "as the most sensitive")
            margin = 0 if self.samples.metric else WORTH_A_FLOAT * (len(names) - count)
            if (found := self._score(spared)) > score + margin:
                best, score, count = spared, found, len(names)
        return best
