"""What will hurt a model quantized from a dump. docs/inspect.md gives each check's rule."""

from calib.core.dump import Dump
from calib.core.findings import coverage, precision, samples
from calib.core.findings.finding import Finding
from calib.core.histogram import Floats

NOTHING = "No findings: nothing stands out, and the ranges have settled."


def find(dump: Dump, sqnr: Floats) -> list[Finding]:
    """At most one finding of each kind, worst first. `sqnr` is each tensor's estimate."""
    reach = samples.read_reach(dump)
    stretchers = samples.find_stretchers(dump, reach)
    hard = [finding for finding in (precision.outlier_channels(dump), precision.low_sqnr(dump, sqnr)) if finding]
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
