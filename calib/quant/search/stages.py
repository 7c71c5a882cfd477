"""Run a graph a stage at a time over all the samples, so that only one stage's weights are ever loaded."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from onnx import TypeProto, helper

from calib.core.dataset import Feed
from calib.exec.graph.nodes import Graph, Node
from calib.exec.run.runtime import Runtime
from calib.exec.run.threads import side_by_side
from calib.exec.run.whole import WholeModel
from calib.quant.graph import proto
from calib.quant.graph.constant import Constant
from calib.quant.graph.model import ModelGraph
from calib.quant.graph.storage import ArrayStore


def applies(graph: ModelGraph, names: Sequence[str], feed: Feed) -> bool:
    """Whether these tensors lie in the main graph, and nothing but tensors would pass from one stage to the next."""
    containers = any("Sequence" in node.operator or "Optional" in node.operator for node in graph.nodes())
    numbers = all(isinstance(value, np.ndarray) and value.dtype.kind in "biuf" for value in feed.values())
    return numbers and not containers and all(graph.home(name) is graph.main for name in names)


def _reads(nodes: list[Node]) -> list[str]:
    """Every tensor that these operations read, in their bodies too."""
    bodies = (body for node in Graph([], [], nodes).walk() for body in node.bodies.values())
    direct = (name for node in Graph([], [], nodes).walk() for name in (node.inputs if node.bodies else node.reads))
    return [*direct, *(name for body in bodies for name in body.outputs)]


class Stages:
    """`wanted` names the tensors that each stage gives. What later ones need goes to disk past `memory` bytes."""

    def __init__(
        self, graph: ModelGraph, wanted: list[list[str]], feeds: Sequence[Feed], runtime: Runtime, memory: int
    ) -> None:
        self._graph, self._wanted, self._runtime, self._memory = graph, wanted, runtime, memory
        nodes = [node for node in graph.nodes() if graph.home(node) is graph.main]
        ends = {name: position for position, node in enumerate(nodes, 1) for name in node.outputs}
        cuts = np.maximum.accumulate([0, *(max(ends.get(name, 0) for name in names) for names in wanted)])
        self._nodes = [nodes[start:stop] for start, stop in pairwise(cuts)]
        self._last_use = {
            name: stage for stage, names in enumerate(wanted) for name in (*names, *_reads(self._nodes[stage]))
        }
        self._held = [graph.defaults | {name: Constant.of(value) for name, value in feed.items()} for feed in feeds]

    def run(self, stage: int, together: int) -> Iterator[list[Feed]]:
        """The stage's tensors for each sample, of which so many run side by side and come `together`.

        Stages must be run in order, and to their end.
        """
        nodes, wanted, store = self._nodes[stage], self._wanted[stage], ArrayStore(self._memory)
        made = [name for node in nodes for name in node.outputs if name]
        inputs = list(dict.fromkeys(name for name in _reads(nodes) if name in self._held[0]))
        handed_on = [name for name in made if self._last_use.get(name, 0) > stage]
        outputs = list(dict.fromkeys([*filter(set(made).__contains__, wanted), *handed_on]))
        runtime = replace(self._runtime, threads=max(self._runtime.threads // together, 1))
        model = self._open(nodes, inputs, outputs, runtime) if outputs else None

        def run_sample(position: int) -> Feed:
            held = self._held[position]
            values = model.run({name: np.asarray(held[name].load()) for name in inputs}) if model else {}
            kept = {name: each for name, each in held.items() if self._last_use.get(name, 0) > stage}
            # A result may be a view of the session's memory.
            self._held[position] = kept | {name: store.keep(values[name].copy()) for name in handed_on}
            return {name: values[name] if name in values else held[name].load() for name in wanted}

        positions = range(len(self._held))
        for start in positions[::together]:
            yield side_by_side(run_sample, positions[start : start + together], together)

    def _open(self, nodes: list[Node], inputs: list[str], outputs: list[str], runtime: Runtime) -> WholeModel:
        graph, types = self._graph, []
        for name in inputs:
            shapes = {held[name].shape for held in self._held}
            code = helper.np_dtype_to_tensor_dtype(self._held[0][name].dtype)
            types.append(helper.make_tensor_type_proto(code, shapes.pop() if len(shapes) == 1 else None))
        part = Graph(inputs, outputs, nodes, [], types, [TypeProto()] * len(outputs))
        constants = {name: graph.constants[name] for name in _reads(nodes) if name in graph.constants}
        return proto.open_model(ModelGraph(graph.model, part, constants, graph.opsets), runtime)
