"""Everything that is decided about one model before it runs: what is recorded, and from which tap."""

from dataclasses import dataclass

from onnx import TensorProto

from calib.core.catalog import TensorInfo
from calib.core.patterns import LEFT_OUT, TensorFilter
from calib.exec.graph import elements, fingerprint, inference
from calib.exec.graph.inference import Opener, Types
from calib.exec.graph.nodes import Entry, Graph, Index
from calib.exec.plan import channels, masks, shortcuts
from calib.exec.plan.layout import RowLayout, TapChannels, TapView
from calib.exec.plan.shortcuts import View


@dataclass(frozen=True, eq=False)
class Analysis:
    """One model's tensors. Taps are numbered through the whole pipeline."""

    index: Index
    types: Types
    tensors: list[TensorInfo]
    layouts: list[RowLayout]
    skipped: list[TensorInfo]
    values: list[str]
    """The value that each of `tensors` is."""
    taps: dict[Graph, dict[str, int]]
    """The values that each graph shows to the recorder. The others follow by shortcuts."""
    rows: dict[int, list[int]]
    """The positions in `tensors` of those that are the very value of each tap."""


def analyse(
    index: Index, runtime: Opener, first_tap: int, per_channel: bool, use_shortcuts: bool, only: TensorFilter | None
) -> Analysis:
    """Decide what to record of a model."""
    types = inference.types(index, runtime)
    constants = index.constants()
    axes = channels.find(index, types, constants) if per_channel else {}
    roles, fingerprints = masks.roles(index), fingerprint.fingerprints(index)

    def describe(entry: Entry, reason: str) -> TensorInfo:
        code = elements.element(types[entry.value]) if entry.value in types else 0
        return TensorInfo(
            entry.key,
            entry.name,
            entry.operator,
            "string" if code == TensorProto.STRING else elements.dtype(code).name if code else "",
            fingerprints.get(entry.value, b"").hex(),
            axes[entry.value].axis if entry.value in axes and not reason else None,
            "" if reason else roles.get(entry.value, ""),
            entry.value in constants,
            reason,
            entry.value in axes and axes[entry.value].layer_input and not reason,
        )

    reasons = [entry.skipped or _why_not(types, entry.value) for entry in index.entries]
    if only is not None:
        kept = (only.keeps(entry.name, entry.operator) for entry in index.entries)
        reasons = [reason or ("" if keep else LEFT_OUT) for reason, keep in zip(reasons, kept, strict=True)]
    recorded = [entry for entry, reason in zip(index.entries, reasons, strict=True) if not reason]
    homes = {entry.value: entry.graph for entry in reversed(recorded) if entry.value not in constants}
    derived = shortcuts.derive(index, types, axes, homes) if use_shortcuts else {}
    shortcuts.bypass_copies(index, derived)
    taps: dict[Graph, dict[str, int]] = {}
    rows: dict[int, list[int]] = {}

    def tap(graph: Graph, value: str) -> int:
        number = taps.setdefault(graph, {}).setdefault(value, first_tap + len(rows))
        rows.setdefault(number, [])
        return number

    layouts = []
    for row, entry in enumerate(recorded):
        axis = axes.get(entry.value)
        if entry.value in derived and homes[entry.value] is entry.graph:
            views = derived[entry.value]
        else:
            views = [View(entry.value, channels=TapChannels(axis.axis, axis.size) if axis else None)]
            rows[tap(entry.graph, entry.value)].append(row)
        numbered = [TapView(tap(entry.graph, view.tap), view.low, view.high, view.channels) for view in views]
        layouts.append(RowLayout(numbered, axis.size if axis else 0, entry.value in roles))
    return Analysis(
        index,
        types,
        [describe(entry, "") for entry in recorded],
        layouts,
        [describe(entry, reason) for entry, reason in zip(index.entries, reasons, strict=True) if reason],
        [entry.value for entry in recorded],
        taps,
        rows,
    )


def _why_not(types: Types, value: str) -> str:
    code = elements.element(types[value])
    if code in elements.FLOATS:
        return ""
    if code:
        return f"it holds {TensorProto.DataType.Name(code).lower()} values, not floats"
    return f"it holds a {str(elements.inner(types[value]).WhichOneof('value')).removesuffix('_type')}, not a tensor"
