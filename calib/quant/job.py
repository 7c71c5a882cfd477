"""One model's way from its dump to a checked file: prepare, plan, search, write, measure and repair."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from calib.comparison.interface import IO_METADATA
from calib.comparison.running import ModelPair, open_whole
from calib.comparison.scorecard import Judge
from calib.core.dump import Dump, Tensor
from calib.core.errors import CalibError
from calib.exec.graph import indexing, signature
from calib.exec.graph.load import load
from calib.exec.graph.nodes import Index
from calib.exec.plan.cutting import LIGHT_BYTES
from calib.exec.run.providers import CPU
from calib.exec.run.runtime import Runtime
from calib.exec.run.state import State
from calib.exec.run.whole import WholeModel
from calib.exec.stats import probe
from calib.io.kinds import RANDOM_METADATA
from calib.quant import pipeline, summary
from calib.quant.config import Config
from calib.quant.emit import guard, integer_io, qdq, save
from calib.quant.integer import compiler
from calib.quant.prepare import fixed_shapes
from calib.quant.prepare.check import check_upgrade
from calib.quant.prepare.prepared import prepare
from calib.quant.search.goal import Goal, reach
from calib.quant.search.progress import Status, Watcher
from calib.quant.search.samples import Split
from calib.quant.search.search import Outcome, Search
from calib.quant.search.trial import Bench, Metric, Trial
from calib.quant.sensitivity import gains
from calib.quant.summary import Measurement, Quantization

_ALARMING = 0.3
"""A predicted noise, as a share of the signal, that is worth a word though predictions are rough."""
_MOST_OPTIMIZED_BYTES, _MOST_OPTIMIZED_LAYERS = 64 << 20, 1000
"""Past these, a model is checked without ONNX Runtime's optimizer, which would hold its weights as floats twice, or
take time that grows with the square of its layers."""
_MOST_OVERLAPPED_BYTES = 128 << 20
"""Up to this size, the float model's session opens while the plan is made, and stays open."""


@dataclass(frozen=True)
class Evidence:
    """Samples, and what they are to be used for."""

    split: Split
    search: bool
    goal: Goal
    metric: Metric | None


class Job:
    """`recorded` holds the dump's tensors by their names in the model's file.

    `measuring` says that `run` will get samples.
    """

    def __init__(
        self,
        index: Index,
        dump: Dump,
        recorded: Mapping[str, list[Tensor]],
        state: State,
        config: Config,
        runtime: Runtime,
        watch: Watcher,
        measuring: bool = False,
    ) -> None:
        self.index, self.dump, self.state, self.config = index, dump, state, config
        self.runtime, self.watch = runtime, watch
        self.judge = Judge(index, state.carry)
        watch(Status("Planning", 0, None))
        specs, all_integer = signature.inputs(index), config.target.all_integer
        sizes = fixed_shapes.settled(specs, config.shapes, dump.shapes, config.target.title * all_integer, state.fixed)
        self.prepared = prepare(
            index, recorded, state, config.opset, not config.block_size, sizes=sizes, all_integer=all_integer
        )
        self.ports: dict[str, dict[str, Any]] = {}
        """The encodings of the inputs and outputs that are integers."""
        specs = fixed_shapes.narrowed(specs, sizes)
        feeds = probe.feeds([spec for spec in specs if spec.required and spec.name not in state.fixed])
        known = {name: value for name, value in state.fixed.items() if name in self.prepared.graph.main.inputs}
        # Planning keeps one processor busy, so ONNX Runtime's work goes beside it unless that takes much memory.
        overlap = index.weight_bytes <= _MOST_OVERLAPPED_BYTES and runtime.provider_names == [CPU]
        with ThreadPoolExecutor(1, "calib") as pool:
            # Planning sorts the graph as it reads it, so the other thread gets a copy.
            upgraded = self.prepared.before_upgrade is not None
            own = replace(self.prepared, graph=self.prepared.graph.copy()[0]) if upgraded else self.prepared
            checked = pool.submit(check_upgrade, own, (feed | known for feed in feeds), runtime)
            opened = pool.submit(open_whole, index, runtime) if overlap and measuring else None
            if not overlap:
                checked.result()
            self.gains = gains.of_outputs(self.prepared, self.judge.needed)
            self.plan = pipeline.make(self.prepared, self.gains, config)
        checked.result()
        self._float_session = opened.result() if opened else None
        if not self.plan.with_mode("integer", "weight-only"):
            raise CalibError(summary.refusal(self.plan))

    def run(self, path: Path, evidence: Evidence | None) -> Quantization:
        """Write the model at `path`. With samples, it is measured there, and is no success unless it meets its goal."""
        random = self.dump.random or bool(evidence and evidence.split.dataset.info.random)
        notes = [*self.prepared.notes, *_cautions(self.dump, random)]
        outcome = measured = None
        if evidence:
            files, measured, outcome = self._with_samples(path, evidence, notes)
        else:
            files = self._write(path)
            self._check_loads(path)
            if self.plan.noise > _ALARMING:
                notes.append("The dump predicts heavy harm: give the data in its place, to have the model repaired.")
        plan = self.plan
        notes += summary.integer_notes(plan, self.ports)
        if plan.target.compiler:
            self.watch(Status("Compiling", 0, None))
            notes.append(compiler.check(path, plan.target, self.runtime))
        size, original = (
            sum(f.stat().st_size for f in {f.resolve() for f in each}) for each in (files, self.index.model.files)
        )
        return Quantization(
            files=files,
            size=size,
            original_size=original,
            target=plan.target.title,
            formats=summary.formats(plan),
            settings=self.config.as_json(),
            decisions=summary.layer_decisions(plan),
            tensors=summary.tensor_decisions(plan),
            notes=notes,
            outcome=outcome,
            measured=measured,
            random=random,
        )

    def _with_samples(
        self, path: Path, evidence: Evidence, notes: list[str]
    ) -> tuple[list[Path], Measurement, Outcome | None]:
        split, goal = evidence.split, evidence.goal
        # Trials share the float session unless it is quick to open anew, since one that has run keeps its activations.
        classes, opened = split.dataset.classes, self._float_session if self.index.weight_bytes > LIGHT_BYTES else None
        bench = Bench(self.index, self.state, self.runtime, self.judge, classes, evidence.metric, split.memory, opened)
        held, outcome = split.held or split.tuning, None
        untouched = split.holds_new_samples(self.dump)
        if evidence.search:
            search = Search(self.prepared, self.gains, bench, split.tuning, self.watch)
            self.plan, outcome = search.run(self.plan, Trial(bench, held))
            untouched &= not outcome.overruled
        trials = [Trial(bench, samples) for samples in (split.tuning, held)]

        def checking(done: int, total: int) -> None:
            self.watch(Status("Checking the goal", done, total))

        if goal.asked:
            checking(0, len(split.tuning))
        if goal.asked and goal.missed(trials[0].score(self.plan, checking).card):
            self.plan = reach(self.plan, goal, trials[:1], self.watch)
        # The held-back samples get a say only if the others cannot mend the model, and then no longer count as such.
        for helping in (trials[:1], trials, None):
            files = self._write(path)
            measured = self._measure(path, evidence, untouched)
            if not (missed := goal.missed(measured.scorecard)):
                break
            if helping is None:
                raise CalibError(f"the quantized model cannot be repaired. {missed}")
            if not goal.asked and helping is not trials:
                notes.append(f"At first the model was broken, and so got more precision. {missed}")
            untouched &= helping is not trials
            self.plan = reach(self.plan, goal, helping, self.watch)
        return files, measured, outcome

    def _write(self, path: Path) -> list[Path]:
        self.watch(Status("Writing", 0, None))
        graph = qdq.emit(self.plan)
        self.ports = integer_io.strip(graph, self.plan) if self.config.integer_io else {}
        guard.guard(graph, self.prepared.decided)
        metadata = {
            "calib.version": version("onnx-calib"),
            "calib.settings": json.dumps(self.config.as_json()),
            "calib.data_options": self.dump.datasets[0].options if self.dump.datasets else "{}",
        }
        metadata |= {RANDOM_METADATA: "true"} if self.dump.random else {}
        metadata |= {IO_METADATA: json.dumps(self.ports)} if self.ports else {}
        return save.save(graph, path, metadata, blocks=bool(self.config.block_size))

    def _check_loads(self, path: Path) -> None:
        plan = self.plan
        folded = sum(layer.weight.nbytes for layer in plan.with_mode("weight-only", "float") if layer.kind != "table")
        optimize = folded < _MOST_OPTIMIZED_BYTES and len(plan.layers) < _MOST_OPTIMIZED_LAYERS
        name = f"{self.index.model.path} once it is quantized"
        WholeModel(path, replace(self.runtime, threads=1), name=name, optimize=optimize, prepack=optimize)

    def _measure(self, path: Path, evidence: Evidence, untouched: bool) -> Measurement:
        split = evidence.split
        samples = [each.again() for each in split.held or split.tuning]
        card = self.judge.scorecard(split.dataset.classes, needs_labels=split.labelled)
        pair = ModelPair(
            self.index, indexing.index(load(path)), self.judge, self.state, self.runtime, self._float_session
        )
        dataset = replace(split.dataset, samples=samples, count=len(samples))
        pair.run(dataset, card, lambda done, total: self.watch(Status("Measuring", done, total)))
        before, after = pair.costs()
        return Measurement(card, untouched, before.latency, after.latency, self.runtime.threads)


def _cautions(dump: Dump, random: bool) -> list[str]:
    skipped = "so smoothing and bias correction were skipped"
    cautions = {
        "The samples were random, so this model is good for a smoke test only.": random,
        f"The dump holds only min and max, {skipped}: record without --minmax-only.": dump.minmax_only,
        "The dump lacks some tensors, so sensitive layers may have gone unnoticed: record without --only.": (
            "only" in dump.options
        ),
        f"The dump is too old to hold means and variances, {skipped}: record it anew.": (
            not dump.minmax_only and dump.totals.moments is None
        ),
    }
    return [text for text, applies in cautions.items() if applies]
