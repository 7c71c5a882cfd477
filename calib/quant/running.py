"""Run a network, of any size, without writing it to a file."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import helper

from calib.core.dataset import Feed
from calib.core.errors import CalibError
from calib.exec.run.runtime import Runtime
from calib.exec.run.state import State
from calib.quant.network import Network


class Session:
    """Gives the network's outputs, and the tensors of its main graph that `taps` names."""

    def __init__(self, network: Network, runtime: Runtime, taps: Sequence[str] = (), optimize: bool = True) -> None:
        proto, large = network.skeleton()
        self._names = list(dict.fromkeys([*network.main.outputs, *taps]))
        extra = [name for name in self._names if name not in network.main.outputs]
        proto.graph.output.extend(map(helper.make_empty_tensor_value_info, extra))
        settings = options(runtime)
        if not optimize:
            settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # ONNX Runtime borrows these arrays' memory.
        self._values = [ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array)) for array in large.values()]
        if large:
            settings.add_external_initializers(list(large), self._values)
        self._session = load(proto.SerializeToString(), settings, runtime, network)
        self._path = network.model.path

    def run(self, feed: Feed) -> dict[str, Any]:
        """One sample that has every input."""
        try:
            return dict(zip(self._names, self._session.run(self._names, feed), strict=True))
        except Exception as error:
            raise CalibError(f"{self._path} fails on a sample: {error}") from error

    def run_all(self, feeds: Iterable[Feed], state: State) -> Iterator[dict[str, Any]]:
        """Samples in order, each with the state that the one before left."""
        carried: Feed = {}
        for feed in feeds:
            outputs = self.run(state.complete(feed, carried))
            carried = state.following(outputs)
            yield outputs


def options(runtime: Runtime) -> ort.SessionOptions:
    """Those that a user's own session would have, but for logging and idle threads."""
    settings = ort.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 4, runtime.threads
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    for library in runtime.custom_ops:
        settings.register_custom_ops_library(str(library))
    return settings


def load(
    source: bytes | Path, settings: ort.SessionOptions, runtime: Runtime, network: Network
) -> ort.InferenceSession:
    """Open what was written of a network."""
    try:
        providers = [(name, dict(own)) for name, own in runtime.providers]
        return ort.InferenceSession(source, settings, providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise CalibError(f"ONNX Runtime cannot load {network.model.path} once it is rewritten: {error}") from error
