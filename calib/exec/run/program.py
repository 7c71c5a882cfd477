"""Run one graph, step by step, showing its tapped values to an observer."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol

from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from calib.core.errors import CalibError
from calib.exec.graph import elements
from calib.exec.graph.nodes import Graph, Node
from calib.exec.plan import cutting
from calib.exec.plan.analysis import Analysis
from calib.exec.plan.schedule import Schedule, ScheduledStep, Scheduler, Taps
from calib.exec.run import control
from calib.exec.run.providers import CPU
from calib.exec.run.runtime import Runtime
from calib.exec.run.segment import Segment


class Observer(Protocol):
    """Receives tapped values a segment at a time. For one with a true `explores`, each If runs both branches."""

    def enter(self, program: "Program") -> None:
        """A graph is about to run. Its constants are not shown: `Program.constant_values` gives them."""

    def observe(self, taps: Taps, values: Sequence[Any]) -> None:
        """Each tap's value: an array, a list of arrays, or None. Further values are to be ignored."""


def tapped_arrays(taps: Taps, values: Sequence[Any]) -> Iterator[tuple[int, NDArray[Any]]]:
    """Each array among the values, with the position of its tap: a sequence gives many, an empty optional none."""
    for position in range(len(taps.numbers)):
        value = values[position]
        for array in value if isinstance(value, list) else () if value is None else (value,):
            yield position, array


class Program:
    """A graph that is ready to run on any number of threads. Its sessions open on first use."""

    def __init__(self, analysis: Analysis, graph: Graph, runtime: Runtime, limit: int, constants: set[str]) -> None:
        self.analysis, self.graph, self.constants = analysis, graph, constants
        on_one_core = runtime.provider_names == [CPU] and runtime.threads == 1
        self.scheduler = Scheduler(analysis, graph, on_one_core, limit, constants)
        self._segments: dict[ScheduledStep, Segment] = {}
        self._runtime, self._limit, self._taps = runtime, limit, analysis.taps.get(graph, {})
        self._bodies = {
            node: {role: Program(analysis, body, runtime, limit, constants) for role, body in node.bodies.items()}
            for node in graph.nodes
            if node.bodies
        }
        self._first_run = threading.Lock()
        """Taken by the first thread to run the graph, and never released."""
        self._tapped_inputs = [value for value in self.scheduler.given if value in self._taps]
        self._input_taps = self.scheduler.taps(self._tapped_inputs)

    def run(self, values: dict[str, Any], observer: Observer) -> list[Any]:
        """Give the graph's outputs. `values` holds its inputs and captures, and is used up."""
        schedule = self.scheduler.schedule(values)
        if self._first_run.acquire(blocking=False):
            # The observer may now reduce large constants. Other threads open sessions meanwhile.
            observer.enter(self)
            self._open(schedule)
        else:
            self._open(schedule)
            observer.enter(self)
        observer.observe(self._input_taps, [values[value] for value in self._tapped_inputs])
        values.update(self._host_constants)
        for step, dead in schedule.steps:
            if step.controls:
                results = self._control(step.nodes[0], step.outputs, values, observer)
            else:
                results = self._segments[step].run(values)
            observer.observe(step.taps, results)
            for position, value in step.kept:
                values[value] = results[position]
            for value in dead:
                del values[value]
            del results
        return [values[value] for value in self.graph.outputs]

    def constant_values(self) -> Iterator[tuple[Taps, list[Any]]]:
        """Compute the tapped constants, a few at a time."""
        for names, arrays in self._compute([value for value in self._taps if value in self.constants]):
            yield self.scheduler.taps(names), arrays

    def _open(self, schedule: Schedule) -> None:
        """Threads that start together each open the sessions that no other is opening."""
        for step, _ in schedule.steps:
            if step not in self._segments and not step.controls:
                segment = Segment(
                    self.analysis, self._runtime, step.nodes, self.constants, step.outputs, small=schedule.small
                )
                self._segments.setdefault(step, segment).open(wait=False)  # Another thread may have come first.

    def _control(self, node: Node, outputs: list[str], values: dict[str, Any], observer: Observer) -> list[Any]:
        def run_body(role: str, inputs: list[Any]) -> list[Any]:
            body = self._bodies[node][role]
            inner = {value: values[value] for value in body.graph.captures if value not in self.constants}
            inner.update(zip(body.graph.inputs, inputs, strict=True))
            return body.run(inner, observer)

        inputs: list[Any] = [values[value] if value else None for value in node.inputs]
        results = control.TABLE[node.operator](node, self.analysis.types, inputs, run_body)
        if node.operator == "If" and getattr(observer, "explores", False):
            with suppress(CalibError):  # A branch need not be able to run when it is not taken.
                control.TABLE["If"](node, self.analysis.types, [~inputs[0]], run_body)
        return [results[node.outputs.index(value)] for value in outputs]

    @cached_property
    def _host_constants(self) -> dict[str, Any]:
        """Those that no segment computes for itself: the graph's outputs, and the inputs of control flow."""
        wanted = [*self.graph.outputs, *(value for node in self._bodies for value in node.inputs)]
        parts = self._compute([value for value in dict.fromkeys(wanted) if value in self.constants])
        return {name: array for names, arrays in parts for name, array in zip(names, arrays, strict=True)}

    def _compute(self, constants: list[str]) -> Iterator[tuple[list[str], list[Any]]]:
        weights, types = self.analysis.index.weights, self.analysis.types
        inline = {v: weights[v] for v in constants if v in weights and weights[v].data_location != TensorProto.EXTERNAL}
        for group in cutting.group(list(inline), types, self._limit):
            dtypes = {value: elements.host_dtype(inline[value].data_type) for value in group}
            yield group, [numpy_helper.to_array(inline[value]).astype(dtypes[value], copy=False) for value in group]
        for group in cutting.group([value for value in constants if value not in inline], types, self._limit):
            yield group, Segment(self.analysis, self._runtime, [], self.constants, group, optimize=False).run({})
