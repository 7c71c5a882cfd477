"""Run the float model, and hand each layer's inputs to its `Hessian`, a few layers at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from calib.core.dataset import Feed
from calib.core.encoding import Array
from calib.core.keys import Key
from calib.core.wiring import Wiring
from calib.exec.run.executor import Executor, Settings
from calib.exec.run.runtime import Runtime
from calib.exec.run.threads import side_by_side
from calib.quant.graph.constant import along
from calib.quant.graph.layers import Layer
from calib.quant.plan import QuantPlan
from calib.quant.search import hessians, stages
from calib.quant.search.hessians import Hessian
from calib.quant.search.samples import KeptSample
from calib.quant.search.trial import Bench

Groups = list[list[Layer]]
"""The layers of a group share their weights."""


def gather(
    plan: QuantPlan, groups: Groups, bench: Bench, samples: Sequence[KeptSample], advance: Callable[[float], None]
) -> Iterator[list[tuple[list[Layer], list[Hessian]]]]:
    """Batches of groups, each group with its layers' sums. `advance` gets the share that is done.

    Most models run just once, in stages. One that carries state or has layers in a body runs whole for each batch.
    """
    feeds = [bench.state.complete(each.feed, {}) for each in samples]
    names = [layer.input for group in groups for layer in group]
    staged = not bench.state.carry and stages.applies(plan.graph, names, feeds[0])
    batches = _batches(plan, groups, bench.memory // (8 if staged else 2), staged)
    wanted = [list(dict.fromkeys(layer.input for group in batch for layer in group)) for batch in batches]
    on_cpu = replace(bench.runtime, providers=Runtime().providers)
    runner = stages.Stages(plan.graph, wanted, feeds, on_cpu, bench.memory // 8) if staged else None
    largest = max((4 * profile.observed.size for profile in plan.profiles.values()), default=0)
    for stage, batch in enumerate(batches):
        views = {_view(plan, layer): layer for group in batch for layer in group}
        sums = {view: Hessian(plan, layer, len(samples)) for view, layer in views.items()}
        advance(stage / len(batches))
        # A sample's results are held until the next ones have run, and its run holds a few tensors more.
        size = 2 * sum(_input_bytes(plan, layer) for layer in views.values()) + 4 * largest
        together = max(min(bench.runtime.threads, int(bench.memory // 8 // (size or 1))), 1)
        if runner:
            readers, done = [(layer.input, sums[view]) for view, layer in views.items()], 0
            for values in runner.run(stage, together):
                side_by_side(partial(_add, values), readers, together)
                advance((stage + (done := done + len(values)) / len(samples)) / len(batches))
            del readers, values
        else:
            _run_whole(plan, {layer: sums[view] for view, layer in views.items()}, bench, samples)
        side_by_side(Hessian.flush, list(sums.values()), together)
        yield [(group, [sums[_view(plan, layer)] for layer in group]) for group in batch]
        sums.clear()


def _add(samples: list[Feed], reader: tuple[str, Hessian]) -> None:
    name, hessian = reader
    for values in samples:
        hessian.add(values[name])


def _input_bytes(plan: QuantPlan, layer: Layer) -> float:
    return 4 * plan.profiles[layer.input].observed.size


def _view(plan: QuantPlan, layer: Layer) -> tuple[object, ...]:
    """Equal for layers that read the same vectors, such as the query, key and value of an attention."""
    return layer.input, layer.input_axis, layer.has_free_bias, plan.layers[layer].mode, layer.convolves and layer


def _batches(plan: QuantPlan, groups: Groups, memory: int, staged: bool) -> list[Groups]:
    """Each takes about `memory` bytes. A stage also holds its weights twice, and its layers' inputs for a sample."""
    batches: list[Groups] = []
    size, views = float(memory), set[tuple[object, ...]]()
    for group in groups:
        if size >= memory and _view(plan, group[0]) not in views:
            batches.append([])
            size, views = 0, set()
        batches[-1].append(group)
        size += staged * 2 * group[0].weight.nbytes
        for layer in group:
            if (view := _view(plan, layer)) not in views:
                views.add(view)
                size += hessians.memory_of(layer) + staged * _input_bytes(plan, layer)
    return batches


def _run_whole(plan: QuantPlan, sums: Mapping[Layer, Hessian], bench: Bench, samples: Sequence[KeptSample]) -> None:
    entries = {entry.value: entry for entry in reversed(bench.index.entries) if not entry.skipped}
    hook, names = _Hook(plan), set()
    for layer, hessian in sums.items():
        entry = entries[plan.profiles[layer.input].observed.source]
        names.add(entry.name)
        hook.readers.setdefault(entry.key, []).append((layer, hessian))
    state = bench.state
    settings = Settings(True, bench.memory // 4, None, bench.runtime.custom_ops, state.carry, state.fixed, names)
    executor = Executor(Wiring([bench.index.model.path]), settings, [hook]).suited(1)
    for _ in executor.run_all(each.feed for each in samples):
        pass


class _Hook:
    """It sees the user's own model, so it applies the shift and the scale that smoothing gave each tensor."""

    def __init__(self, plan: QuantPlan) -> None:
        self.plan = plan
        self.readers: dict[Key, list[tuple[Layer, Hessian]]] = {}

    def begin_sample(self, index: int) -> None:
        pass

    def tensor(self, key: Key, name: str, array: Array) -> None:
        for layer, hessian in self.readers.get(key, ()):
            observed, axis = self.plan.profiles[layer.input].observed, layer.input_axis
            shift, scale = (along(np.atleast_1d(each), axis, -axis) for each in (observed.shift, observed.scale))
            hessian.add((array - shift) / scale if observed.is_mapped else array)

    def end_sample(self, index: int) -> None:
        pass
