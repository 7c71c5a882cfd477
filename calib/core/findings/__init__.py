"""What will hurt a model quantized from a dump. docs/inspect.md gives each check's rule."""

from calib.core.dump import Dump
from calib.core.estimates import RoundingEstimates
from calib.core.findings import coverage, precision, samples
from calib.core.findings.finding import Finding

NOTHING = "No findings: nothing stands out, and the ranges have settled."


def find(dump: Dump, estimates: RoundingEstimates) -> list[Finding]:
    """At most one finding of each kind, worst first."""
    reach = samples.read_reach(dump)
    stretchers = samples.find_stretchers(dump, reach)
    hard = precision.find(dump, estimates)
    if stretchers:
        # Histograms and channels are summed over all samples, so what a broken one added cannot be taken out.
        hard = [
            finding._replace(advice="The sample named above may be the cause: see to it first.") for finding in hard
        ]
    found = [
        samples.nonfinite(dump),
        coverage.random(dump),
        samples.stretched(dump, reach, stretchers),
        coverage.unused(dump),
        coverage.unvarying(dump),
        *hard,
        samples.unsettled(reach, stretchers),
    ]
    return [finding for finding in found if finding]
