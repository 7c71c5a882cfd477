"""Matplotlib plots of a tensor and of a whole dump."""

from collections.abc import Callable, Sequence
from itertools import cycle

import numpy as np

from calib.core import views
from calib.core.dump import Dump, Tensor
from calib.core.errors import CalibError, needs_extra
from calib.core.findings.finding import counted
from calib.core.histogram import Floats
from calib.core.places import Places
from calib.core.ranges import real_values

with needs_extra("notebook"):
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.ticker import MaxNLocator

BARS, MOST_BANDS = 128, 1024
FILL, MOMENTS, NONFINITE = "#7fa6cf", "#173f6d", "#d1242f"
LINES = ("#222222", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#0044aa", "#8c564b")


def tensor(tensor: Tensor, ax: Axes | Sequence[Axes] | None, kind: str | None) -> Axes:
    """Draw the view `kind`, or each view that applies for as long as there are axes, and give the first axes."""
    if kind is not None and kind not in VIEWS:
        raise CalibError(f"there is no plot of the kind {kind!r}; choose from {', '.join(VIEWS)}")
    absent = {"histogram": tensor.dump.minmax_only and views.MINMAX_ONLY, "channels": views.why_no_channels(tensor)}
    if kind and absent.get(kind):
        raise CalibError(f"{tensor.name!r} has no {kind}: {absent[kind]}")
    kinds = [kind] if kind else [name for name in VIEWS if not absent.get(name)]
    axes = _axes(ax, len(kinds), (max(6, 4.6 * len(kinds)), 4))
    for each, name in zip(axes, kinds, strict=False):
        VIEWS[name](each, tensor)
    entitle = axes[0].figure.suptitle if ax is None else axes[0].set_title
    entitle(_title(tensor.dump, f"{tensor.name}  {tensor.key}"), parse_math=False, fontsize="medium")
    return axes[0]


def network(dump: Dump, ax: Axes | Sequence[Axes] | None) -> Axes:
    """Draw each tensor's range in graph order."""
    ax, extremes = _axes(ax, 1, (10, 3.6))[0], views.network(dump)
    if reach := views.linear_reach(extremes):
        ax.set_yscale("symlog", linthresh=reach)
        ax.yaxis.set_major_formatter("{x:g}")
    _bands(ax, extremes, "tensor, in graph order")
    models = ", ".join(model.name for model in dump.catalog.models)
    ax.set_title(_title(dump, f"{models} over {counted(len(dump.samples), 'sample')}"), parse_math=False)
    return ax


def _histogram(ax: Axes, tensor: Tensor) -> None:
    ax.set(xlabel="value, without the mask's fill" if real_values(tensor).fill else "value", ylabel="count")
    bars = views.bars(tensor, BARS)
    if bars is None:
        text = views.why_empty(tensor, Places(tensor.dump)) if tensor.min is None else f"only {tensor.max:g}"
        ax.text(0.5, 0.5, text, ha="center", transform=ax.transAxes)
        return
    edges, heights = bars
    ax.stairs(heights, edges, fill=True, color=FILL)
    # Methods often agree, so each has a line of its own in the third of the height above the bars.
    ax.set(yscale="log", ylim=(0.5, (2 * heights.max()) ** 1.5))
    decades = np.arange(int(np.log10(heights.max())) + 1)
    ax.set_yticks(10.0 ** decades[:: views.group_size(len(decades), 7)])
    ax.set_yticks([], minor=True)
    for i, ((method, ends), colour) in enumerate(zip(views.method_ranges(tensor).items(), cycle(LINES))):
        ax.plot(ends, [0.96 - 0.042 * i] * 2, "|-", color=colour, label=method, transform=ax.get_xaxis_transform())
    _legend(ax)


def _channels(ax: Axes, tensor: Tensor) -> None:
    channels = tensor.dump.totals.channels[tensor.row]
    _bands(ax, channels, f"channel (axis {tensor.channel_axis})")
    if (moments := views.channel_moments(tensor, MOST_BANDS)) is not None:
        mean, std = moments.T
        edges = _edges(len(channels))
        lows, highs = views.envelope(channels, MOST_BANDS).extremes.T
        below, above = np.maximum(mean - std, lows), np.minimum(mean + std, highs)
        ax.stairs(above, edges, baseline=below, fill=True, color=MOMENTS, alpha=0.4, label="± 1 std")
        ax.stairs(mean, edges, baseline=None, color=MOMENTS, label="mean")
        _legend(ax)


def _samples(ax: Axes, tensor: Tensor) -> None:
    _bands(ax, views.samples(tensor), "sample")
    if (origins := views.nonfinite_origins(tensor, MOST_BANDS)) is not None:
        edges = _edges(len(tensor.dump.samples))
        centres = ((edges[:-1] + edges[1:]) / 2)[~np.isnan(origins)]
        ax.vlines(centres, 0, 1, color=NONFINITE, label="held NaN or Inf", transform=ax.get_xaxis_transform())
        _legend(ax)


VIEWS: dict[str, Callable[[Axes, Tensor], None]] = {"histogram": _histogram, "channels": _channels, "samples": _samples}


def _bands(ax: Axes, extremes: Floats, label: str) -> None:
    merged, edges = views.envelope(extremes, MOST_BANDS).extremes, _edges(len(extremes))
    # The outline keeps a band visible when it is thinner than a pixel.
    ax.fill_between(np.repeat(edges, 2)[1:-1], *np.repeat(merged, 2, axis=0).T, color=FILL, linewidth=0.8)
    ax.set(xlabel=label, ylabel="min to max", xlim=(-0.5, max(len(extremes), 1) - 0.5))
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.grid(axis="y", alpha=0.3)


def _edges(count: int) -> Floats:
    """Of the bands that stand for `count` things, numbered from 0."""
    return np.array([start - 0.5 for start in (*range(0, count, views.group_size(count, MOST_BANDS)), count)])


def _legend(ax: Axes) -> None:
    ax.legend(fontsize="small", frameon=False, ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.18))


def _axes(ax: Axes | Sequence[Axes] | None, count: int, size: tuple[float, float]) -> list[Axes]:
    if ax is None:
        return list(pyplot.subplots(1, count, figsize=size, layout="constrained", squeeze=False)[1][0])
    axes = list(np.array(ax, object).ravel())
    if not axes or not all(isinstance(each, Axes) for each in axes):
        raise CalibError(f"ax takes Matplotlib axes, not {ax!r}; a tensor's view is chosen with kind=")
    return axes


def _title(dump: Dump, text: str) -> str:
    return f"{text} (random data)" if dump.random else text
