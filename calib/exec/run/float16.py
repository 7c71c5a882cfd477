"""Make a float16 graph round where ONNX Runtime does, wherever it is cut and tapped.

On the CPU, most operators have no float16 kernel. ONNX Runtime runs them in float32, and hands float32 from one to the
next, so the square of 300 in an RMSNorm does not overflow. It would if it left one session for another as float16.
Taps change the rounding too. So we ask ONNX Runtime where it rounds in the whole graph, and write that out: each node
that it *promotes* to float32 works on float32 twins of its values, and Casts give the float16 values to taps and to
the other nodes.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnxruntime as ort
from onnx import NodeProto, TensorProto, helper

from calib.exec.graph import elements, fragment, inference
from calib.exec.graph.nodes import Graph, Node
from calib.exec.plan.analysis import Analysis
from calib.exec.run.providers import CPU
from calib.exec.run.runtime import Runtime

_NAMES_A_TYPE = {"dtype", "output_dtype", "precision"}
"""Attributes that may tie an operator to float16."""


def as_computed(analysis: Analysis, runtime: Runtime) -> Analysis:
    """A copy of `analysis` to run in its place, with the same taps. It is `analysis` itself if there is no float16."""
    halves = {value for value, type_ in analysis.types.items() if type_.tensor_type.elem_type == TensorProto.FLOAT16}
    if not halves or runtime.provider_names != [CPU]:
        return analysis
    rewriter = _Promoter(analysis, runtime, halves)
    main = rewriter.graph(analysis.index.main)
    producers = {value: node for node in main.walk() for value in node.outputs if value}
    index = replace(analysis.index, main=main, producers=producers)
    return replace(analysis, index=index, types=rewriter.types, taps=rewriter.taps)


class _Promoter:
    def __init__(self, analysis: Analysis, runtime: Runtime, halves: set[str]) -> None:
        self._analysis, self._runtime, self._halves = analysis, runtime, halves
        self._constants = analysis.index.constants()
        self.types = dict(analysis.types)
        self.taps: dict[Graph, dict[str, int]] = {}

    def graph(self, graph: Graph) -> Graph:
        """A copy of a graph in which the promotions are written out."""
        candidates = {node for node in graph.nodes if self._can_promote(node)}
        compiled = self._compile(graph) if candidates else []
        native = {(n.op_type, n.output[0]): {*n.input, *n.output} for n in compiled if n.op_type != "Cast" and n.output}
        rounded = _always_rounded(compiled)
        nodes: list[Node] = []
        twins: dict[str, str] = {}

        def widened(value: str) -> str:
            if value in self._halves and value not in twins:
                twins[value] = self._twin(value)
                nodes.append(_cast(value, twins[value], TensorProto.FLOAT))
            return twins.get(value, value)

        for node in graph.nodes:
            touched = native.get((node.proto.op_type, node.outputs[0]), set()) if node in candidates else set()
            if node not in candidates or touched & self._halves:
                nodes.append(replace(node, bodies={role: self.graph(body) for role, body in node.bodies.items()}))
                continue
            inputs = [widened(value) for value in node.inputs]
            results = {value: self._twin(value) for value in node.outputs if value in self._halves}
            outputs = [results.get(value, value) for value in node.outputs]
            if node.operator == "Cast" and results:
                nodes.append(_cast(inputs[0], outputs[0], TensorProto.FLOAT))
            else:
                nodes.append(replace(node, inputs=inputs, outputs=outputs))
            nodes += [_cast(twin, value, TensorProto.FLOAT16) for value, twin in results.items()]
            twins |= {value: twin for value, twin in results.items() if value not in rounded}
        copy = replace(graph, nodes=nodes)
        self.taps[copy] = self._analysis.taps.get(graph, {})
        return copy

    def _can_promote(self, node: Node) -> bool:
        values = [value for value in (*node.inputs, *node.outputs) if value]
        halves = [value for value in values if elements.element(self.types[value]) == TensorProto.FLOAT16]
        return (
            (not self._halves.isdisjoint(node.inputs) or (node.operator == "Cast" and bool(halves)))
            and self._halves.issuperset(halves)  # None is in a sequence or an optional.
            and self._constants.isdisjoint(node.outputs)
            and node.proto.domain in ("", "ai.onnx", "com.microsoft")
            and node.operator != "BitCast"
            and not any(a.name in _NAMES_A_TYPE or a.type == a.GRAPH for a in node.proto.attribute)
        )

    def _twin(self, value: str) -> str:
        """A new float32 value of the same shape."""
        twin = f"{value}#float32#{len(self.types)}"
        self.types[twin] = helper.make_tensor_type_proto(TensorProto.FLOAT, elements.shape(self.types[value]))
        return twin

    def _compile(self, graph: Graph) -> Sequence[NodeProto]:
        """The nodes that ONNX Runtime makes of a graph with no taps. Control flow and large weights are left out."""
        index = self._analysis.index
        plain = [node for node in graph.nodes if not node.bodies]
        proto = fragment.write(index, plain, inference.outside(index, plain, self.types), hollow=True)
        produced = {value for node in plain for value in node.outputs}
        wanted = [*graph.outputs, *(value for node in graph.nodes if node.bodies for value in node.reads)]
        if not (outputs := [value for value in dict.fromkeys(wanted) if value in produced]):
            return []
        proto.graph.output.extend(helper.make_value_info(v, elements.shapeless(self.types[v])) for v in outputs)
        options = self._runtime.options(index.model.folder)
        # The last level would rename values as it changes their layout.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        with TemporaryDirectory(prefix="calib-") as folder:
            options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
            self._runtime.start(proto.SerializeToString(), options, index.model.path)
            return onnx.load(options.optimized_model_filepath, load_external_data=False).graph.node


def _always_rounded(compiled: Sequence[NodeProto]) -> set[str]:
    """The values of which no unrounded twin is in use: a kernel gives them as float16, or all readers take them so."""
    readers = Counter(value for node in compiled for value in node.input)
    widened_again = {node.input[0] for node in compiled if node.op_type == "Cast"}
    return widened_again | {
        value for node in compiled if node.op_type != "Cast" or readers[node.input[0]] == 1 for value in node.output
    }


def _cast(source: str, target: str, to: int) -> Node:
    return Node(helper.make_node("Cast", [], [], to=to), "Cast", [source], [target])
