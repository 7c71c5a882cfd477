"""`calib.compare`."""

import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from calib.api import opening
from calib.api.data import folder_options, inherit_options, open_dataset, set_files
from calib.api.opening import Libraries, ModelSource, Providers
from calib.comparison.blame import Blame, blame
from calib.comparison.interface import Interface, metadata
from calib.comparison.result import Comparison
from calib.comparison.running import ModelPair
from calib.comparison.scorecard import Judge, Scorecard
from calib.core.arguments import public
from calib.core.errors import CalibError
from calib.exec.graph import indexing, signature
from calib.exec.graph.load import load
from calib.exec.graph.nodes import Index
from calib.exec.run.executor import memory_bytes
from calib.exec.run.functions import drop_shadowed
from calib.exec.run.parallelism import cpus
from calib.exec.run.providers import QNN
from calib.exec.run.runtime import Runtime, configure
from calib.exec.run.state import State
from calib.io import kinds, outputs
from calib.io.model_folder import model_in
from calib.io.pages import verdict


@public
def compare(
    model: ModelSource,
    quantized: ModelSource,
    data: Any = None,
    *,
    output: Sequence[str] | str = (),
    min_sqnr: float | None = None,
    max_drop: float | None = None,
    top: int = 10,
    threads: int | None = None,
    report: str | os.PathLike[str] | None = None,
    force: bool = False,
    carry: Mapping[str, str] | None = None,
    set: Mapping[str, Any] | None = None,
    providers: Providers = None,
    custom_ops: Libraries = (),
    memory: float | str | None = None,
    progress: Callable[[int, int | None], None] | None = None,
    **data_options: Any,
) -> Comparison:
    """Measure a quantized model against its float form: each output's error, accuracy, size, speed, and what to blame.

    Args:
        model, quantized: Files, or onnxruntime-genai or Optimum folders.
        data: As for `calib.record`, like the keywords that are not listed here. With labels, accuracy is measured.
        output: Names or patterns of the outputs to judge. By default, all but caches and state.
        min_sqnr, max_drop: Goals in dB and in points of accuracy. The result's `failures` has each that was missed.
        top: How many of the most harmful tensors to be sure of. 0 skips the blame, which takes most of the time.
        threads: For each model's session. By default, all processors.
        report: Where to write the result as an HTML page. It replaces only an earlier report, unless `force` is given.
    """
    if top < 0 or (threads is not None and threads < 1):
        raise CalibError("--top is 0 or more, and --threads is 1 or more")
    if any(goal is not None and math.isnan(goal) for goal in (min_sqnr, max_drop)):
        raise CalibError("--min-sqnr and --max-drop take numbers, not NaN")
    settings = opening.settings(False, memory, providers, custom_ops, carry, set)
    runtime = replace(configure(settings.providers, settings.custom_ops), threads=threads or cpus())
    on_cpu = replace(runtime, providers=Runtime().providers)
    budget = memory_bytes(settings.memory)
    paths = [opening.model_path(source) for source in (model, quantized)]
    models = [load(model_in(path)) for path in paths]
    for each in models:
        drop_shadowed(each.proto, runtime)
    reference, candidate = map(indexing.index, models)

    specs = Interface(reference, candidate).narrowed(signature.inputs(reference))
    state = State(specs, reference.main.outputs, settings.carry, settings.fixed)
    judge = Judge(reference, state.carry, output)
    options, notes = _data_options(paths, candidate, data, data_options)
    dataset = open_dataset(data, state.inputs, **options)
    if report is not None:
        inputs = [*reference.model.files, *candidate.model.files, *dataset.files, *set_files(set)]
        outputs.check(Path(report), kinds.REPORT, inputs, force=force)
    needs_labels = max_drop is not None or any(data_options.get(name) is not None for name in ("labels", "classes"))
    scorecard = judge.scorecard(dataset.classes, needs_labels=needs_labels)
    pair = ModelPair(reference, candidate, judge, state, runtime)
    pair.run(dataset, scorecard, progress)
    failures = _missed_goals(scorecard, min_sqnr, max_drop)
    costs, feeds = pair.costs(), pair.feeds
    del pair  # The blame opens sessions of its own.

    if QNN in runtime.provider_names:
        notes.append("The float model ran on the CPU. On x86, QNN is a simulator, whose time is not a device's.")
    blamed = Blame([], 0)
    if top and scorecard.sqnr < math.inf:
        try:
            blamed = blame(
                reference,
                candidate,
                judge,
                feeds,
                runtime=on_cpu,
                top=top,
                memory=budget,
                progress=_after(scorecard.samples, progress),
            )
        except CalibError as error:
            notes.append(f"No tensors are blamed: {error}")
    result = Comparison(
        scorecard,
        *costs,
        threads=runtime.threads,
        random=dataset.info.random,
        tensors=blamed.tensors,
        blame_samples=blamed.samples,
        notes=[*scorecard.notes, *notes],
        failures=failures,
    )
    if report is not None:
        outputs.write_text(Path(report), verdict.page(result.as_json()))
    return result


def _data_options(
    paths: list[Path], quantized: Index, data: Any, given: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The user's options, over those that the model was calibrated with, over a model folder's; and notes on that."""
    options, notes = given, list[str]()
    if recorded := metadata(quantized).get("calib.data_options"):
        options, notes, cautions = inherit_options(recorded, data, given, paths)
        for caution in cautions:
            warnings.warn(caution, stacklevel=4)
    for folder in filter(Path.is_dir, paths):
        options = folder_options(folder, data, given.get("pattern")) | options
    return options, notes


def _after(samples: int, progress: Callable[[int, int | None], None] | None) -> Callable[[int, int], None] | None:
    """The blame's trials are counted on from the samples."""
    return None if progress is None else lambda done, total: progress(samples + done, samples + total)


def _missed_goals(scorecard: Scorecard, min_sqnr: float | None, max_drop: float | None) -> list[str]:
    missed = []
    if min_sqnr is not None and scorecard.sqnr < min_sqnr:
        missed.append(f"The SQNR is {scorecard.sqnr:.2f} dB, under --min-sqnr {min_sqnr:g}.")
    if max_drop is not None:
        if not scorecard.accuracy:
            raise CalibError("--max-drop needs labels, and no sample has one")
        if scorecard.accuracy.drop > max_drop:
            missed.append(f"Accuracy falls by {scorecard.accuracy.drop:.2f} points, over --max-drop {max_drop:g}.")
    return missed
