"""The report: one page that holds its data, its style and its script."""

from base64 import b64encode
from collections.abc import Sequence

import numpy as np

from calib.core import overview, views
from calib.core.dump import Dump, Tensor
from calib.core.estimates import RoundingEstimates
from calib.core.findings.finding import Finding
from calib.core.findings.samples import sample_name
from calib.core.histogram import Floats
from calib.core.keys import Key
from calib.core.places import Places
from calib.core.ranges import real_values
from calib.io.pages import render

POINTS = 150_000
"""For each kind of plot, over all tensors. The page keeps to about 6 MB of plots by making each coarser."""
FEWEST_POINTS, MOST_POINTS, MOST_BARS = 16, 512, 128


def page(dump: Dump, estimates: RoundingEstimates, findings: Sequence[Finding]) -> str:
    """The report's HTML."""
    points = min(max(POINTS // max(len(dump.catalog.tensors), 1), FEWEST_POINTS), MOST_POINTS)
    extremes, samples = views.network(dump), len(dump.samples)
    starts = range(0, samples, views.group_size(samples, points))
    places = Places(dump)
    in_each_subgraph = {_subgraph(info.key): info.key for info in dump.catalog.tensors}
    data = {
        "columns": overview.COLUMNS,
        "tensors": [list(record.values()) for record in overview.records(dump, estimates)],
        "plots": [_plots(tensor, places, points) for tensor in dump.tensors()],
        "places": {subgraph: places.describe(key) for subgraph, key in in_each_subgraph.items()},
        "methods": views.methods(dump),
        "network": _packed(extremes),
        "linearReach": views.linear_reach(extremes),
        "samples": samples,
        "sampleGroup": starts.step,
        "sampleNames": [sample_name(dump, start) for start in starts],
    }
    return render(
        "report.html",
        title=", ".join(model.name for model in dump.catalog.models),
        description=overview.describe(dump),
        findings=findings,
        skipped=[(str(info.key), info.name, info.skipped) for info in dump.catalog.skipped],
        data=data,
    )


def _subgraph(key: Key) -> str:
    return f"{key.model},{key.subgraph}"


def _plots(tensor: Tensor, places: Places, points: int) -> dict[str, object]:
    """What report.js shows of one tensor. What does not apply is left out."""
    plots: dict[str, object] = {"place": _subgraph(tensor.key)}
    if tensor.min is None:
        plots["empty"] = views.why_empty(tensor, places)
    if tensor.info.constant:
        return plots
    if tensor.dump.sensitivity is not None and not tensor.dump.sensitivity.rounded[tensor.row]:
        plots["unrounded"] = True
    if (origins := views.nonfinite_origins(tensor, points)) is not None:
        plots["nonfinite"] = _packed(origins)
    if tensor.min is not None or origins is not None:
        plots["samples"] = _packed(views.envelope(views.samples(tensor), points).extremes)
    if tensor.min is None:
        return plots
    plots["ranges"] = _packed(np.array(list(views.method_ranges(tensor).values())))
    if real_values(tensor).fill:
        plots["fill"] = True
    if bars := views.bars(tensor, min(points, MOST_BARS)):
        edges, heights = bars
        plots["histogram"] = _packed(np.concatenate([edges[[0, -1]], heights]))
    else:
        plots["noHistogram"] = views.MINMAX_ONLY if tensor.dump.minmax_only else "all of its values are equal"
    if why := views.why_no_channels(tensor):
        return plots | {"noChannels": why}
    group, merged = views.envelope(tensor.dump.totals.channels[tensor.row], points)
    plots |= {"channels": _packed(merged), "channelGroup": group}
    if (moments := views.channel_moments(tensor, points)) is not None:
        plots["moments"] = _packed(moments)
    return plots


def _packed(values: Floats) -> str:
    """As little-endian float32 in Base64, which is a third of the size of JSON and can hold NaN."""
    limit = np.finfo(np.float32).max
    return b64encode(values.clip(-limit, limit).astype("<f4").tobytes()).decode()
