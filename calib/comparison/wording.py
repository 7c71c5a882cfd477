"""A scorecard in words."""

import math
from collections.abc import Mapping

from calib.comparison.accuracy import Accuracy
from calib.comparison.meters import OutputError

_TELLING_MARGIN = 2.0
"""In points. An interval that reaches further than this from its middle cannot tell a good model from a poor one."""


def scorecard_lines(outputs: Mapping[str, OutputError], accuracy: Accuracy | None) -> list[str]:
    """The accuracy, a line for each output, and one for all the caches that are not judged."""
    lines = _accuracy_lines(accuracy) if accuracy else []
    caches = {name: error for name, error in outputs.items() if error.kind == "cache" and not error.judged}
    for name, error in outputs.items():
        if name not in caches:
            notes = "".join(f"; {note}" for note in (error.note, "" if error.judged else "not in the score") if note)
            lines.append(f"{name} ({error.kind}): {', '.join(_figures(error))}{notes}")
    if caches:
        name, worst = min(caches.items(), key=lambda item: item[1].sqnr or 0)
        which = f"{len(caches)} outputs of cache or state, at worst {name}" if len(caches) > 1 else f"{name} (state)"
        lines.append(f"{which}: {_figures(worst)[0]}; not in the score")
    return lines


def _accuracy_lines(accuracy: Accuracy) -> list[str]:
    low, high = accuracy.interval
    both = f"{accuracy.reference:.2f}% in float, {accuracy.quantized:.2f}% quantized"
    change = f"{'a loss' if accuracy.drop >= 0 else 'a gain'} of {abs(accuracy.drop):.2f} points"
    lines = [
        f"Accuracy on {accuracy.count:,} labels: {both}",
        f"  {change}; with 95% confidence, the loss on all such data is {low:z.1f} to {high:z.1f}",
    ]
    if high - low > 2 * _TELLING_MARGIN and low <= 0:
        lines.append("  These are too few labels to tell whether accuracy was lost.")
    return lines


def _figures(error: OutputError) -> list[str]:
    figures = []
    if error.sqnr is not None:
        figures.append("identical" if error.sqnr == math.inf else f"SQNR {error.sqnr:z.1f} dB")
    if error.kind == "embedding":
        figures.append(f"cosine {error.cosine:.5f}")
    if error.top1 is not None:
        figures.append(f"{error.top1:.1%} equal" if error.kind == "integers" else f"top-1 agreement {error.top1:.1%}")
    if error.kl is not None:
        figures.append(f"KL divergence {error.kl:.4g}")
    if error.perplexity is not None:
        figures.append(f"perplexity {error.perplexity:.5g} against {error.reference_perplexity:.5g} in float")
    if error.psnr is not None and error.psnr < math.inf:
        figures.append(f"PSNR {error.psnr:.1f} dB")
    if error.score_error is not None:
        figures.append(f"confident scores move by {error.score_error:.3f} on average")
    return figures or ["empty"]
