"""What `calib.quantize` returns: every decision with its reason, and what was measured."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from calib.comparison.scorecard import Scorecard, strict_json
from calib.core.findings.finding import counted, listed
from calib.quant.graph.model import label
from calib.quant.integer.placement import LOOKED_UP
from calib.quant.plan import QuantPlan
from calib.quant.search.search import Outcome

if TYPE_CHECKING:
    from pandas import DataFrame

_NAMED = 3
"""A line of the summary names so many layers, and counts the rest."""


class LayerDecision(NamedTuple):
    """What one layer got."""

    name: str
    operator: str
    mode: str
    """"integer", "weight-only" or "float"."""
    reason: str
    """Why it is not "integer"."""
    weights: int
    """How many it has. Weights that several layers share count for the first."""
    work: float
    """Its multiply-adds in a sample."""
    input: str
    input_encoding: dict[str, Any] | None
    weight_encoding: dict[str, Any] | None
    smoothed: bool
    bias_corrected: bool
    harm: float
    """The predicted noise at the outputs from its weights and its input. It ranks, and is no measure of accuracy."""


class TensorDecision(NamedTuple):
    """What one activation got, if it is rounded or was spared that."""

    name: str
    source: str
    """Its name in the float model. It differs where smoothing rescaled the tensor."""
    encoding: dict[str, Any] | None
    reason: str
    harm: float | None


class Measurement(NamedTuple):
    """The written file against the user's own, on samples."""

    scorecard: Scorecard
    held_back: bool
    """Whether the samples had no part in the recording or in any choice."""
    original_latency: float
    """In seconds, for a sample."""
    latency: float
    threads: int


@dataclass(frozen=True, repr=False)
class Quantization:
    """What `calib.quantize` did. Printing it gives the command's summary."""

    files: list[Path]
    """The model, then the file of its weights if it needs one."""
    size: int
    original_size: int
    target: str
    formats: str
    settings: dict[str, Any]
    decisions: list[LayerDecision]
    tensors: list[TensorDecision]
    notes: list[str] = field(default_factory=list)
    outcome: Outcome | None = None
    """Of the search, if there was one."""
    measured: Measurement | None = None
    """None from a dump alone."""
    random: bool = False
    """Whether the recorded or the measured samples were made up."""

    @property
    def layers(self) -> list[str]:
        """The names of those whose weights are quantized."""
        return list(dict.fromkeys(each.name for each in self.decisions if each.mode != "float"))

    @property
    def weight_only(self) -> dict[str, list[str]]:
        """Those among them that compute in float, by reason."""
        return self._by_reason("weight-only")

    @property
    def floats(self) -> dict[str, list[str]]:
        """The layers whose weights stay in float, by reason."""
        return self._by_reason("float")

    @property
    def in_8_bits(self) -> list[str]:
        """The layers whose weights have 8 bits."""
        types = {each.name: each.weight_encoding["type"] for each in self.decisions if each.weight_encoding}
        return [name for name, dtype in types.items() if dtype.endswith("8")]

    @property
    def smoothed(self) -> list[str]:
        """The layers whose input's channels were evened out."""
        return [each.name for each in self.decisions if each.smoothed]

    @property
    def share(self) -> float:
        """Of all layers' weights, by number, that are quantized."""
        return _share((each.weights, each.mode != "float") for each in self.decisions)

    @property
    def share_in_8_bits(self) -> float:
        """Of all layers' multiply-adds, that have an 8-bit input."""
        return _share((each.work, (each.input_encoding or {}).get("type", "").endswith("8")) for each in self.decisions)

    def lines(self) -> list[str]:
        """The summary that the command prints."""
        sizes = f"{self.size / 1e6:,.2f} MB, from {self.original_size / 1e6:,.2f} MB"
        lines = [f"Wrote {' and '.join(map(str, self.files))} ({sizes}) for {self.target}: {self.formats}."]
        work = f"; {self.share_in_8_bits:.1%} of the multiply-adds have 8-bit inputs" * (self.share_in_8_bits > 0)
        smoothed = f"; smoothed {len(self.smoothed):,}" * bool(self.smoothed)
        bits = "integers" if self.settings["block_size"] else "8 bits"
        count = counted(len(self.layers), "layer")
        lines.append(f"Quantized {count}, with {self.share:.1%} of all layers' weights{work}{smoothed}.")
        stored = {why: names for why, names in self.weight_only.items() if why != LOOKED_UP}
        lines += [f"Stored in {bits} but computed in float, {why}: {_listed(n)}." for why, n in stored.items()]
        if self.settings["block_size"] and (wide := self.in_8_bits):
            lines.append(f"With 8-bit weights: {_listed(wide)}.")
        lines += [f"Left in float, {why}: {_listed(names)}." for why, names in self.floats.items()]
        if dynamic := [each.source for each in self.tensors if each.encoding and each.encoding["dynamic"]]:
            lines.append(f"Scaled at run time: {_listed(dynamic)}.")
        return [*lines, *self.notes, *(self.outcome.lines() if self.outcome else ()), *self.verdict()]

    def verdict(self) -> list[str]:
        """What was measured, or how to measure it."""
        if not self.measured:
            return [f"Accuracy was not measured. To measure it, run: calib compare MODEL {self.files[0]} DATA"]
        card, held_back, before, after, threads = self.measured
        samples = counted(card.samples, "held-back sample" if held_back else "sample")
        caution = "" if held_back else " that helped to shape it, so others may do worse"
        speed = (
            f"{after * 1e3:.3g} ms for a sample on {counted(threads, 'thread')}, {after / before:.2f} of float's time"
        )
        return [f"Measured on {samples}{caution}:", *(f"  {line}" for line in (*card.lines(), *card.notes, speed))]

    def as_json(self) -> dict[str, Any]:
        """Everything, as strict JSON values, in which Inf is 1e308."""
        measured = self.measured and self.measured._asdict() | {"scorecard": self.measured.scorecard.as_json()}
        shares = {"share": self.share, "share_in_8_bits": self.share_in_8_bits}
        sizes = {"files": list(map(str, self.files)), "size": self.size, "original_size": self.original_size}
        return strict_json(
            {"summary": self.lines(), **sizes, "target": self.target, "settings": self.settings, **shares}
            | {"notes": self.notes, "search": self.outcome and self.outcome._asdict(), "measured": measured}
            | {"random": self.random, "layers": [each._asdict() for each in self.decisions]}
            | {"tensors": [each._asdict() for each in self.tensors]}
        )

    def to_pandas(self) -> "DataFrame":
        """A row for each layer."""
        from calib.io.pages import verdict

        return verdict.frame(self.as_json())

    def _repr_html_(self) -> str:
        from calib.io.pages import verdict

        return verdict.notebook(self.as_json())

    def __repr__(self) -> str:
        return "\n".join(line if line.isprintable() else repr(line)[1:-1] for line in self.lines())

    def _by_reason(self, mode: str) -> dict[str, list[str]]:
        return _by_reason((each.reason, each.name) for each in self.decisions if each.mode == mode)


class Quantizations(dict[str, Quantization]):
    """What `calib.quantize` did to each model of a pipeline, by its name in the output folder."""

    def lines(self) -> list[str]:
        """Each model's summary."""
        return [line for each in self.values() for line in ("", *each.lines())][1:]

    def as_json(self) -> dict[str, Any]:
        """Everything, as strict JSON values."""
        return {"models": {name: each.as_json() for name, each in self.items()}}

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.values()))


def layer_decisions(plan: QuantPlan) -> list[LayerDecision]:
    """In running order."""
    found, counted = [], set[str]()
    for layer, decided in plan.layers.items():
        edge = plan.edges[layer.input] if decided.mode == "integer" else None
        rounded = decided.weights and decided.weights.encoding.as_json() | {"method": decided.weights.method}
        input_harm = plan.harms[edge.grid] / len(plan.edges[edge.grid].readers) if edge else 0.0
        source = plan.input_encoding(layer).as_json() if edge else None
        if own := plan.rounds_own_input(layer):
            source = {"type": "int8", "block": plan.config.block_size, "dynamic": True}
        integer = own or (decided.block_bits and layer.kind == "table")
        found.append(
            LayerDecision(
                name=layer.name,
                operator=layer.node.operator,
                mode="integer" if integer else decided.mode,
                reason="" if integer else decided.reason,
                weights=0 if layer.weight_name in counted or decided.tied_to else layer.weight.size,
                work=plan.work(layer),
                input=layer.input,
                input_encoding=source,
                weight_encoding=rounded,
                smoothed=decided.smoothed,
                bias_corrected=decided.bias_shift is not None,
                harm=input_harm + (decided.weight_harm if rounded else 0.0),
            )
        )
        counted.add(layer.weight_name)
    return found


def tensor_decisions(plan: QuantPlan) -> list[TensorDecision]:
    """Those that are rounded, and then those that were kept from it."""
    found = []
    for name, edge in plan.edges.items():
        pin = plan.pin(name)
        usual = "as a layer's input" if not edge.integer_source else "so that its producer runs in integers"
        reason = (
            f"shared with {edge.grid}" if edge.grid != name else pin.reason if pin else plan.pins.wide.get(name, usual)
        )
        source = plan.profiles[name].observed.source if name in plan.profiles else name
        found.append(TensorDecision(name, source, plan.encoding(name).as_json(), reason, plan.harms.get(name)))
    spared = {name: pin for name, pin in plan.pins.tensors.items() if pin.form == "float"}
    return found + [TensorDecision(name, name, None, pin.reason, None) for name, pin in spared.items()]


def formats(plan: QuantPlan) -> str:
    """The number formats in use, in words."""
    if any(each.block_bits == 4 for each in plan.layers.values()):
        rounded = "activations in 8 bits, scaled at run time"
        activations = rounded if any(map(plan.rounds_own_input, plan.layers)) else "float activations"
        return f"4-bit weights in blocks of {plan.config.block_size}, {activations}"
    types = " and ".join(sorted({plan.encoding(name).dtype for name in plan.edges}, key=len)) or "float"
    limits = {each.weights.encoding.levels[1] for each in plan.layers.values() if each.weights}
    reduced = ", in 7 bits so that sums cannot saturate" * (min(limits) < 127)
    unit = "tensor" if plan.config.per_tensor else "channel"
    unit = "block" if any(each.block_bits for each in plan.layers.values()) else unit
    symmetric = "symmetric " * (plan.config.symmetric and bool(plan.edges))
    return f"{symmetric}{types} activations, {plan.target.weight_type} weights per {unit}{reduced}"


def integer_notes(plan: QuantPlan, ports: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """On a target that is all integer: how the widths are mixed, what stays in float, and the integer `ports`."""
    if not plan.target.all_integer:
        return []
    notes, layers = [], {layer.node for layer in plan.layers}
    if wide := sum(each.bits == 16 for each in plan.encodings.values()):
        conversions = counted(len(set(plan.conversions.values())), "conversion")
        notes.append(f"{wide:,} of {len(plan.encodings):,} tensors have 16 bits, with {conversions}.")
    floats = _by_reason(
        (why, f"{node.operator} {label(node)}") for node, why in plan.floats.items() if node not in layers
    )
    notes += [f"These operations stay in float, {why}: {_listed(names)}." for why, names in floats.items()]
    notes += ["Every operation runs in integers."] * (not plan.floats)
    for name, port in ports.items():
        notes.append(f"{name} is {port['type']}, with scale {port['scale']:.9g} and zero point {port['zero_point']}.")
    return notes


def refusal(plan: QuantPlan) -> str:
    """Why a plan has nothing to quantize."""
    floats = _by_reason((decided.reason, layer.name) for layer, decided in plan.layers.items())
    causes = "; ".join(f"left in float, {why}: {_listed(names)}" for why, names in floats.items())
    cause = causes or "it has no Conv, MatMul or Gemm with constant weights, and no embedding table"
    return f"nothing in {plan.graph.model.path} can be quantized: {cause}"


def _by_reason(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for reason, name in dict.fromkeys(pairs):
        found.setdefault(reason, []).append(name)
    return found


def _share(parts: Iterable[tuple[float, bool]]) -> float:
    sizes = list(parts)
    return sum(size for size, counts in sizes if counts) / (sum(size for size, _ in sizes) or 1)


def _listed(names: list[str]) -> str:
    return listed(names[:_NAMED], len(names))
