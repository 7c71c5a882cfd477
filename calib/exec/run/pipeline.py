"""Run one sample through connected models."""

from collections import Counter
from typing import Any

from calib.core.conform import conform_value
from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError
from calib.core.wiring import Port, Wiring
from calib.exec.run.execution_plan import ExecutionPlan
from calib.exec.run.program import Observer


class Pipeline:
    """Its inputs are those that no edge feeds. A name that several models use is spelt `model:0:io`."""

    def __init__(self, plan: ExecutionPlan, wiring: Wiring) -> None:
        self.plan = plan
        models = range(len(plan.analyses))
        self._specs = {(model, io): spec for model in models for io, spec in enumerate(plan.inputs(model))}
        outputs = {(model, io): name for model in models for io, name in enumerate(plan.outputs(model))}
        self._sources = {target: source for source, target in wiring.edges}
        _check("output", [source for source, _ in wiring.edges], outputs)
        _check("input", [*self._sources, *wiring.inputs], self._specs)
        if len({*self._sources, *wiring.inputs}) < len(wiring.edges) + len(wiring.inputs):
            raise CalibError("the package's MANIFEST feeds one input twice")
        open_ports = dict.fromkeys([*wiring.inputs, *(port for port in self._specs if port not in self._sources)])
        self._input_names = _unique({port: self._specs[port].name for port in open_ports})
        self._output_names = _unique(outputs)
        self.inputs: list[InputSpec] = [self._specs[p]._replace(name=name) for p, name in self._input_names.items()]
        self.outputs = list(self._output_names.values())

    def run(self, feed: Feed, observer: Observer) -> dict[str, Any]:
        """Give every model's outputs by name."""
        results: dict[Port, Any] = {}
        for model in range(len(self.plan.analyses)):
            own = self.feed_for(model, feed)
            for target, source in self._sources.items():
                if target[0] == model:
                    spec = self._specs[target]
                    own[spec.name] = conform_value(results[source], spec, f"output {source[1]} of model {source[0]}")
            results.update(((model, io), value) for io, value in enumerate(self.plan.run(model, own, observer)))
        return {name: results[port] for port, name in self._output_names.items()}

    def feed_for(self, model: int, feed: Feed) -> Feed:
        """The part of a sample that goes to one model, under that model's names."""
        names = self._input_names.items()
        return {self._specs[port].name: feed[name] for port, name in names if port[0] == model and name in feed}


def _check(side: str, ports: list[Port], existing: dict[Port, Any]) -> None:
    for model, io in ports:
        if (model, io) not in existing:
            raise CalibError(f"the package's MANIFEST names {model}:0:{io}, but there is no such {side}")


def _unique(names: dict[Port, str]) -> dict[Port, str]:
    users = Counter(name for _, name in {(model, name) for (model, _), name in names.items()})
    return {(model, io): name if users[name] == 1 else f"{model}:0:{io}" for (model, io), name in names.items()}
