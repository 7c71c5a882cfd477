"""Bridge the ways in which a quantized model's inputs and outputs may differ from the float model's."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import numpy_helper

from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError
from calib.exec.graph import elements, operators
from calib.exec.graph.nodes import Index, Node

IO_METADATA = "calib.io"
"""The key under which a model gives the scale and zero point of its integer inputs and outputs, as JSON."""


class PortEncoding(NamedTuple):
    """An integer q at an input or an output stands for (q - zero_point) * scale."""

    scale: float
    zero_point: int


class Interface:
    """Turns the float model's feeds into the quantized model's, and its outputs back."""

    def __init__(self, reference: Index, quantized: Index) -> None:
        self._quantized, self._name = quantized, quantized.model.path.name
        ours, theirs = (dict(zip(i.main.inputs, i.main.input_types, strict=True)) for i in (reference, quantized))
        self._shapes = {name: elements.shape(type_) for name, type_ in theirs.items()}
        self._input_types: dict[str, np.dtype[Any]] = {}
        self._output_types: dict[str, np.dtype[Any]] = {}
        self._encodings: dict[str, PortEncoding] = {}
        for name, type_ in theirs.items():
            if name in ours:
                self._bridge(name, "input", elements.element(ours[name]), elements.element(type_))
            elif name not in quantized.weights and not type_.HasField("optional_type"):
                raise CalibError(f"{self._name} takes the input {name!r}, and {reference.model.path.name} does not")
        ours, theirs = (dict(zip(i.main.outputs, i.main.output_types, strict=True)) for i in (reference, quantized))
        for name in ours.keys() & theirs.keys():
            self._bridge(name, "output", elements.element(ours[name]), elements.element(theirs[name]))

    def narrowed(self, specs: Sequence[InputSpec]) -> list[InputSpec]:
        """The float model's inputs, with each size that the quantized model has fixed."""
        found = []
        for spec in specs:
            fixed = self._shapes.get(spec.name)
            if fixed is not None and spec.shape is not None:
                sizes = list(zip(spec.shape, fixed, strict=False))
                if len(fixed) != len(spec.shape) or any(type(a) is type(b) is int and a != b for a, b in sizes):
                    shapes = f"{list(fixed)}, and the float model with {list(spec.shape)}"
                    raise CalibError(f"{self._name} takes the input {spec.name!r} with the shape {shapes}")
                fixed = tuple(theirs if isinstance(theirs, int) else ours for ours, theirs in sizes)
            found.append(spec if fixed is None else spec._replace(shape=fixed))
        return found

    def feed(self, feed: Feed) -> Feed:
        """A sample as the quantized model takes it."""
        return {name: self.encoded(name, value) for name, value in feed.items() if name in self._shapes}

    def encoded(self, name: str, value: Any) -> Any:
        """One input as the quantized model takes it."""
        if (dtype := self._input_types.get(name)) is None:
            return value
        if encoding := self._encodings.get(name):
            limits = np.iinfo(dtype)
            value = np.clip(np.rint(value / np.float32(encoding.scale)) + encoding.zero_point, limits.min, limits.max)
        return np.asarray(value, dtype)

    def decoded(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """The quantized model's outputs in the float model's types."""
        found = dict(outputs)
        for name in self._output_types.keys() & outputs.keys():
            value = outputs[name]
            if encoding := self._encodings.get(name):
                value = (value.astype(np.float32) - encoding.zero_point) * encoding.scale
            found[name] = np.asarray(value, self._output_types[name])
        return found

    def _bridge(self, name: str, side: str, ours: int, theirs: int) -> None:
        if ours == theirs or not ours or not theirs:
            return
        wanted, given = elements.dtype(ours), elements.dtype(theirs)
        if wanted.kind == "f" and given.kind in "iu":
            if not (encoding := self._declared(name) or self._from_graph(name, side)):
                raise CalibError(f"the {side} {name!r} of {self._name} is {given}, and nothing gives its scale")
            self._encodings[name] = encoding
        elif wanted.kind.replace("u", "i") != given.kind.replace("u", "i"):
            raise CalibError(f"the {side} {name!r} is {given} in {self._name}, and {wanted} in the float model")
        if side == "input":
            self._input_types[name] = given
        else:
            self._output_types[name] = wanted

    def _declared(self, name: str) -> PortEncoding | None:
        try:
            entry = json.loads(metadata(self._quantized).get(IO_METADATA, "{}")).get(name)
            return entry and PortEncoding(float(entry["scale"]), int(entry["zero_point"]))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CalibError(f"the metadata {IO_METADATA!r} of {self._name} is damaged: {error!r}") from error

    def _from_graph(self, name: str, side: str) -> PortEncoding | None:
        """From the first DequantizeLinear or the last QuantizeLinear, past operators that only move values."""
        index, moving = self._quantized, operators.RESHAPING | operators.PERMUTING | {"Identity"}

        def neighbour(value: str) -> Node | None:
            if side == "output":
                return index.producers.get(value)
            readers = (node for node in index.main.nodes if node.inputs[:1] == [value])
            return next((node for node in readers if node.operator != "Shape"), None)

        node = neighbour(name)
        while node and node.operator in moving:
            node = neighbour(node.inputs[0] if side == "output" else node.outputs[0])
        if not node or node.proto.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            return None
        parameters: list[NDArray[Any]] = []
        for value in filter(None, node.inputs[1:]):
            if value not in index.weights or np.prod(index.weights[value].dims) != 1:
                return None
            parameters.append(numpy_helper.to_array(index.weights[value]))
        return PortEncoding(float(parameters[0].item()), int(parameters[1].item()) if parameters[1:] else 0)


def metadata(index: Index) -> dict[str, str]:
    """A model's `metadata_props`."""
    return {entry.key: entry.value for entry in index.model.proto.metadata_props}
