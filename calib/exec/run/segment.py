"""Run consecutive nodes in a session of their own."""

import threading
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

from onnx import ModelProto, TensorProto, TypeProto, helper

from calib.core.errors import CalibError
from calib.exec.graph import elements, fragment
from calib.exec.graph.nodes import Node
from calib.exec.plan.analysis import Analysis
from calib.exec.run.fixed_shapes import SessionPerShape
from calib.exec.run.runtime import Runtime


class Segment:
    """Gives `outputs` from `inputs`. It computes its own constants, so that ONNX Runtime folds them."""

    def __init__(
        self,
        analysis: Analysis,
        runtime: Runtime,
        nodes: Sequence[Node],
        constants: Collection[str],
        outputs: list[str],
        optimize: bool = True,
        small: bool = False,
    ) -> None:
        self.analysis, self.runtime, self.outputs = analysis, runtime, outputs
        self._start = partial(runtime.open, analysis.index.model, optimize=optimize, small=small)
        self.nodes, self.inputs = self._needed(set(nodes), constants)
        self._session: Any = None
        self._lock = threading.Lock()

    def open(self, wait: bool = True) -> None:
        """Open the session, unless that is done, or another thread is at it and we are not to `wait`."""
        if self._session is None and self._lock.acquire(wait):
            try:
                if self._session is None:
                    proto, fixed = self._write(), self.runtime.fixed_shapes
                    self._session = SessionPerShape(proto, self._start) if fixed else self._start(proto)
            finally:
                self._lock.release()

    def run(self, values: Mapping[str, Any]) -> list[Any]:
        """The arrays of `outputs`. Safe across threads."""
        self.open()
        try:
            arrays: list[Any] = self._session.run(self._fetches, {name: values[value] for name, value in self._feeds})
        except CalibError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise CalibError(f"ONNX Runtime failed to run {self.analysis.index.model.path.name}: {error}") from error
        return arrays

    def _needed(self, own: set[Node], constants: Collection[str]) -> tuple[list[Node], list[str]]:
        """The nodes that `outputs` depend on, in running order, and the values that they take from outside."""
        producers = self.analysis.index.producers
        nodes: dict[Node, None] = {}
        inputs: dict[str, None] = {}
        stack: list[str | Node] = list(reversed(self.outputs))
        while stack:
            item = stack.pop()
            if isinstance(item, Node):
                nodes[item] = None
            elif (node := producers.get(item)) and (node in own or item in constants):
                if node not in nodes:
                    stack += [node, *reversed(node.reads)]
            elif item not in constants:
                inputs[item] = None
        return list(nodes), list(inputs)

    def _write(self) -> ModelProto:
        index, types = self.analysis.index, self.analysis.types
        proto = fragment.write(index, self.nodes, {value: self._input_type(value) for value in self.inputs})
        graph = proto.graph
        for info in graph.input:
            if (code := info.type.tensor_type.elem_type) in elements.WIDENED:
                unsaturated: dict[str, Any] = {"saturate": 0} if code == TensorProto.FLOAT8E5M2 else {}
                graph.node.insert(0, helper.make_node("Cast", [_wide(info.name)], [info.name], to=code, **unsaturated))
                info.name, info.type.tensor_type.elem_type = _wide(info.name), TensorProto.FLOAT
        held = {weight.name for weight in graph.initializer}
        for value in self.outputs:
            if value in index.weights and value not in held:
                fragment.add_weight(index, proto, value)
            if types[value].tensor_type.elem_type in elements.WIDENED:
                graph.node.append(helper.make_node("Cast", [value], [_wide(value)], to=TensorProto.FLOAT))
                graph.output.append(helper.make_tensor_value_info(_wide(value), TensorProto.FLOAT, None))
            else:
                graph.output.add(name=value, type=elements.shapeless(types[value]))
        self._feeds = [(info.name, value) for info, value in zip(graph.input, self.inputs, strict=True)]
        self._fetches = [info.name for info in graph.output]
        return proto

    def _input_type(self, value: str) -> TypeProto:
        type_ = self.analysis.types[value]
        shape = elements.shape(type_)
        if shape is None or value in self.analysis.index.main.inputs:
            return type_
        # Inferred sizes can be wrong, as for pooling with ceil_mode, so only an image's channels are declared:
        # ONNX Runtime needs those to choose its fast blocked layout for convolutions.
        promised = [
            size if axis == 1 and len(shape) == 4 and isinstance(size, int) else None for axis, size in enumerate(shape)
        ]
        return helper.make_tensor_type_proto(type_.tensor_type.elem_type, promised)


def _wide(value: str) -> str:
    return f"{value}#float32"
