"""A stand-in for an InferenceSession that records while it runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from onnx import TypeProto

from calib.core.arguments import public
from calib.core.conform import conform_value
from calib.core.dataset import Feed
from calib.core.errors import CalibError
from calib.exec.graph import elements
from calib.exec.run.execution_plan import ExecutionPlan


class Argument(NamedTuple):
    """An input or an output, described as ONNX Runtime's NodeArg does."""

    name: str
    type: str
    shape: list[int | str | None]


class RecordingSession:
    """One model of a `calib.Recorder`. Each call of `run` is a sample. Safe across threads."""

    def __init__(self, plan: ExecutionPlan, model: int, record: Callable[[int, Feed], list[Any]]) -> None:
        self._plan, self._model, self._record = plan, model, record
        self._analysis = plan.analyses[model]
        self._specs = {spec.name: spec for spec in plan.inputs(model)}
        self._outputs = {name: position for position, name in enumerate(plan.outputs(model))}

    @public
    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """Give the model's own outputs: those named, or all. `run_options` is ignored."""
        name = self._analysis.index.model.path.name
        for side, asked, existing in (
            ("output", output_names or (), self._outputs),
            ("input", input_feed, self._specs),
        ):
            if unknown := [value for value in asked if value not in existing]:
                raise CalibError(f"{name} has no {side} {unknown[0]!r}; it has {', '.join(map(repr, existing))}")
        if missing := [spec.name for spec in self._specs.values() if spec.required and spec.name not in input_feed]:
            raise CalibError(f"the feed for {name} lacks the input {missing[0]!r}")
        where = f"the feed for {name}"
        feed = {key: conform_value(_unwrapped(value), self._specs[key], where) for key, value in input_feed.items()}
        results = self._record(self._model, feed)
        chosen = [results[self._outputs[output]] for output in output_names] if output_names else results
        return [_owned(result) for result in chosen]

    def get_inputs(self) -> list[Argument]:
        """The inputs that have no initializer."""
        return [argument for argument in self._inputs if argument.name not in self._analysis.index.weights]

    def get_overridable_initializers(self) -> list[Argument]:
        """The inputs that have one."""
        return [argument for argument in self._inputs if argument.name in self._analysis.index.weights]

    def get_outputs(self) -> list[Argument]:
        """The outputs."""
        main = self._analysis.index.main
        return [self._argument(*output) for output in zip(main.outputs, main.output_types, strict=True)]

    def get_providers(self) -> list[str]:
        """The providers that the recorder was given."""
        return self._plan.options.runtime.provider_names

    def get_modelmeta(self) -> SimpleNamespace:
        """The model's metadata, under ONNX Runtime's names."""
        proto = self._analysis.index.model.proto
        return SimpleNamespace(
            producer_name=proto.producer_name,
            graph_name=proto.graph.name,
            domain=proto.domain,
            description=proto.doc_string,
            graph_description=proto.graph.doc_string,
            version=proto.model_version if proto.HasField("model_version") else np.iinfo(np.int64).max,
            custom_metadata_map={entry.key: entry.value for entry in proto.metadata_props},
        )

    @cached_property
    def _inputs(self) -> list[Argument]:
        main = self._analysis.index.main
        return [self._argument(*input_) for input_ in zip(main.inputs, main.input_types, strict=True)]

    def _argument(self, name: str, declared: TypeProto) -> Argument:
        inferred = self._analysis.types[name]
        held = (t.optional_type.elem_type if t.HasField("optional_type") else t for t in (declared, inferred))
        shape = next(filter(None, map(elements.shape, held)), ())
        return Argument(name, elements.spell(inferred), list(shape))


def _unwrapped(value: Any) -> Any:
    return value.numpy() if type(value).__name__ == "OrtValue" else value


def _owned(result: Any) -> Any:
    """The caller may write to an output, which could be a constant of the plan or another output as well."""
    if isinstance(result, list):
        return [_owned(element) for element in result]
    return result.copy() if isinstance(result, np.ndarray) else result
