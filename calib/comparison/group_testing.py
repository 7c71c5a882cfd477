"""Find the most harmful of many quantized sites in few trials."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from calib.comparison.hybrid import Site

AT_ONCE = 4
"""Trials that are chosen together, so that they can run side by side."""


def find_harms(
    sites: list[Site],
    local: Mapping[Site, float],
    measure: Callable[[list[list[Site]]], list[float]],
    trials: int,
    top: int,
) -> tuple[dict[Site, float], set[Site]]:
    """Each site's harm, and the sites for which it was measured alone.

    With too few trials for that, groups of neighbours are measured and the most harmful are split. Until a group is
    split, its harm is shared out by the square root of its sites' own noise, which is `local`.
    `measure` gives the outputs' noise for each of some groups. Up to `top` trials more go to those that rank highest.
    """
    prior = {site: math.sqrt(min(local[site], 1.0)) for site in sites}
    harms: dict[Site, float] = {}
    measured: set[Site] = set()
    groups: dict[Site, tuple[list[Site], float]] = {}

    def note(group: list[Site], noise: float) -> None:
        total = sum(prior[site] for site in group)
        harms.update({site: noise * prior[site] / total for site in group})
        groups.update(dict.fromkeys(group, (group, noise)))

    size = 1 if len(sites) <= trials else math.ceil(len(sites) / (trials // 3))
    parts = [sites[start : start + size] for start in range(0, len(sites), size)]
    while parts:
        for part, noise in zip(parts, measure(parts), strict=True):
            whole, whole_noise = groups.get(part[0], ([], 0.0))
            note(part, noise)
            measured.update(part if len(part) == 1 else ())
            tried = set(part)
            if rest := [site for site in whole if site not in tried]:
                # Noises add up only roughly, so the rest is never taken for harmless.
                note(rest, max(whole_noise - noise, whole_noise / 20))
        trials -= len(parts)
        suspects = sorted(sites, key=lambda site: -harms[site])
        if trials <= top // 2:  # The last trials go to those that will be listed.
            parts = [[site] for site in suspects[:top] if site not in measured][: AT_ONCE if trials > -top else 0]
            continue
        undecided = {id(groups[site][0]): groups[site][0] for site in suspects if site not in measured}
        parts = [_likelier_half(group, prior) for group in list(undecided.values())[:AT_ONCE]]
    return harms, measured


def _likelier_half(group: list[Site], prior: Mapping[Site, float]) -> list[Site]:
    ordered = sorted(group, key=lambda site: -prior[site])
    shares = np.cumsum([prior[site] for site in ordered])
    return ordered[: max(int(np.searchsorted(shares, shares[-1] / 2, side="right")), 1)]
