"""What the public functions that run a model share: opening it, and describing what was recorded."""

import os
from collections.abc import Mapping, Sequence, Set
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import h5py
import numba
import numpy as np
import onnx
import onnxruntime

from calib.api.data import read_array
from calib.core import arguments
from calib.core.dataset import DatasetInfo
from calib.core.dump import Dump
from calib.core.errors import CalibError
from calib.core.hook import Hook
from calib.core.samples import SampleRows
from calib.core.sensitivity import Sensitivity
from calib.core.totals import Totals
from calib.exec.graph.load import save
from calib.exec.plan.cutting import LIGHT_BYTES
from calib.exec.run.execution_plan import ExecutionPlan, prepare
from calib.exec.run.executor import Executor, Settings
from calib.exec.run.providers import CPU
from calib.exec.run.runtime import Provider
from calib.exec.run.state import State
from calib.exec.stats import probe
from calib.io import package

PathLike = str | os.PathLike[str]
ModelSource = PathLike | onnx.ModelProto
Providers = Sequence[Provider] | str | None
Only = str | Sequence[str] | Set[str] | None
Libraries = Sequence[PathLike] | PathLike


def settings(
    minmax_only: bool = False,
    memory: float | str | None = None,
    providers: Providers = None,
    custom_ops: Libraries = (),
    carry: Mapping[str, str] | None = None,
    set: Mapping[str, Any] | None = None,
    only: Only = None,
) -> Settings:
    """The executor's settings from the public keywords."""
    libraries = [custom_ops] if isinstance(custom_ops, str | os.PathLike) else custom_ops
    fixed = {name: read_array(Path(v)) if isinstance(v, os.PathLike) else v for name, v in (set or {}).items()}
    return Settings(minmax_only, memory, providers, [Path(library) for library in libraries], carry or {}, fixed, only)


def model_path(model: ModelSource, owner: ExitStack | None = None) -> Path:
    """The file that holds a model. One that is in memory is saved in a temporary folder, and is left unchanged.

    The folder is removed when `owner` closes, or else when the running `@public` function returns.
    """
    if isinstance(model, str | os.PathLike):
        return Path(model)
    if not isinstance(model, onnx.ModelProto):
        raise CalibError(f"a model is a path or an onnx.ModelProto, not a {type(model).__name__}")
    folder = (owner or arguments.cleanup.get()).enter_context(TemporaryDirectory(prefix="calib-"))
    path = Path(folder, "model.onnx")
    save(model, path)
    return path


def executor(model: ModelSource, settings: Settings, hooks: Sequence[Hook] = ()) -> Executor:
    """Open an ONNX file or a ONE package."""
    return Executor(package.read(model_path(model)), settings, hooks)


def dump(executor: Executor, totals: Totals, samples: SampleRows, dataset: DatasetInfo) -> Dump:
    """The dump of a finished recording."""
    return completed(executor, bare_dump(executor, totals, samples, dataset))


def bare_dump(executor: Executor, totals: Totals, samples: SampleRows, dataset: DatasetInfo) -> Dump:
    """With all that quantizing needs, and without what only lets a dump stand apart from its model."""
    from importlib.metadata import version

    versions = {module.__name__: module.__version__ for module in (np, onnx, onnxruntime, numba, h5py)}
    versions["calib"] = version("onnx-calib")
    return Dump(executor.plan.catalog, totals, samples, [dataset], executor.options(), versions)


def completed(executor: Executor, dump: Dump) -> Dump:
    """With the probe, by which its model is recognized, and with each tensor's sensitivity.

    Where `can_defer` allows, each is worked out when it is first read.
    """
    plan, state = executor.plan, executor.state
    if not can_defer(executor):
        return replace(dump, probe=probe.summarize(plan), sensitivity=_sensitivity(dump, plan, state))
    # The dump holds on to the models alone. Their sessions are left to the cache of plans.
    reopen = partial(prepare, [analysis.index.model for analysis in plan.analyses], plan.options)
    return replace(
        dump, probe=lambda: probe.summarize(reopen()), sensitivity=lambda: _sensitivity(dump, reopen(), state)
    )


def can_defer(executor: Executor) -> bool:
    """Whether the models are light, and need nothing that might change or go, such as a file or a device."""
    runtime, indexes = executor.plan.options.runtime, [analysis.index for analysis in executor.plan.analyses]
    in_memory = all(not index.model.stamps and index.weight_bytes < LIGHT_BYTES for index in indexes)
    return in_memory and runtime.provider_names == [CPU] and not runtime.custom_ops


def _sensitivity(dump: Dump, plan: ExecutionPlan, state: State) -> Sensitivity | None:
    if dump.minmax_only or "only" in dump.options or not len(dump.samples):
        return None
    from calib.quant.assessment import assess

    # A model that cannot be prepared for quantizing must not cost a finished recording.
    with suppress(Exception):
        return assess(dump, [analysis.index for analysis in plan.analyses], state)
    return None
