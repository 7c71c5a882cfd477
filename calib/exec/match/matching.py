"""Tie a dump to a model file, tensor by tensor.

Tensors with equal fingerprints are the same computation. Where an optimizer has rewritten the graph, the *probe*
decides: a summary of each tensor on a synthetic input, which the dump holds for its model and is computed for the file.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from calib.core.catalog import TensorInfo
from calib.core.dump import Dump, Tensor
from calib.core.errors import CalibError
from calib.core.histogram import Floats
from calib.core.patterns import LEFT_OUT
from calib.exec.graph.load import Model, load
from calib.exec.plan.analysis import Analysis
from calib.exec.run import runtime
from calib.exec.run.execution_plan import DEFAULT_MEMORY, ExecutionPlan, PlanOptions
from calib.exec.stats import probe
from calib.exec.stats.probe import COUNT, KERNEL, MAX, MEAN, MIN, RMS, WEIGHTS

TOLERANCE = 1e-4
"""How far rounding may move a mean, as a share of the root mean square."""
HALF_TOLERANCE = 5e-3
"""The same in a model that computes in 16 bits or fewer."""
EXTREMES_FACTOR = 4
"""A min or max may move this many times as far, as a share of the largest magnitude: its rounding is not averaged."""

_BOUNDS = ("Clip", "Min", "Max")

Pairs = list[tuple[TensorInfo, list[Tensor]]]


@dataclass(frozen=True)
class Match:
    """The float tensors of a file."""

    pairs: Pairs
    """Each with the recorded tensors that have its values. Where there are several, a range must cover them all."""
    files: list[Path]
    """The file, and those of its weights."""

    @cached_property
    def tensors(self) -> dict[str, list[Tensor]]:
        """The recorded tensors by the names that they have in the file."""
        named: dict[str, list[Tensor]] = {}
        for info, tensors in self.pairs:
            if tensors:
                named.setdefault(info.name, []).extend(tensors)
        return named

    @property
    def unmatched(self) -> list[str]:
        """The names of those that no recorded tensor stands for, such as the steps that an optimizer put in."""
        return list(dict.fromkeys(info.name for info, tensors in self.pairs if not tensors))


def match(dump: Dump, path: Path, model: int | None = None, custom_ops: Sequence[Path] = ()) -> Match:
    """Refuse a file that computes something else than the dump's model, or than every one of a pipeline's."""
    models = {at: info for at, info in enumerate(dump.catalog.models) if model in (None, at)}
    if not all(info.digest for info in models.values()):
        raise CalibError(f"ONE's min/max files do not say what was computed, so {path} cannot be checked against one")
    loaded, tensors = load(path), dump.tensors()
    recorded = {at: [tensor for tensor in tensors if tensor.key.model == at] for at in models}
    fits = {
        at: [(t.info._replace(key=t.key._replace(model=0)), [t]) for t in recorded[at]]
        for at, info in models.items()
        if info.digest == loaded.digest
    }
    if not fits:
        options = PlanOptions(runtime.configure(None, custom_ops), True, DEFAULT_MEMORY, True)
        positions = _reorder_inputs(loaded, dump, list(models))
        file, causes = _Candidate(ExecutionPlan([loaded], options)), []
        kept = dump.probe if dump.probe is not None and dump.probe.shape[1:] == (len(probe.COLUMNS),) else None
        left_out = {info.fingerprint for info in dump.catalog.skipped if info.skipped == LEFT_OUT}
        for at, info in models.items():
            try:
                fits[at] = [
                    (_at_own_position(info, positions), found)
                    for info, found in _pair(file, recorded[at], kept, left_out)
                ]
            except CalibError as error:
                causes.append(f"{error} (against {info.name})" if len(models) > 1 else str(error))
        if not fits:
            raise CalibError(f"{path} is not the model that was recorded: {'; '.join(causes)}. Record it anew")
    if len(fits) > 1:
        raise CalibError(f"{path} fits the models {' and '.join(map(str, fits))} of the dump: pick one with --model")
    [pairs] = fits.values()
    return Match(pairs, loaded.files)


def _reorder_inputs(loaded: Model, dump: Dump, models: list[int]) -> dict[str, int]:
    """Sort the file's inputs into their recorded order, if it has the same names. Give their positions before that."""
    inputs = loaded.proto.graph.input
    positions = {input_.name: position for position, input_ in enumerate(inputs)}
    infos = [*dump.catalog.tensors, *dump.catalog.skipped]
    orders = ({info.name: info.key.position for info in infos if info.key[:3] == ("inputs", at, 0)} for at in models)
    order = next((order for order in orders if order.keys() == positions.keys()), positions)
    inputs.sort(key=lambda input_: order[input_.name])
    return positions


def _at_own_position(info: TensorInfo, positions: dict[str, int]) -> TensorInfo:
    fed = info.key[:3] == ("inputs", 0, 0)
    return info._replace(key=info.key._replace(position=positions[info.name])) if fed else info


class _Candidate:
    """The model that is checked. It runs only if fingerprints leave some tensors unmatched."""

    def __init__(self, prepared: ExecutionPlan) -> None:
        self.plan, self.analysis = prepared, prepared.analyses[0]

    @cached_property
    def probe(self) -> Floats:
        return probe.summarize(self.plan)


def _pair(file: _Candidate, recorded: list[Tensor], kept: Floats | None, left_out: set[str]) -> Pairs:
    """`left_out` has the fingerprints of the tensors that the recorded model had, and --only left out."""
    infos, by_fingerprint = file.analysis.tensors, _grouped(recorded, "fingerprint")
    found = [_prefer_namesakes(info, by_fingerprint.get(info.fingerprint, [])) for info in infos]
    unresolved = [
        row for row, info in enumerate(infos) if not (found[row] or info.constant or info.fingerprint in left_out)
    ]
    if unresolved:
        values = None if kept is None else _ProbeComparison(file, recorded, kept)
        if not values or not values.comparable:
            first = infos[unresolved[0]].name
            raise CalibError(f"{first!r} differs by fingerprint, and no synthetic input runs on both models")
        for row in unresolved:
            found[row] = _prefer_namesakes(infos[row], values.equals(row))
        # A tensor that an optimizer added leads on to one that was recorded. If unmatched tensors lead all the way
        # to an output, the model computes something else.
        reaching = _reaching_outputs(file.analysis, {row for row in unresolved if not found[row]})
        for row in unresolved:
            if row in reaching or values.changed(row, found[row]):
                raise CalibError(f"{infos[row].name!r} is the first tensor that differs")
        if lone := _lone_clips(file.analysis, values, recorded):
            raise CalibError(f"{lone[0]!r} is the first tensor that differs: it is clipped in one model only")
    return list(zip(infos, found, strict=True))


def _grouped(tensors: list[Tensor], field: str) -> dict[str, list[Tensor]]:
    groups: dict[str, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault(getattr(tensor.info, field), []).append(tensor)
    return groups


def _prefer_namesakes(info: TensorInfo, equals: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in equals if tensor.name == info.name] or equals


class _ProbeComparison:
    """The probes of a file and of a recorded model, side by side."""

    def __init__(self, file: _Candidate, recorded: list[Tensor], kept: Floats) -> None:
        self._infos, self._recorded, self._ours = file.analysis.tensors, recorded, file.probe
        self._recorded_probe, self._named = kept, _grouped(recorded, "name")
        self._theirs = self._recorded_rows(recorded)
        self._same_operations = [i.operator for i in self._infos] == [tensor.operator for tensor in recorded]
        self._low_precision = any(tensor.info.element_type not in ("float32", "float64") for tensor in recorded)

    @property
    def comparable(self) -> bool:
        """Whether both ran, and on inputs of one size: a model whose open axes were fixed gets another."""
        fed = [row for row, info in enumerate(self._infos) if info.key[:3] == ("inputs", 0, 0)]
        sizes = self._recorded_rows([tensor for tensor in self._recorded if tensor.key.kind == "inputs"])[:, COUNT]
        alike = all(size in sizes for size in self._ours[fed, COUNT] if size > 0)
        return alike and all((rows[:, COUNT] > 0).any() for rows in (self._ours, self._theirs))

    def equals(self, row: int) -> list[Tensor]:
        """The recorded tensors that took the values that one of the file's took."""
        own = self._ours[row]
        allowed = np.zeros(WEIGHTS)
        allowed[[MEAN, RMS]], allowed[[MIN, MAX]] = own[RMS], EXTREMES_FACTOR * max(-own[MIN], own[MAX])
        allowed *= HALF_TOLERANCE if self._low_precision else TOLERANCE
        close = (np.abs(self._theirs[:, :WEIGHTS] - own[:WEIGHTS]) <= allowed).all(axis=1)
        equals = [self._recorded[at] for at in np.flatnonzero(close)]
        # Unrelated tensors can both be uniform, as after Relus that gave only zeros. Then the names must agree too.
        is_uniform = own[MIN] == own[MAX] and (own[COUNT] > 1 or not own[MIN])
        return [tensor for tensor in equals if not is_uniform or tensor.name == self._infos[row].name]

    def changed(self, row: int, found: list[Tensor]) -> bool:
        """Whether a tensor that both models have differs in its weights or values, even if the outputs agree."""
        info, own = self._infos[row], self._ours[row]
        if self._same_operations:
            # Nothing was folded, so no weight has cause to change. Operations may have changed places, though.
            same = [t for t in found or self._recorded if t.operator == info.operator]
            if same and own[WEIGHTS] not in self._recorded_rows(same)[:, WEIGHTS]:
                return True
        if not found:
            namesakes = self._recorded[row : row + 1] if self._same_operations else self._named.get(info.name, [])
            return own[COUNT] in self._recorded_rows(namesakes)[:, COUNT]
        # A MatMul that becomes a Gemm may have its matrix transposed.
        kernels = self._recorded_rows([t for t in found if info.operator != "Gemm" or t.operator == "Gemm"])[:, KERNEL]
        return bool(own[KERNEL] and len(kernels) and kernels.all() and own[KERNEL] not in kernels)

    def _recorded_rows(self, tensors: list[Tensor]) -> Floats:
        return self._recorded_probe[[tensor.row for tensor in tensors]]


def _lone_clips(analysis: Analysis, values: _ProbeComparison, recorded: list[Tensor]) -> list[str]:
    """The Clips that only one model has. The probe's values do not show them if they stay within the bounds."""
    if all(tensor.operator != "Clip" for tensor in [*analysis.tensors, *(t.info for t in recorded)]):
        return []
    added, clips, kept = [], {}, set[int]()
    for row, (info, value) in enumerate(zip(analysis.tensors, analysis.values, strict=True)):
        equals, node = values.equals(row), analysis.index.producers.get(value)
        clips.update({tensor.row: tensor.name for tensor in equals if tensor.operator == "Clip"})
        # An operator of another domain may have a Clip fused into it.
        if node and (node.operator in _BOUNDS or "." in node.operator):
            kept.update(tensor.row for tensor in equals)
        if info.operator == "Clip" and equals and all(tensor.operator not in _BOUNDS for tensor in equals):
            added.append(info.name)
    return [*added, *(name for row, name in clips.items() if row not in kept)]


def _reaching_outputs(analysis: Analysis, unmatched: set[int]) -> set[int]:
    """Those of the rows that reach an output through no matched tensor."""
    rows = {analysis.values[row]: row for row in sorted(unmatched, reverse=True)}
    seen = set(analysis.values) - rows.keys()
    stack, reaching = list(analysis.index.main.outputs), set()
    while stack:
        if (value := stack.pop()) not in seen:
            seen.add(value)
            reaching |= {rows[value]} if value in rows else set()
            if node := analysis.index.producers.get(value):
                stack += [*node.reads, *(result for body in node.bodies.values() for result in body.outputs)]
    return reaching
