"""A pipeline's models, prepared once in a process."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from calib.core.catalog import Catalog, ModelInfo
from calib.core.dataset import Feed, InputSpec
from calib.core.histogram import Floats
from calib.core.patterns import TensorFilter
from calib.exec.graph import elements, indexing, signature
from calib.exec.graph.load import Model
from calib.exec.plan.analysis import Analysis, analyse
from calib.exec.plan.layout import Layout
from calib.exec.run import float16, functions
from calib.exec.run.program import Observer, Program
from calib.exec.run.runtime import Runtime

DEFAULT_MEMORY = 2 << 30
SEGMENTS_IN_BUDGET = 8
CACHED_PLANS = 2
"""A plan holds its model's weights, so few are kept."""


@dataclass(frozen=True)
class PlanOptions:
    """Everything besides the models on which a plan depends."""

    runtime: Runtime
    minmax_only: bool
    memory: int
    shortcuts: bool
    """Without them every tensor is tapped, as hooks need."""
    only: TensorFilter | None = None


class ExecutionPlan:
    """What is recorded of some models, and the programs that run them. Safe across threads."""

    def __init__(self, models: Sequence[Model], options: PlanOptions) -> None:
        self.options = options
        self.analyses: list[Analysis] = []
        self.tap_rows: list[list[int]] = []
        """For each tap, the rows of the tensors that are its very value."""
        self._first_rows, self._first_subgraphs = [0], [0]
        for position, model in enumerate(models):
            functions.drop_shadowed(model.proto, options.runtime)
            index = indexing.index(model, position)
            analysis = analyse(
                index, options.runtime, len(self.tap_rows), not options.minmax_only, options.shortcuts, options.only
            )
            self.analyses.append(analysis)
            self.tap_rows += [[self._first_rows[-1] + row for row in rows] for rows in analysis.rows.values()]
            self._first_rows.append(self._first_rows[-1] + len(analysis.tensors))
            self._first_subgraphs.append(self._first_subgraphs[-1] + len(index.subgraphs))
        rows = [row for analysis in self.analyses for row in analysis.layouts]
        self.layout = Layout(rows, len(self.tap_rows), not options.minmax_only)
        if options.only is not None:
            options.only.check(self.catalog.tensors)
        self._runnable = [float16.as_computed(analysis, options.runtime) for analysis in self.analyses]
        self.constants: dict[Program, Any] = {}
        """What observers have worked out once from each program's constants."""
        self.probe: Floats | None = None
        """What `probe.summarize` gave."""
        self.lock = threading.RLock()
        self._programs: dict[tuple[int, frozenset[str]], Program] = {}

    @cached_property
    def catalog(self) -> Catalog:
        """The tensors, as the dump lists them."""
        indexes = [analysis.index for analysis in self.analyses]
        tensors = [tensor for analysis in self.analyses for tensor in analysis.tensors]
        rows = {tensor.key: row for row, tensor in enumerate(tensors)}
        return Catalog(
            [ModelInfo(index.model.path.name, index.model.digest) for index in indexes],
            [subgraph for index in indexes for subgraph in index.subgraphs],
            tensors,
            [tensor for analysis in self.analyses for tensor in analysis.skipped],
            {io: rows[key] for index in indexes for io, key in index.outputs.items() if key in rows},
        )

    def inputs(self, model: int) -> list[InputSpec]:
        """What a model takes, in the file's order."""
        return signature.inputs(self.analyses[model].index)

    def outputs(self, model: int) -> list[str]:
        """The names of a model's outputs, in the file's order."""
        return self.analyses[model].index.main.outputs

    def subgraphs(self, program: Program) -> list[int]:
        """The positions in the catalog of the subgraphs that run when `program` does."""
        first = self._first_subgraphs[self._runnable.index(program.analysis)]
        return [first + number for number in program.graph.subgraphs]

    def program(self, model: int, overridden: frozenset[str] = frozenset()) -> Program:
        """The main graph of a model, for samples that supply the initializers in `overridden`."""
        if (model, overridden) not in self._programs:
            analysis, limit = self._runnable[model], self.options.memory // SEGMENTS_IN_BUDGET
            constants = analysis.index.constants(overridden)
            program = Program(analysis, analysis.index.main, self.options.runtime, limit, constants)
            self._programs.setdefault((model, overridden), program)
        return self._programs[model, overridden]

    def bind(self, model: int, feed: Feed) -> tuple[Program, dict[str, Any]]:
        """The program that runs a model on `feed`, and the values to give it."""
        analysis = self.analyses[model]
        weights, values = analysis.index.weights, {}
        for name in analysis.index.main.inputs:
            if name in feed or name not in weights:
                widened = analysis.types[name].tensor_type.elem_type in elements.WIDENED
                values[name] = feed[name].astype(np.float32) if widened else feed.get(name)
        return self.program(model, frozenset(name for name in values if name in weights)), values

    def run(self, model: int, feed: Feed, observer: Observer) -> list[Any]:
        """Run a model once, and give its outputs. They may share memory with `feed`, or with the plan's constants."""
        program, values = self.bind(model, feed)
        codes = (self.analyses[model].types[name].tensor_type.elem_type for name in self.outputs(model))
        results = zip(program.run(values, observer), codes, strict=True)
        return [array.astype(elements.dtype(code)) if code in elements.WIDENED else array for array, code in results]


_cache: OrderedDict[object, ExecutionPlan] = OrderedDict()
_cache_lock = threading.Lock()


def prepare(models: Sequence[Model], options: PlanOptions) -> ExecutionPlan:
    """A plan, from the cache if these models were prepared with these options lately."""
    key = tuple((model.digest, model.path, *model.stamps.items()) for model in models), options
    with _cache_lock:
        if key not in _cache:
            while len(_cache) >= CACHED_PLANS:
                _cache.popitem(last=False)
            _cache[key] = ExecutionPlan(models, options)
        _cache.move_to_end(key)
        return _cache[key]


def forget(model: Model) -> None:
    """Drop a model's own plans from the cache, so that the memory of their sessions can serve other work."""
    with _cache_lock:
        for key, plan in list(_cache.items()):
            if [analysis.index.model.digest for analysis in plan.analyses] == [model.digest]:
                del _cache[key]
