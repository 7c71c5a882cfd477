"""`calib.quantize`."""

import math
import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from calib.api import opening
from calib.api.data import inherit_options, open_dataset, set_files
from calib.api.load import as_stats
from calib.api.opening import Libraries, ModelSource, PathLike, Providers
from calib.core import shards
from calib.core.arguments import public
from calib.core.dataset import Dataset
from calib.core.dump import Dump, Tensor
from calib.core.errors import CalibError
from calib.core.wiring import Wiring
from calib.exec.graph import signature
from calib.exec.graph.nodes import Index
from calib.exec.match import matching
from calib.exec.run.executor import Executor, Settings
from calib.exec.run.parallelism import cpus
from calib.exec.run.state import State
from calib.exec.stats import workers as threads
from calib.io import kinds, outputs
from calib.io.pages import verdict
from calib.merging import MissingShardsWarning
from calib.quant.config import configure
from calib.quant.job import Evidence, Job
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


@public
def quantize(
    model: ModelSource,
    stats: Any,
    out: PathLike,
    *,
    data: Any = None,
    search: bool = False,
    min_sqnr: float | None = None,
    max_drop: float | None = None,
    metric: Metric | None = None,
    target: str = "cpu",
    activations: str | None = None,
    symmetric: bool | None = None,
    method: str | None = None,
    percentile: float | tuple[float, float] | None = None,
    include: Sequence[str] | str = (),
    exclude: Sequence[str] | str = (),
    overrides: Mapping[str, Any] | None = None,
    smooth: bool = True,
    skip: Collection[str] | str = (),
    which: int | str | None = None,
    save_stats: PathLike | None = None,
    report: PathLike | None = None,
    force: bool = False,
    workers: int | None = None,
    carry: Mapping[str, str] | None = None,
    set: Mapping[str, Any] | None = None,
    providers: Providers = None,
    custom_ops: Libraries = (),
    memory: float | str | None = None,
    progress: Callable[[int, int | None], None] | None = None,
    status: Watcher | None = None,
    **data_options: Any,
) -> Quantization:
    """Write a quantized model, and give an account of what was done and of how good it is.

    Args:
        model: The float model.
        stats: Its dump, or any data that `calib.record` takes. Data is recorded, but for some samples that are held
            back to measure the result.
        out: The file to write. Past 2 GB, its weights go beside it, under the same name with ".data" added.
        data: Samples for a search, when `stats` is a dump.
        search: Also fit the weights to the samples, and try other choices on them.
        min_sqnr, max_drop: Goals in dB and in points of accuracy. As little is left in float as meets them.
        metric: For the search to judge by, in place of SQNR. It takes the float model's outputs and a candidate's, each
            a list of {output name: array} by sample, and gives a number. Higher is better. If it has parameters called
            `labels` or `names`, they get each sample's.
        target: "cpu" for this machine, or another runtime: see docs/quantize.md.
        activations: An integer type, to round activations wherever that is safe; "dynamic", to find their scales at run
            time; or "float". By default the target decides for each layer.
        symmetric: Whether activations' ranges are centred on zero, in place of the target's choice.
        method, percentile: How ranges are chosen, as in `Stats.ranges`. By default, for the least harm to the outputs.
        include: Patterns of the only layers to quantize, by name, operator, output or weights.
        exclude: Patterns of layers to leave in float.
        overrides: {pattern of tensors: a type, "dynamic", "float" or (low, high)}.
        smooth: Whether wide channels' scale may move into the weights.
        skip: The names of passes to leave out.
        which: The model of a pipeline's dump, by position or file name, where several fit.
        save_stats: Where to save the dump, when data is recorded.
        report: Where to write the result as an HTML page.
        force: Replace whatever is at the outputs, unless this run reads it.
        workers: How many samples are recorded at once.
        carry, set: As for `calib.record`; by default, as recorded. An If that a fixed input decides is folded away.
        providers: On which candidates run, and the result is loaded.
        custom_ops: Libraries of custom operators.
        memory: The budget for activations and for the samples that are held. The default is 2G.
        progress: Called with how much of the present stage is done, and its total if that is known.
        status: Called with the stage's name and the best score too.
        **data_options: How data is read, as for `calib.record`. `data` is read as the dump's was, unless these differ.

    Raises:
        CalibError: For any bad input, if nothing can be quantized, and if the result is broken or misses its goal. A
            file that was at `out` stays as it was.
    """
    skipped = [*([skip] if isinstance(skip, str) else skip), *([] if smooth else ["smoothing"])]
    formats: dict[str, Any] = {"symmetric": symmetric, "method": method, "percentile": percentile}
    config = configure(
        target, activations, **formats, include=include, exclude=exclude, overrides=overrides, skip=skipped
    )
    goal, watch = _goal(min_sqnr, max_drop), _watcher(progress, status)
    loaded = as_stats(stats) if _is_dump(stats) else None
    if loaded and data is None and not data_options.get("random"):
        needing = {"--search": search or None, "--min-sqnr": min_sqnr, "--max-drop": max_drop, "metric": metric}
        _refuse(needing | data_options, "has no bearing without --data, the samples to measure on")
    elif not loaded:
        _refuse({"--data": data}, "goes with a dump: to search on the data that is recorded, give --search")
    if loaded:
        _refuse({"--save-stats": save_stats, "--workers": workers}, "has no bearing on a dump that is already recorded")

    path, settings = (
        opening.model_path(model),
        opening.settings(bool(loaded), memory, providers, custom_ops, carry, set),
    )
    executor = Executor(Wiring([path]), replace(settings, carry={}, fixed={}) if loaded else settings)
    index, options = executor.plan.analyses[0].index, executor.plan.options
    if is_quantized(index):
        raise CalibError(f"{path} is already quantized: start from the float model")
    state = _state(index, executor, loaded.dump, settings) if loaded else executor.state
    inputs, notes = [*executor.files, *set_files(set), *(loaded.files if loaded else ())], list[str]()
    dataset = None
    if not loaded:
        dataset = open_dataset(stats, state.inputs, **data_options)
    elif data is not None or data_options.get("random"):
        dataset, notes = _read_as_recorded(data, loaded, state, path, data_options)
    inputs += dataset.files if dataset else ()
    _check_outputs(Path(out), save_stats, report, inputs, force, bool(dataset and dataset.info.random))

    evidence = None
    if dataset:
        searching = search or bool(loaded) or metric is not None
        labelled = max_drop is not None or any(data_options.get(name) is not None for name in ("labels", "classes"))
        split = Split(dataset, state, options.memory, _SEARCHED if searching or goal.asked else _FOR_REPAIRS, labelled)
        evidence = Evidence(split, searching, goal, metric)
    if loaded:
        dump = loaded.dump
        for sentence in shards.missing(dump.datasets):
            warnings.warn(sentence, MissingShardsWarning, stacklevel=3)
        position = None if which is None else dump.catalog.position(which)
        recorded = matching.match(dump, path, position, settings.custom_ops).tensors
        if evidence:
            evidence.split.draw()
    else:
        count = split.dataset.count and split.dataset.count - (split.wanted or 0)
        rest = replace(split.dataset, samples=split.rest(), count=count)
        dump = _record(executor, rest, workers, watch)
        recorded = {name: [Tensor(dump, row) for row in rows] for name, rows in dump.catalog.rows_by_name.items()}
        if save_stats is not None:
            Stats(opening.completed(executor, dump)).save(save_stats, force=force)
    del executor
    if evidence and evidence.search and not evidence.split.held:
        raise CalibError(
            f"a search needs at least 2 samples, one to confirm its result; {split.dataset.info.name} has fewer"
        )

    job = Job(index, dump, recorded, state, config, replace(options.runtime, threads=cpus()), watch)
    with outputs.staging(Path(out), kinds.QUANTIZED_MODEL, inputs, force=force) as staged:
        result = job.run(staged, evidence)
    result = replace(
        result, files=[Path(out).with_name(file.name) for file in result.files], notes=notes + result.notes
    )
    if report is not None:
        outputs.write_text(Path(report), verdict.page(result.as_json()))
    return result


def _is_dump(source: Any) -> bool:
    """Samples can be in HDF5 too, so the content decides. A damaged file counts as a dump, whose error says more."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, Stats)
    path = Path(source)
    with suppress(CalibError, OSError):
        return kinds.DUMP.recognizes(path)
    return path.suffix.lower() in (".h5", ".hdf5")


def _record(executor: Executor, dataset: Dataset, workers: int | None, watch: Watcher) -> Dump:
    if workers is not None and workers < 1:
        raise CalibError(f"--workers must be at least 1, not {workers}")
    executor = executor.suited(dataset.count)
    journal = Journal(executor.plan)
    with closing(threads.run(executor, dataset.samples, workers or executor.workers, {}, dataset.count)) as batches:
        for batch in batches:
            journal.add(batch)
            watch(Status("Recording", journal.samples, dataset.count))
    return opening.bare_dump(executor, journal.totals(), journal.rows(), dataset.info)


def _goal(min_sqnr: float | None, max_drop: float | None) -> Goal:
    for flag, unit, value in (("--min-sqnr", "dB", min_sqnr), ("--max-drop", "points", max_drop)):
        if value is not None and not math.isfinite(value):
            raise CalibError(f"{flag} must be a finite number of {unit}, not {value}")
    return Goal(min_sqnr, max_drop)


def _watcher(progress: Callable[[int, int | None], None] | None, status: Watcher | None) -> Watcher:
    def watch(now: Status) -> None:
        if progress:
            progress(now.done, now.total)
        if status:
            status(now)

    return watch


def _refuse(given: Mapping[str, Any], why: str) -> None:
    for name, value in given.items():
        if value is not None:
            raise CalibError(f"{name} {why}")


def _state(index: Index, executor: Executor, dump: Dump, settings: Settings) -> State:
    """What the user gave, and otherwise what the recording had."""
    specs, results = signature.inputs(index), executor.plan.outputs(0)
    names = {spec.name for spec in specs}
    fixed = {name: value for name, value in dump.fixed_inputs.items() if name in names}
    carry = {out: name for out, name in dump.options.get("carry", {}).items() if out in results and name in names}
    given = State(specs, results, {}, settings.fixed).fixed
    return State(specs, results, settings.carry or carry, fixed | given)


def _read_as_recorded(
    data: Any, stats: Stats, state: State, model: Path, given: Mapping[str, Any]
) -> tuple[Dataset, list[str]]:
    recorded = stats.dump.datasets[0].options if stats.dump.datasets else "{}"
    options, notes, differences = inherit_options(recorded, data, given, [model, *stats.files])
    for sentence in differences:
        warnings.warn(sentence, stacklevel=4)
    return open_dataset(data, state.inputs, **options), notes


def _check_outputs(
    out: Path, dump: PathLike | None, report: PathLike | None, inputs: list[Path], force: bool, random: bool
) -> None:
    paths = [Path(each).resolve() for each in (out, dump, report) if each is not None]
    if len({*paths}) < len(paths):
        raise CalibError("the model, --save-stats and --report each need a file of their own")
    outputs.check(out, kinds.QUANTIZED_MODEL, inputs, force=force)
    if dump is not None:
        outputs.check_dump(Path(dump), inputs, force=force, random=random)
    if report is not None:
        outputs.check(Path(report), kinds.REPORT, inputs, force=force)
