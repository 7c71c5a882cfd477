"""`calib.quantize`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from calib.api import opening
from calib.api.data import open_dataset, set_files
from calib.api.load import StatsOrPath, as_stats
from calib.api.opening import PathLike
from calib.core.dump import Dump
from calib.core.errors import CalibError
from calib.core.ranges import methods
from calib.core.wiring import Wiring
from calib.exec.match import matching
from calib.exec.run.execution_plan import ExecutionPlan
from calib.exec.run.executor import Executor, Settings
from calib.exec.run.parallelism import cpus
from calib.exec.run.runtime import Provider
from calib.exec.run.state import State
from calib.io import kinds, outputs
from calib.quant import drafting, guarding, handoff, resting, saving, subject, summary, targets, trials
from calib.quant.drafting import Recipe
from calib.quant.search import Search


def quantize(
    model: PathLike,
    stats: StatsOrPath,
    out: PathLike,
    *,
    data: Any = None,
    min_sqnr: float | None = None,
    metric: trials.Metric | None = None,
    target: str = "cpu",
    activations: str | None = None,
    symmetric: bool | None = None,
    method: str | None = None,
    percentile: float | tuple[float, float] | None = None,
    include: Sequence[str] | str = (),
    exclude: Sequence[str] | str = (),
    smooth: bool = True,
    carry: Mapping[str, str] | None = None,
    set: Mapping[str, Any] | None = None,
    providers: Sequence[Provider] | None = None,
    custom_ops: Sequence[PathLike] = (),
    memory: int | str | None = None,
    progress: Callable[[int, int | None], None] | None = None,
    **data_options: Any,
) -> summary.Quantization:
    """Write a Q/DQ model with int8 weights, and give an account of what was done.

    Args:
        model: The float ONNX file.
        stats: Its dump, or the dump's path.
        out: The file to write. Past 2 GB, its weights go beside it, under the same name with ".data" added.
        data: Samples, as for `calib.record`. With them, candidates are measured and the best is kept.
        min_sqnr: Leave as few layers in float as give this many dB on `data`.
        metric: To judge candidates by, in place of SQNR. It takes the float model's outputs and a candidate's, each a
            list of {output name: array} by sample, and gives a number. Higher is better.
        target: "cpu" for this machine, "x86-vnni", "x86", "arm" or "tensorrt".
        activations: "uint8", "int8", "int16" or "uint16", in place of the target's.
        symmetric: Whether activations' ranges are centred on zero, in place of the target's choice.
        method: How ranges are chosen, as in `Stats.ranges`.
        percentile: For the methods that take one.
        include: Patterns of the only layers to quantize, by name, operator, output or weights.
        exclude: Patterns of layers to leave in float.
        smooth: Whether wide channels' scale may move into the weights.
        carry: As for `calib.record`; by default, as recorded.
        set: Likewise. An If that a fixed input decides is folded away.
        providers: On which candidates run, and the result is loaded.
        custom_ops: Libraries of custom operators.
        memory: The budget for the samples that a search holds, with their outputs. The default is 2G.
        progress: Called with how many candidates have been tried, and None.
        **data_options: How `data` is read, as for `calib.record`.

    Raises:
        CalibError: For any bad input, if nothing can be quantized, and if `min_sqnr` cannot be reached. A file that was
            at `out` stays as it was.
    """
    searching = data is not None or bool(data_options.get("random"))
    _check_search(searching, min_sqnr, metric, data_options)
    chosen, loaded, path = targets.choose(target, activations, symmetric), as_stats(stats), Path(out)
    if percentile is not None and method is None:
        method = "percentile"
    recipe = Recipe(method, {} if percentile is None else {"percentile": percentile}, float(smooth))
    methods.arguments(method or "minmax", recipe.parameters)
    settings = opening.settings(True, memory, providers, custom_ops, carry, set)
    executor = Executor(Wiring([Path(model)]), replace(settings, carry={}, fixed={}))
    plan, state = executor.plan, _state(executor.plan, loaded.dump, settings)
    dataset = open_dataset(data, state.inputs, **data_options) if searching else None
    inputs = [*executor.files, *set_files(set), *loaded.files]
    inputs += dataset.files if dataset else ()
    outputs.check(path, kinds.QUANTIZED_MODEL, inputs)

    match = matching.match(loaded.dump, Path(model), None, settings.custom_ops)
    fixed = {name: value for name, value in state.fixed.items() if name not in state.carry.values()}
    only, never = ([each] if isinstance(each, str) else each for each in (include, exclude))
    studied = subject.study(plan.analyses[0].index, match, chosen, fixed, only, never)
    draft, outcome = drafting.draft(studied, recipe), None
    if not draft.layers and not draft.tables:
        raise CalibError(summary.refusal(draft))
    runtime = replace(plan.options.runtime, threads=cpus())
    draft = resting.fitted(draft, state, runtime)
    if dataset:
        samples = trials.split(studied.network, dataset, state, runtime, metric, plan.options.memory)
        draft, outcome = Search(*samples, progress).run(draft, recipe, min_sqnr)
    network = handoff.write(draft)
    guarding.guard(network, studied.decided)
    files = saving.save(network, path, inputs, runtime)
    return summary.summarize(draft, files, _cautions(loaded.dump, bool(dataset and dataset.info.random)), outcome)


def _check_search(searching: bool, min_sqnr: float | None, metric: object, data_options: Mapping[str, Any]) -> None:
    given = {"--min-sqnr": min_sqnr, "metric": metric, **data_options}
    if not searching and (needing := [name for name, value in given.items() if value is not None]):
        raise CalibError(f"{needing[0]} has no bearing without --data, the samples to measure on")
    if min_sqnr is not None and not math.isfinite(min_sqnr):
        raise CalibError(f"--min-sqnr must be a finite number of dB, not {min_sqnr}")
    if metric is not None and not callable(metric):
        raise CalibError(f"the metric must be a function of the float and the quantized outputs, not {metric!r}")


def _state(plan: ExecutionPlan, dump: Dump, settings: Settings) -> State:
    """What the user gave, and otherwise what the recording had."""
    specs, outputs = plan.inputs(0), plan.outputs(0)
    names = {spec.name for spec in specs}
    # Of a large value, a dump keeps only a hash.
    fixed = {n: value for n, value in dump.options.get("set", {}).items() if n in names and not isinstance(value, dict)}
    carry = {out: name for out, name in dump.options.get("carry", {}).items() if out in outputs and name in names}
    return State(specs, outputs, settings.carry or carry, {**fixed, **settings.fixed})


def _cautions(dump: Dump, random_data: bool) -> list[str]:
    cautions = {
        "The samples were random, so this model is good for a smoke test only.": dump.random or random_data,
        "The dump has no per-channel ranges to smooth by: record without --minmax-only for better accuracy.": (
            dump.minmax_only
        ),
    }
    return [text for text, applies in cautions.items() if applies]
