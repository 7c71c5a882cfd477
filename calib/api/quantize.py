"""`calib.quantize`."""

import math
import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from calib.api import destinations, opening
from calib.api.data import set_files
from calib.api.load import as_stats
from calib.api.opening import Libraries, ModelSource, PathLike, Providers
from calib.api.plan_files import PlanFiles
from calib.api.quantizing import OpenedModel, Request
from calib.core import shards
from calib.core.arguments import public
from calib.core.errors import CalibError
from calib.io import kinds, outputs
from calib.io.exports import aimet
from calib.io.kinds import OutputKind
from calib.io.pages import verdict
from calib.io.readers.options import parse
from calib.merging import MissingShardsWarning
from calib.quant.config import configure
from calib.quant.search.goal import Goal
from calib.quant.search.progress import Status, Watcher
from calib.quant.search.trial import Metric
from calib.quant.summary import Quantization, Quantizations
from calib.stats import Stats


@public
def quantize(
    model: ModelSource | Sequence[ModelSource],
    stats: Any,
    out: PathLike,
    *,
    data: Any = None,
    search: bool = False,
    min_sqnr: float | None = None,
    max_drop: float | None = None,
    metric: Metric | None = None,
    target: str = "cpu",
    weights: str = "int8",
    block_size: int | None = None,
    activations: str | None = None,
    shape: Mapping[str, Any] | None = None,
    integer_io: bool = False,
    per_tensor: bool = False,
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
    save_plan: PathLike | None = None,
    aimet_version: str | None = None,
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
) -> Quantization | Quantizations:
    """Write a quantized model, and give an account of what was done and of how good it is.

    Args:
        model: The float model, or an onnxruntime-genai or Optimum folder. With a pipeline's dump, a folder or a list of
            models gets them all quantized, and the result has an account for each.
        stats: Its dump, or any data that `calib.record` takes. Data is recorded, but for some samples that are held
            back to measure the result.
        out: The file to write. Past 2 GB, its weights go beside it, under the same name with ".data" added. For a
            folder or a list, the folder to write.
        data: Samples for a search, when `stats` is a dump. For several models, {file name without ".onnx": data}, or a
            folder with subfolders of those names.
        search: Also fit the weights to the samples, and try other choices on them.
        min_sqnr, max_drop: Goals in dB and in points of accuracy. As little is left in float as meets them.
        metric: For the search to judge by, in place of SQNR. It takes the float model's outputs and a candidate's, each
            a list of {output name: array} by sample, and gives a number. Higher is better. If it has parameters called
            `labels` or `names`, they get each sample's.
        target: "cpu" for this machine, or another runtime: see docs/quantize.md.
        weights: "int8", or "int4" for matrix products in blocks: see docs/language-models.md.
        block_size: How many 4-bit weights share a scale. The default is 32.
        activations: An integer type, to round activations wherever that is safe; "dynamic", to find their scales at run
            time; or "float". By default the target decides for each layer.
        shape: {input: sizes} to write into the model. An NPU needs them all, and by default gets the samples'.
        integer_io: For an NPU, make the inputs and outputs integers too.
        per_tensor: For an NPU, give each layer's weights one scale, and not one for each channel.
        symmetric: Whether activations' ranges are centred on zero, in place of the target's choice.
        method, percentile: How ranges are chosen, as in `Stats.ranges`. By default, for the least harm to the outputs.
        include: Patterns of the only layers to quantize, by name, operator, output or weights.
        exclude: Patterns of layers to leave in float.
        overrides: {pattern of tensors: a type, "dynamic", "float" or (low, high)}.
        smooth: Whether wide channels' scale may move into the weights.
        skip: The names of passes to leave out.
        which: The model of a pipeline's dump or of a folder, by position or file name.
        save_stats: Where to save the dump, when data is recorded.
        save_plan: For an NPU, where to save the smoothed float model too, with AIMET encodings beside it.
        aimet_version: That of those encodings. The default is 1.0.0.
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
    skipped = [*([skip] if isinstance(skip, str) else skip), *([] if smooth else ["smoothing", "channel_scaling"])]
    formats: dict[str, Any] = {"symmetric": symmetric, "method": method, "percentile": percentile}
    formats |= {"weights": weights, "block_size": block_size}
    formats |= {"shape": shape, "integer_io": integer_io, "per_tensor": per_tensor}
    config = configure(
        target, activations, **formats, include=include, exclude=exclude, overrides=overrides, skip=skipped
    )
    goal, watch = _goal(min_sqnr, max_drop), _watcher(progress, status)
    loaded = as_stats(stats) if _is_dump(stats) else None
    if loaded and data is None and not data_options.get("random"):
        parse(data_options)  # A keyword that is misspelt is refused as that.
        needing = {"--search": search or None, "--min-sqnr": min_sqnr, "--max-drop": max_drop, "metric": metric}
        _refuse(needing | data_options, "has no bearing without --data, the samples to measure on")
    elif not loaded:
        _refuse({"--data": data}, "goes with a dump: to search on the data that is recorded, give --search")
    if loaded:
        _refuse({"--save-stats": save_stats, "--workers": workers}, "has no bearing on a dump that is already recorded")

    places = destinations.find(model, Path(out), loaded.dump if loaded else None, which)
    if len(places.models) > 1:
        _refuse({"--report": report, "--save-plan": save_plan}, "describes one model: pick it with --model")
    if save_plan is None:
        _refuse({"--aimet-version": aimet_version}, "has no bearing without --save-plan")
    plan_files = None if save_plan is None else PlanFiles(Path(save_plan), aimet_version or aimet.USUAL_VERSION, force)
    request = Request(
        source=loaded or stats,
        config=config,
        settings=opening.settings(bool(loaded), memory, providers, custom_ops, carry, set),
        goal=goal,
        search=search,
        metric=metric,
        which=which,
        workers=workers,
        save_stats=save_stats,
        plan_files=plan_files,
        force=force,
        watch=watch,
        data_options=data_options,
        home=places.home,
    )
    opened = [OpenedModel(path, own, request) for path, own in zip(places.models, places.data_for(data), strict=True)]
    inputs = [*(file for each in opened for file in each.inputs), *places.copied, *set_files(set)]
    inputs += loaded.files if loaded else ()
    kind = kinds.QUANTIZED_FOLDER if places.is_folder else kinds.QUANTIZED_MODEL
    random = loaded.dump.random if loaded else any(each.dataset and each.dataset.info.random for each in opened)
    _check_outputs(Path(out), kind, save_stats, report, inputs, force, random)
    if plan_files:
        plan_files.check(config, inputs, [Path(each) for each in (out, save_stats, report) if each is not None])
    for sentence in shards.missing(loaded.dump.datasets) if loaded else ():
        warnings.warn(sentence, MissingShardsWarning, stacklevel=3)

    results = Quantizations()
    with outputs.staging(Path(out), kind, inputs, force=force) as staged:
        folder, final = (staged, Path(out)) if places.is_folder else (staged.parent, Path(out).parent)
        notes = places.copy_into(folder)
        for place in places.models.values():
            result = opened.pop(0).quantize(folder / place)
            files = [final / file.relative_to(folder) for file in result.files]
            results[place.as_posix()] = result = replace(result, files=files, notes=result.notes + notes * (not opened))
    if report is not None:
        outputs.write_text(Path(report), verdict.page(result.as_json()))
    return result if len(results) == 1 else results


def _is_dump(source: Any) -> bool:
    """Samples can be in HDF5 too, so the content decides. A damaged file counts as a dump, whose error says more."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, Stats)
    path = Path(source)
    with suppress(CalibError, OSError):
        return kinds.DUMP.recognizes(path)
    return path.suffix.lower() in (".h5", ".hdf5")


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


def _check_outputs(
    out: Path,
    kind: OutputKind,
    dump: PathLike | None,
    report: PathLike | None,
    inputs: list[Path],
    force: bool,
    random: bool,
) -> None:
    outputs.check(out, kind, inputs, force=force)
    if random and not force and not outputs.is_vacant(out):
        models = list(out.rglob("*.onnx")) if kind.folder else [out]
        if not any(map(kinds.is_smoke_test, models)):
            raise outputs.refusal(out, "it was calibrated on real data, and this is random data")
    if dump is not None:
        outputs.check_dump(Path(dump), inputs, force=force, random=random)
    if report is not None:
        outputs.check(Path(report), kinds.REPORT, inputs, force=force)
    paths = [Path(each).resolve() for each in (out, f"{out}.data", dump, report) if each is not None]
    if len({*paths}) < len(paths):
        raise CalibError("the model, its weights, --save-stats and --report each need a file of their own")
