"""A model that is quantized in any chosen places and float in all others.

Both graphs are cut at the tensors that they share. Each stretch between cuts can then run as either model has it,
whatever the quantizer did there: Q/DQ pairs, integer operators, rescaled channels or packed weights.
"""

from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xxhash

from calib.comparison.interface import Interface
from calib.comparison.pairing import FlatGraph, Subprogram
from calib.exec.graph import elements, operators
from calib.exec.graph.load import extent
from calib.exec.graph.nodes import Node

Values = dict[str, Any]
"""By their names in the quantized model, and in the float model's types."""


class Culprit(NamedTuple):
    """A tensor of the float model that is rounded, or that a quantized layer gives."""

    name: str
    operator: str
    cause: str
    """"activation" or "layer"."""


Site = tuple[Culprit, ...]
"""What is switched as one. It has several layers where the tensors between them were rescaled."""


@dataclass
class _Stretch:
    nodes: list[Node]
    """The quantized model's."""
    outputs: list[str]
    reads: list[str] = field(default_factory=list)
    """What either form reads."""
    site: Site = ()
    """Empty where the two models are alike."""
    float_nodes: list[Node] = field(default_factory=list)
    float_inputs: dict[str, str] = field(default_factory=dict)
    """For each tensor that the float form reads, the value that stands for it."""
    rounded: Subprogram | None = None
    exact: Subprogram | None = None
    """None if the float form only passes its input on."""


class Hybrid:
    """`shared` gives, for values of the quantized model, the float tensor that each stands for."""

    def __init__(
        self,
        reference: FlatGraph,
        quantized: FlatGraph,
        interface: Interface,
        shared: Mapping[str, str],
        outputs: Sequence[str],
    ) -> None:
        self._reference, self._quantized, self._interface = reference, quantized, interface
        self._shared, self._outputs = shared, list(outputs)
        self._file_names = {entry.value: entry.name for entry in reversed(reference.index.entries)}
        self._stretches = self._needed(list(self._cut()))
        self._last_reads = {value: at for at, stretch in enumerate(self._stretches) for value in stretch.reads}
        self._last_reads |= dict.fromkeys(outputs, len(self._stretches))
        for stretch in self._stretches:
            stretch.outputs = [value for value in stretch.outputs if value in self._last_reads]
            stretch.rounded = quantized.open(stretch.nodes, stretch.outputs)
            computed = [shared[value] for value in stretch.outputs if shared[value] not in stretch.float_inputs]
            if stretch.site and computed:
                stretch.exact = reference.open(stretch.float_nodes, list(dict.fromkeys(computed)))
        self.sites = list(dict.fromkeys(stretch.site for stretch in self._stretches if stretch.site))
        """In running order."""

    def trace(self, feed: Values, quantized: bool = False) -> Iterator[Values]:
        """Each stretch's results, with everything in float or everything quantized."""
        values = dict(feed)
        for at, stretch in enumerate(self._stretches):
            results = self._run(stretch, values, quantized)
            values |= results
            self._forget(values, stretch, at)
            yield results

    def run(self, baseline: Values, sites: Collection[Site]) -> Values:
        """The outputs with only `sites` quantized. What they do not reach is taken from the float `baseline`."""
        changed: Values = {}
        values = ChainMap(changed, baseline)
        for at, stretch in enumerate(self._stretches):
            if stretch.site in sites or not changed.keys().isdisjoint(stretch.reads):
                changed |= self._run(stretch, values, stretch.site in sites)
                self._forget(changed, stretch, at)
        return {name: values[name] for name in self._outputs}

    def local_results(self, baseline: Values) -> Iterator[tuple[Site, Values]]:
        """What each site gives when it is quantized, and its inputs are exact."""
        return ((each.site, self._run(each, baseline, True)) for each in self._stretches if each.site)

    def work(self, baseline: Values) -> float:
        """The rough cost of one run, in multiply-adds. Storing a value costs about 100 of those, and a call 10^6."""
        total = 0.0
        for stretch in self._stretches:
            arrays = [baseline[value] for value in stretch.outputs if isinstance(baseline[value], np.ndarray)]
            total += 1e6 + 100 * sum(array.size for array in arrays)
            for node in stretch.float_nodes if arrays else ():
                weights = [self._reference.index.weights.get(value) for value in node.inputs[:2]]
                if node.operator in operators.WEIGHTED and (dims := next((w.dims for w in weights if w), None)):
                    channels = dims[0] if len(dims) > 2 else dims[-1]
                    total += arrays[0].size * float(np.prod(dims)) / max(channels, 1)
        return total

    def _run(self, stretch: _Stretch, values: Mapping[str, Any], quantized: bool) -> Values:
        if stretch.site and not quantized:
            tensors = {tensor: values.get(value) for tensor, value in stretch.float_inputs.items()}
            tensors |= stretch.exact.run(tensors) if stretch.exact else {}
            return {value: tensors[self._shared[value]] for value in stretch.outputs}
        assert stretch.rounded
        feed = {
            value: _typed(self._interface.encoded(value, values.get(value)), self._quantized, value)
            for value in stretch.rounded.inputs
        }
        results = self._interface.decoded(stretch.rounded.run(feed))
        return {value: _typed(result, self._reference, self._shared[value]) for value, result in results.items()}

    def _forget(self, values: Values, stretch: _Stretch, at: int) -> None:
        for value in stretch.reads:
            if self._last_reads[value] == at:
                values.pop(value, None)

    def _cut(self) -> Iterator[_Stretch]:
        """A stretch for each node that gives shared tensors. Consecutive ones in which the models are alike are one."""
        known = {value for value in self._shared if value not in self._quantized.producers}
        stand_ins = {self._shared[value]: value for value in known}
        alike: list[_Stretch] = []
        for node in self._quantized.nodes:
            if not (outputs := [value for value in node.outputs if value in self._shared]):
                continue
            stretch = _Stretch(self._quantized.between(known, outputs), outputs)
            reads = self._quantized.inputs_of(stretch.nodes)
            # The float form reads what the quantized one does: a tensor after its rounding, or before.
            sources = ChainMap({self._shared[value]: value for value in reads if value in known}, stand_ins)
            tensors = [self._shared[value] for value in outputs]
            stretch.float_nodes = self._reference.between(sources, tensors)
            if _signature(self._reference, stretch.float_nodes) == _signature(self._quantized, stretch.nodes):
                alike.append(stretch)
            else:
                yield from self._joined(alike)
                needs = [*self._reference.inputs_of(stretch.float_nodes), *(t for t in tensors if t in sources)]
                stretch.float_inputs = {tensor: sources.get(tensor, tensor) for tensor in needs}
                stretch.reads = list(dict.fromkeys([*reads, *stretch.float_inputs.values()]))
                stretch.site, alike = self._culprits(stretch.float_nodes, tensors[0]), []
                yield stretch
            known.update(outputs)
            for tensor, value in zip(tensors, outputs, strict=True):
                stand_ins.setdefault(tensor, value)
        yield from self._joined(alike)

    def _joined(self, stretches: list[_Stretch]) -> Iterator[_Stretch]:
        if stretches:
            nodes = list(dict.fromkeys(node for stretch in stretches for node in stretch.nodes))
            outputs = [value for stretch in stretches for value in stretch.outputs]
            yield _Stretch(nodes, outputs, self._quantized.inputs_of(nodes))

    def _needed(self, stretches: list[_Stretch]) -> list[_Stretch]:
        wanted, kept = set(self._outputs), []
        for stretch in reversed(stretches):
            if not wanted.isdisjoint(stretch.outputs):
                wanted.update(stretch.reads)
                kept.append(stretch)
        return kept[::-1]

    def _culprits(self, nodes: list[Node], tensor: str) -> Site:
        graph = self._reference
        inner = (each for node in nodes for body in node.bodies.values() for each in body.walk())
        layers = [
            Culprit(self._file_names.get(output, output), node.proto.op_type, "layer")
            for node in (*nodes, *inner)
            if node.operator in operators.LAYERS | operators.LOOKUPS
            and not graph.constants.isdisjoint(node.inputs[: 1 if node.operator in operators.LOOKUPS else 2])
            and (output := next(filter(None, node.outputs))) not in graph.constants
            and elements.element(graph.types[output]) in elements.FLOATS
        ]
        operator = graph.producers[tensor].proto.op_type if tensor in graph.producers else "Input"
        return tuple(layers) or (Culprit(self._file_names.get(tensor, tensor), operator, "activation"),)


def _signature(graph: FlatGraph, nodes: list[Node]) -> tuple[list[str], list[bytes]]:
    """Equal for nodes that a quantizer left alone."""
    every = [*nodes, *(each for node in nodes for body in node.bodies.values() for each in body.walk())]
    digests = []
    for weight in filter(None, (graph.index.weights.get(value) for node in every for value in node.inputs)):
        if weight.external_data:
            digests.append(graph.index.model.external_digests[extent(weight)])
        else:
            digests.append(xxhash.xxh3_128_digest(weight.raw_data or weight.SerializeToString()))
    return sorted(node.operator for node in every), sorted(digests)


def _typed(array: Any, graph: FlatGraph, value: str) -> Any:
    """One model may hold a tensor in float16, and the other in float32."""
    code = graph.types[value].tensor_type.elem_type
    with np.errstate(over="ignore"):  # What float16 cannot hold becomes Inf, as it would in the model.
        return np.asarray(array, elements.dtype(code)) if code in elements.NATIVE_FLOATS else array
