"""`calib.plan`."""

from typing import NamedTuple

from calib.api import opening
from calib.api.opening import Libraries, ModelSource, Only, Providers
from calib.core.arguments import public
from calib.core.catalog import TensorInfo
from calib.core.dataset import InputSpec
from calib.core.keys import Key
from calib.exec.plan.analysis import Analysis
from calib.exec.plan.layout import RowLayout


class Choice(NamedTuple):
    """How one tensor would be recorded."""

    tensor: TensorInfo
    how: str
    """"tap", "shortcut", "constant" or "skip"."""
    why: str


class Plan(NamedTuple):
    """What `calib.record` would do."""

    inputs: list[InputSpec]
    """What the data must supply."""
    choices: list[Choice]
    """For every tensor, in graph order."""
    segments: int
    """The steps of the main graphs, for inputs of nominal size."""


@public
def plan(
    model: ModelSource,
    *,
    minmax_only: bool = False,
    only: Only = None,
    providers: Providers = None,
    custom_ops: Libraries = (),
    memory: float | str | None = None,
) -> Plan:
    """Say how each tensor of a model would be recorded, or why it would not, without running anything."""
    executor = opening.executor(model, opening.settings(minmax_only, memory, providers, custom_ops, only=only))
    prepared = executor.plan
    tapped = [prepared.catalog.tensors[rows[0]].name for rows in prepared.tap_rows]
    own = {prepared.catalog.tensors[row].key for rows in prepared.tap_rows for row in rows}
    choices = [choice for analysis in prepared.analyses for choice in _choices(analysis, own, tapped)]
    steps = sum(len(prepared.program(model).scheduler.schedule().steps) for model in range(len(prepared.analyses)))
    return Plan(executor.inputs, choices, steps)


def _choices(analysis: Analysis, own: set[Key], tapped: list[str]) -> list[Choice]:
    def choose(tensor: TensorInfo, layout: RowLayout) -> Choice:
        if tensor.constant:
            return Choice(tensor, "constant", "computed once")
        if tensor.key in own:
            return Choice(tensor, "tap", "")
        return Choice(tensor, "shortcut", f"follows from {', '.join(tapped[view.tap] for view in layout.views)}")

    choices = {
        tensor.key: choose(tensor, layout) for tensor, layout in zip(analysis.tensors, analysis.layouts, strict=True)
    }
    choices.update({tensor.key: Choice(tensor, "skip", tensor.skipped) for tensor in analysis.skipped})
    return [choices[entry.key] for entry in analysis.index.entries]
