"""The report: one page that holds its data, its script and Chart.js."""

from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files

import numpy as np

from calib.core import overview, views
from calib.core.dump import Dump, Tensor
from calib.core.findings.finding import Finding
from calib.core.findings.samples import sample_name
from calib.core.histogram import Floats
from calib.core.ranges import real_values
from calib.io.pages import render

POINTS = 200_000
"""For each kind of plot, over all tensors. The page keeps to about 6 MB of plots by making each coarser."""
FEWEST_POINTS, MOST_POINTS, MOST_BARS = 16, 512, 128


def page(dump: Dump, sqnr: Floats, findings: Sequence[Finding]) -> str:
    """The report's HTML."""
    points = min(max(POINTS // max(len(dump.catalog.tensors), 1), FEWEST_POINTS), MOST_POINTS)
    extremes, samples = views.network(dump), len(dump.samples)
    starts = range(0, samples, views.group_size(samples, points))
    data = {
        "columns": overview.COLUMNS,
        "tensors": [list(record.values()) for record in overview.records(dump, sqnr)],
        "plots": [_plots(tensor, points) for tensor in dump.tensors()],
        "methods": views.methods(dump),
        "network": _packed(extremes),
        "linearReach": views.linear_reach(extremes),
        "samples": samples,
        "sampleGroup": starts.step,
        "sampleNames": [sample_name(dump, start) for start in starts],
    }
    # The package chartkick is a dependency only for the copy of Chart.js that it carries.
    library = (files("chartkick") / "django/static/chartkick/Chart.bundle.js").read_text(encoding="utf-8")
    return render(
        "report.html",
        title=", ".join(model.name for model in dump.catalog.models),
        description=overview.describe(dump),
        findings=findings,
        skipped=dump.catalog.skipped,
        data=data,
        library=library,
    )


def _plots(tensor: Tensor, points: int) -> dict[str, object]:
    if tensor.min is None or tensor.info.constant:
        return {}
    plots: dict[str, object] = {
        "ranges": _packed(np.array(list(views.method_ranges(tensor).values()))),
        "samples": _packed(views.envelope(views.samples(tensor), points).extremes),
    }
    if real_values(tensor).fill:
        plots["fill"] = True
    if bars := views.bars(tensor, min(points, MOST_BARS)):
        edges, heights = bars
        plots["histogram"] = _packed(np.concatenate([edges[[0, -1]], heights]))
    if tensor.channel_axis is not None:
        group, channels = views.envelope(tensor.dump.totals.channels[tensor.row], points)
        plots |= {"channels": _packed(channels), "channelGroup": group}
    return plots


def _packed(values: Floats) -> str:
    """As little-endian float32 in Base64, which is a third of the size of JSON and can hold NaN."""
    limit = np.finfo(np.float32).max
    return b64encode(values.clip(-limit, limit).astype("<f4").tobytes()).decode()
