"""For `calib.quantize`: open one model with its dump or its data, and then quantize it."""

import warnings
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from calib.api import opening
from calib.api.data import folder_options, inherit_options, open_dataset
from calib.api.opening import PathLike
from calib.api.plan_files import PlanFiles
from calib.core.dataset import Dataset
from calib.core.dump import Dump, Tensor
from calib.core.errors import CalibError
from calib.core.wiring import Wiring
from calib.exec.graph import signature
from calib.exec.graph.nodes import Index
from calib.exec.match import matching
from calib.exec.run.execution_plan import forget
from calib.exec.run.executor import Executor, Settings
from calib.exec.run.parallelism import cpus
from calib.exec.run.state import State
from calib.exec.stats import workers as threads
from calib.quant.config import Config
from calib.quant.job import Evidence, Job
from calib.quant.prepare import fixed_shapes
from calib.quant.prepare.prepared import is_quantized
from calib.quant.search.goal import Goal
from calib.quant.search.progress import Status, Watcher
from calib.quant.search.samples import Split
from calib.quant.search.trial import Metric
from calib.quant.summary import Quantization
from calib.runs.journal import Journal
from calib.stats import Stats

_SEARCHED, _FOR_REPAIRS = 2048, 32
"""The most samples that are kept in memory for a search, and in case the result is broken."""


@dataclass(frozen=True)
class Request:
    """The arguments of `calib.quantize` that hold for each of its models."""

    source: Any
    """A `Stats`, or the data to record."""
    config: Config
    settings: Settings
    goal: Goal
    search: bool
    metric: Metric | None
    which: int | str | None
    workers: int | None
    save_stats: PathLike | None
    plan_files: PlanFiles | None
    force: bool
    watch: Watcher
    data_options: Mapping[str, Any]
    home: Path | None
    """The models' folder, whose tokenizer or preprocessor reads the data."""

    @property
    def stats(self) -> Stats | None:
        """None if the data is yet to be recorded."""
        return self.source if isinstance(self.source, Stats) else None


class OpenedModel:
    """Opening refuses bad input and finds the files that will be read, before any long work starts.

    `data` holds the samples that go with a dump, if there are any.
    """

    def __init__(self, path: Path, data: Any, request: Request) -> None:
        self.path, self.request = path, request
        stats, settings = request.stats, request.settings
        self.executor = Executor(Wiring([path]), replace(settings, carry={}, fixed={}) if stats else settings)
        self.index = self.executor.plan.analyses[0].index
        if is_quantized(self.index):
            raise CalibError(f"{path} is already quantized: start from the float model")
        self.state = _state(self.index, self.executor, stats.dump, settings) if stats else self.executor.state
        self.notes: list[str] = []
        self.dataset: Dataset | None = None
        if not stats or data is not None or request.data_options.get("random"):
            self.dataset = self._open_data(data if stats else request.source)
        self.inputs = [*self.executor.files, *(self.dataset.files if self.dataset else ())]

    def quantize(self, out: Path) -> Quantization:
        """Record the data unless there is a dump, and write the model. This can be done once."""
        request, options, evidence = self.request, self.executor.plan.options, self._evidence()
        if stats := request.stats:
            dump = stats.dump
            position = None if request.which is None else dump.catalog.position(request.which)
            recorded = matching.match(dump, self.path, position, request.settings.custom_ops).tensors
            if evidence:
                evidence.split.draw()
        else:
            assert evidence
            dump = self._record(evidence.split)
            recorded = {name: [Tensor(dump, row) for row in rows] for name, rows in dump.catalog.rows_by_name.items()}
        del self.executor
        forget(self.index.model)
        if evidence and evidence.search and not evidence.split.held:
            name = evidence.split.dataset.info.name
            raise CalibError(f"a search needs at least 2 samples, one to confirm its result; {name} has fewer")
        runtime, config = replace(options.runtime, threads=cpus()), request.config
        if request.goal.asked:  # Then measurements decide what is spared, and may spare less than a prediction would.
            config = replace(config, skip=config.skip | {"precision"})
        job = Job(self.index, dump, recorded, self.state, config, runtime, request.watch, evidence is not None)
        result = job.run(out, evidence)
        saved = [request.plan_files.write(job, self.inputs)] if request.plan_files else []
        return replace(result, notes=self.notes + result.notes + saved)

    def _open_data(self, data: Any) -> Dataset:
        """With the user's options, over those of the recording, over those that the model's folder implies."""
        stats, home, options = self.request.stats, self.request.home, dict(self.request.data_options)
        if stats:
            recorded = stats.dump.datasets[0].options if stats.dump.datasets else "{}"
            options, self.notes, differences = inherit_options(recorded, data, options, [self.path, *stats.files])
            for sentence in differences:
                warnings.warn(sentence, stacklevel=5)
        implied = folder_options(home, data, options.get("pattern")) if home else {}
        # Samples are read in the shapes that the quantized model will have, as far as those are known by now.
        config = self.request.config
        recorded_shapes, needed_by = (
            (stats.dump.shapes, config.target.title * config.target.all_integer) if stats else (None, "")
        )
        sizes = fixed_shapes.settled(
            signature.inputs(self.index), config.shapes, recorded_shapes, needed_by, self.state.fixed
        )
        return open_dataset(
            data,
            fixed_shapes.narrowed(
                self.state.inputs, {spec.name: sizes[spec.name] for spec in self.state.inputs if spec.name in sizes}
            ),
            **implied | options,
        )

    def _evidence(self) -> Evidence | None:
        if not self.dataset:
            return None
        request, goal = self.request, self.request.goal
        searching = request.search or request.stats is not None or request.metric is not None
        labelled = any(request.data_options.get(name) is not None for name in ("labels", "classes"))
        kept, memory = _SEARCHED if searching or goal.asked else _FOR_REPAIRS, self.executor.plan.options.memory
        split = Split(self.dataset, self.state, memory, kept, labelled or goal.max_drop is not None)
        return Evidence(split, searching, goal, request.metric)

    def _record(self, split: Split) -> Dump:
        """All the samples but those that are held back."""
        request, count = self.request, split.dataset.count and split.dataset.count - (split.wanted or 0)
        if request.workers is not None and request.workers < 1:
            raise CalibError(f"--workers must be at least 1, not {request.workers}")
        executor = self.executor.suited(count)
        journal = Journal(executor.plan)
        with closing(threads.run(executor, split.rest(), request.workers or executor.workers, {}, count)) as batches:
            for batch in batches:
                journal.add(batch)
                request.watch(Status("Recording", journal.samples, count))
        dump = opening.bare_dump(executor, journal.totals(), journal.rows(), split.dataset.info)
        if request.save_stats is not None:
            Stats(opening.completed(self.executor, dump)).save(request.save_stats, force=request.force)
        return dump


def _state(index: Index, executor: Executor, dump: Dump, settings: Settings) -> State:
    """What the user gave, and otherwise what the recording had."""
    specs, results = signature.inputs(index), executor.plan.outputs(0)
    names = {spec.name for spec in specs}
    fixed = {name: value for name, value in dump.fixed_inputs.items() if name in names}
    carry = {out: name for out, name in dump.options.get("carry", {}).items() if out in results and name in names}
    given = State(specs, results, {}, settings.fixed).fixed
    return State(specs, results, settings.carry or carry, fixed | given)
