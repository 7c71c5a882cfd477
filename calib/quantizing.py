"""`calib.quantize`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from calib import running
from calib.core.errors import CalibError
from calib.core.ranges import methods
from calib.core.wiring import Wiring
from calib.exec import matching
from calib.exec.executor import Executor
from calib.exec.runtime import Provider
from calib.exec.state import State
from calib.io import atomic
from calib.loading import StatsOrPath, as_stats
from calib.quant import drafting, guarding, handoff, saving, subject, summary, targets
from calib.quant.drafting import Recipe
from calib.running import PathLike


def quantize(
    model: PathLike,
    stats: StatsOrPath,
    out: PathLike,
    *,
    data: Any = None,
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
    **data_options: Any,
) -> summary.Quantization:
    """Write a Q/DQ model with int8 weights, and say what was done."""
    chosen, loaded, path = targets.choose(target, activations, symmetric), as_stats(stats), Path(out)
    dump, settings = loaded.dump, running.settings(True, None, providers, custom_ops, carry, set)
    recipe = Recipe(method or Recipe.method, {} if percentile is None else {"percentile": percentile})
    methods.arguments(recipe.method, recipe.parameters)
    recipe = recipe if smooth else replace(recipe, caution=None)
    executor = Executor(Wiring([Path(model)]), replace(settings, carry={}, fixed={}))
    inputs = [*executor.files, *loaded.sources, *filter(None, [loaded.path])]
    atomic.check_output(path, inputs)
    match = matching.match(dump, Path(model), None, settings.custom_ops)
    state = _state(executor, dump.options, settings.carry, settings.fixed)
    fixed = {name: value for name, value in state.fixed.items() if name not in state.carry.values()}
    patterns = [[each] if isinstance(each, str) else each for each in (include, exclude)]
    studied = subject.study(executor.plan.analyses[0].index, match, chosen, fixed, *patterns)
    draft = drafting.draft(studied, recipe)
    if not draft.layers and not draft.tables:
        raise CalibError(f"nothing in {model} can be quantized")
    network = handoff.write(draft)
    guarding.guard(network, studied.decided)
    files = saving.save(network, path, inputs, executor.plan.options.runtime)
    return summary.summarize(draft, files, [], None)


def _state(
    executor: Executor, recorded: Mapping[str, Any], carry: Mapping[str, str], fixed: Mapping[str, Any]
) -> State:
    """What the user gave, and otherwise what the recording had."""
    specs, outputs = executor.plan.inputs(0), executor.plan.outputs(0)
    names = {spec.name for spec in specs}
    # A dump keeps only the hash of a large value.
    kept = {name: value for name, value in recorded.get("set", {}).items() if not isinstance(value, dict)}
    carried = {out: name for out, name in recorded.get("carry", {}).items() if out in outputs and name in names}
    return State(specs, outputs, carry or carried, {**{n: v for n, v in kept.items() if n in names}, **fixed})
