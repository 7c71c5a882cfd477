"""What a dump knows about its models before any sample runs."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

from calib.core.errors import CalibError
from calib.core.keys import Key

MASK_FLOOR = -4096.0
"""In a tensor that has a mask role, values at or below this are the mask's fill."""


class ModelInfo(NamedTuple):
    """One model of the pipeline."""

    name: str
    """The file's name, without its folder."""
    digest: str
    """Of the file and its external weights."""


class SubgraphInfo(NamedTuple):
    """The main graph, a body of a control-flow operator, or one call of a local function."""

    model: int
    subgraph: int
    parent: int
    """The subgraph that holds the owning operation; -1 for the main graph."""
    operation: int
    """The owning operation's position in the parent; -1 for the main graph."""
    role: str
    """"main", "function", or the attribute that holds it: "then_branch", "else_branch", "body"."""
    name: str


class TensorInfo(NamedTuple):
    """One graph input or operation output."""

    key: Key
    name: str
    operator: str = ""
    """The operator that produces it; empty for a graph input."""
    element_type: str = "float32"
    """NumPy's name for it."""
    fingerprint: str = ""
    """A hash of the computation that gives it, blind to names."""
    channel_axis: int | None = None
    mask_role: str = ""
    """On the way to a Softmax: "mask" if made of inputs, constants and logic alone, else "scores". Otherwise empty."""
    constant: bool = False
    skipped: str = ""
    """Why it is not recorded; empty if it is."""
    layer_input: bool = False
    """Whether a layer multiplies it by weights along `channel_axis`."""


@dataclass(frozen=True)
class Catalog:
    """The models and their tensors. A tensor's position in `tensors` is its *row* in every array of statistics."""

    models: list[ModelInfo]
    subgraphs: list[SubgraphInfo]
    tensors: list[TensorInfo]
    """The recorded ones in graph order: a subgraph comes just before the outputs of the operation that owns it."""
    skipped: list[TensorInfo]
    outputs: dict[tuple[int, int, int], int]
    """(model, subgraph, IO) of each recorded graph output, to its row."""

    @cached_property
    def masked(self) -> dict[int, int]:
        """The row of each tensor with a mask role, to its column in `SampleRows.unmasked_min`."""
        rows = (row for row, tensor in enumerate(self.tensors) if tensor.mask_role)
        return {row: column for column, row in enumerate(rows)}

    @cached_property
    def rows_by_name(self) -> dict[str, list[int]]:
        """A name has several rows when sibling bodies, calls of one function or models of a pipeline share it."""
        rows: dict[str, list[int]] = {}
        for row, tensor in enumerate(self.tensors):
            rows.setdefault(tensor.name, []).append(row)
        return rows

    @property
    def listed_models(self) -> str:
        """Their positions and names, for a message."""
        return ", ".join(f"{position} ({info.name})" for position, info in enumerate(self.models))

    def position(self, model: int | str) -> int:
        """Of the model that `--model` names: by its position, or its file's name."""
        found = [at for at, (name, _) in enumerate(self.models) if str(model) in (str(at), name, PurePath(name).stem)]
        if len(found) != 1:
            raise CalibError(f"--model {model} does not pick one of the dump's models: {self.listed_models}")
        return found[0]
