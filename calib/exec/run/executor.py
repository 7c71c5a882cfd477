"""The executor: a model or a package, ready to run samples past observers."""

import copy
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from calib.core.dataset import Feed
from calib.core.errors import CalibError
from calib.core.hook import Hook
from calib.core.patterns import TensorFilter
from calib.core.wiring import Wiring
from calib.exec.graph.load import load
from calib.exec.run import parallelism, runtime
from calib.exec.run.execution_plan import DEFAULT_MEMORY, PlanOptions, prepare
from calib.exec.run.hashing import digest
from calib.exec.run.hooks import HookCaller
from calib.exec.run.pipeline import Pipeline
from calib.exec.run.program import Observer
from calib.exec.run.state import State


@dataclass(frozen=True)
class Settings:
    """The user's choices of how to run. They mirror the keywords of `calib.record`."""

    minmax_only: bool = False
    memory: float | str | None = None
    providers: Sequence[runtime.Provider] | str | None = None
    custom_ops: Sequence[Path] = ()
    carry: Mapping[str, str] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    only: str | Sequence[str] | Set[str] | None = None
    """The tensors to record and to show to hooks: patterns, or a set of exact names. None for all."""


class Executor:
    """With `hooks`, every tensor is tapped and samples run one at a time."""

    def __init__(self, wiring: Wiring, settings: Settings, hooks: Sequence[Hook] = ()) -> None:
        for hook in hooks:
            if not all(callable(getattr(hook, name, None)) for name in ("begin_sample", "tensor", "end_sample")):
                raise CalibError(f"a hook needs the methods begin_sample, tensor and end_sample; {hook!r} lacks one")
        chosen = runtime.configure(settings.providers, settings.custom_ops)
        options = PlanOptions(
            chosen, settings.minmax_only, memory_bytes(settings.memory), not hooks, TensorFilter.of(settings.only)
        )
        models = [load(path) for path in wiring.models]
        self.plan = prepare(models, options)
        self.pipeline = Pipeline(self.plan, wiring)
        self.state = State(self.pipeline.inputs, self.pipeline.outputs, settings.carry, settings.fixed)
        self.hooks = hooks
        self.inputs = self.state.inputs
        """What the data must supply."""
        self.files = [*wiring.files, *(file for model in models for file in model.files), *settings.custom_ops]
        """Everything that was read, so that none of it is overwritten."""
        self.workers = 1
        """How many samples to run at once, unless the user says."""
        self._wiring, self._hook_caller = wiring, HookCaller(self.plan, hooks)

    def suited(self, samples: int | None) -> "Executor":
        """This executor with the processors shared out, for at most `samples` that can run at once."""
        suited = copy.copy(self)
        suited.workers, threads = parallelism.share(self.plan, 1 if self.hooks else samples)
        options = self.plan.options
        models = [analysis.index.model for analysis in self.plan.analyses]
        suited.plan = prepare(models, replace(options, runtime=replace(options.runtime, threads=threads)))
        suited.pipeline = Pipeline(suited.plan, self._wiring)
        return suited

    def run(self, index: int, feed: Feed, carried: Feed, recording: Observer | None = None) -> dict[str, Any]:
        """Run one sample, and give the outputs by name. Safe across threads if there are no hooks."""
        whole = self.state.complete(feed, carried)
        with self.observing(index, recording) as observer:
            return self.pipeline.run(whole, observer)

    def run_all(self, feeds: Iterable[Feed]) -> Iterator[dict[str, Any]]:
        """Run samples in order past the hooks alone, carrying state, and give each one's outputs."""
        positions = itertools.count()
        return self.state.run_all(lambda feed: self.run(next(positions), feed, {}), feeds)

    @contextmanager
    def observing(self, index: int, recording: Observer | None) -> Iterator[Observer]:
        """The observer for one sample: `recording`, then the hooks."""
        if recording and not self.hooks:
            yield recording
            return
        self._hook_caller.recording = recording
        for hook in self.hooks:
            hook.begin_sample(index)
        yield self._hook_caller
        for hook in self.hooks:
            hook.end_sample(index)

    def options(self) -> dict[str, Any]:
        """The settings that bear on the statistics, as JSON values for the dump."""
        options = self.plan.options
        described = {
            "minmax_only": options.minmax_only,
            "memory": options.memory,
            "providers": options.runtime.provider_names,
            "carry": self.state.carry,
            "set": {name: _summary(value) for name, value in self.state.fixed.items()},
        }
        # Nested lists cannot tell the sizes that follow an axis of length 0.
        fixed = self.state.fixed.items()
        if empty := {name: list(v.shape) for name, v in fixed if isinstance(v, np.ndarray) and not v.size}:
            described["empty_shapes"] = empty
        if options.only is not None:
            described["only"] = sorted({*options.only.patterns, *options.only.names})
        return described


def _summary(value: Any) -> Any:
    """A few plain numbers as they are, and anything else by its hash."""
    plain = isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size <= 16
    return value.tolist() if plain and np.isfinite(value).all() else {"digest": f"{digest({'': value}):016x}"}


def memory_bytes(memory: float | str | None) -> int:
    """The budget that `--memory` gives, or the default."""
    if memory is None:
        return DEFAULT_MEMORY
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([kmgt]?)i?b?\s*", str(memory).lower())
    size = int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")) if match else 0
    if size < 1:
        raise CalibError(f"--memory takes a size such as 512M or 4G, not {memory!r}")
    return size
