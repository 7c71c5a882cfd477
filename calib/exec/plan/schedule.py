"""Decide the steps by which a graph runs, for inputs of each size."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from calib.exec.graph import elements, inference
from calib.exec.graph.inference import Shape
from calib.exec.graph.nodes import Graph, Node
from calib.exec.plan import cutting, growth
from calib.exec.plan.analysis import Analysis
from calib.exec.plan.cutting import Span

NOMINAL_SIZE = 256
"""Stands for every open dimension but the first, when cuts are placed before any shape is known."""
UNBOUNDED_TAPS = 8
"""How many values of unknown size a segment may tap."""
SMALL_TENSOR_BYTES, HEAP_GAPS = 1 << 20, 48
"""Gaps between aligned blocks make a thread's heap up to `HEAP_GAPS` times as large as its largest tensor. That is
worth it only for tensors that stay in one core's cache."""


class Taps(NamedTuple):
    """The numbers of some taps. Their values are `plain` if all are float32 tensors straight from ONNX Runtime."""

    numbers: NDArray[np.int64]
    plain: bool = False


@dataclass(frozen=True, eq=False)
class ScheduledStep:
    """A segment or a control-flow node."""

    nodes: list[Node]
    controls: bool
    """Whether it is one If, Loop, Scan or SequenceMap."""
    outputs: list[str]
    """The tapped ones first."""
    taps: Taps
    kept: list[tuple[int, str]]
    """The outputs that later steps use, with their positions."""


class Schedule(NamedTuple):
    """How a graph runs on inputs of some size."""

    steps: list[tuple[ScheduledStep, list[str]]]
    """Each with the values that can be freed after it."""
    footprint: int
    """The estimated peak of memory for activations, in bytes."""
    volume: int
    """The estimated bytes of all tapped values."""
    small: bool
    """Whether its tensors may come from each thread's own heap: see `run.allocation`."""


class Scheduler:
    """The schedules of one graph, in which no segment of several nodes taps more than `limit` bytes."""

    def __init__(self, analysis: Analysis, graph: Graph, on_one_core: bool, limit: int, constants: set[str]) -> None:
        self._analysis, self._graph = analysis, graph
        self._constants, self._taps = constants, analysis.taps.get(graph, {})
        # Segments that fit the processor's cache pay only on one core. On a GPU each cut costs a transfer, and with
        # threads each session has a pool of its own.
        self._nominal_limit = min(cutting.CACHE_BYTES, limit) if on_one_core else limit
        # Each session holds its weights, so only a light model can afford other cuts for each size of input.
        self._light = analysis.index.weight_bytes < cutting.LIGHT_BYTES
        self._limit = self._nominal_limit if self._light else limit
        self._nodes = [node for node in graph.nodes if constants.isdisjoint(node.outputs)]
        self.given = [value for value in (*graph.inputs, *graph.captures) if value not in constants]
        self._unbounded = growth.unbounded(self._nodes, self.given) & self._taps.keys()
        self._heap_room = limit // 4 if on_one_core and not self._unbounded else -1
        self._reserve = limit if self._unbounded else 0
        types = {value: analysis.types[value] for value in self.given}
        self._declared = {v: elements.shape(type_) or () for v, type_ in types.items() if type_.tensor_type.elem_type}
        self._nominal = tuple(
            tuple(size if isinstance(size, int) else NOMINAL_SIZE if axis else 1 for axis, size in enumerate(shape))
            for shape in self._declared.values()
        )
        self._last_use = {value: position for position, node in enumerate(self._nodes) for value in node.reads}
        self._last_use.update(dict.fromkeys(graph.outputs, len(self._nodes)))
        self._steps: dict[Span, ScheduledStep | None] = {}
        self._schedules: dict[tuple[Shape, ...], Schedule] = {}
        self._lock = threading.Lock()

    def schedule(self, values: Mapping[str, Any] | None = None) -> Schedule:
        """The steps for these inputs, or for ones of nominal size. Open dimensions count by the next power of two."""
        shapes = self._nominal
        if values is not None:
            shapes = tuple(
                tuple([size if size in declared else 1 << max(size - 1, 0).bit_length() for size in values[v].shape])
                for v, declared in self._declared.items()
            )
        if shapes not in self._schedules:
            with self._lock:
                if shapes not in self._schedules:
                    self._schedules[shapes] = self._schedule(shapes)
        return self._schedules[shapes]

    def taps(self, values: list[str], plain: bool = False) -> Taps:
        """The taps of some of the graph's values."""
        return Taps(np.array([self._taps[value] for value in values], np.int64), plain)

    def _sizes(self, shapes: tuple[Shape, ...]) -> dict[str, int]:
        given = dict(zip(self._declared, shapes, strict=True))
        sizes = inference.sizes(self._analysis.index, self._graph.nodes, self._analysis.types, given)
        return sizes | {value: max(sizes[value], self._nominal_limit // UNBOUNDED_TAPS) for value in self._unbounded}

    @cached_property
    def _nominal_sizes(self) -> dict[str, int]:
        return self._sizes(self._nominal)

    @cached_property
    def _spans(self) -> list[Span]:
        weights = cutting.weigh(self._nodes, self._nominal_sizes, self._taps)
        return list(cutting.cut(self._nodes, weights, self._nominal_limit))

    def _schedule(self, shapes: tuple[inference.Shape, ...]) -> Schedule:
        sizes = self._nominal_sizes if shapes == self._nominal else self._sizes(shapes)
        weights = cutting.weigh(self._nodes, sizes, self._taps)
        live = {value: sizes.get(value, 0) for value in self.given}
        steps, footprint, largest = [], 0, 0
        spans = self._spans
        if spans and self._light:
            spans = list(cutting.join(self._nodes, spans, weights, self._limit))
        for start, stop in (part for span in spans for part in cutting.halve(span, weights, self._limit)):
            if (start, stop) not in self._steps:
                self._steps[start, stop] = self._step(start, stop)
            if step := self._steps[start, stop]:
                # A value that is not tapped takes memory too, for as long as its node runs.
                passing = max(sum(sizes[v] for v in node.outputs if v) for node in self._nodes[start:stop])
                footprint = max(footprint, sum(live.values()) + max(sum(sizes[v] for v in step.outputs), passing))
                largest = max(largest, passing)
                live.update({value: sizes[value] for _, value in step.kept})
                dead = [value for value in live if self._last_use.get(value, -1) < stop]
                live = {value: size for value, size in live.items() if self._last_use.get(value, -1) >= stop}
                steps.append((step, dead))
        small = largest <= min(SMALL_TENSOR_BYTES, self._heap_room // HEAP_GAPS)
        # As much again goes to untapped values, and to gaps in ONNX Runtime's arena.
        return Schedule(steps, 2 * max(footprint, self._reserve) + small * HEAP_GAPS * largest, sum(weights), small)

    def _step(self, start: int, stop: int) -> ScheduledStep | None:
        nodes = self._nodes[start:stop]
        produced = [value for node in nodes for value in node.outputs if value]
        tapped = [value for value in produced if value in self._taps]
        outputs = tapped + [v for v in produced if v not in self._taps and self._last_use.get(v, -1) >= stop]
        controls = bool(nodes[0].bodies)
        if not controls and not outputs:
            return None
        types = self._analysis.types
        plain = not controls and all(types[v].tensor_type.elem_type == TensorProto.FLOAT for v in tapped)
        kept = [(position, value) for position, value in enumerate(outputs) if self._last_use.get(value, -1) >= stop]
        return ScheduledStep(nodes, controls, outputs, self.taps(tapped, plain), kept)
