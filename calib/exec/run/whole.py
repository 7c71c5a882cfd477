"""Run a whole model in one session, set up as its users' own would be."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import ModelProto

from calib.core.dataset import Feed
from calib.core.errors import CalibError
from calib.exec.run.runtime import Runtime
from calib.exec.run.state import State


class WholeModel:
    """A model under ONNX Runtime's default session options, so that what is measured is what users will get.

    Args:
        source: A file, or a model whose external weights are in `arrays` or in files under `folder`.
        name: What error messages call the model. By default, the file's path.
        optimize: False runs each operator as it is written.
    """

    def __init__(
        self,
        source: Path | ModelProto,
        runtime: Runtime,
        *,
        arrays: Mapping[str, NDArray[Any]] | None = None,
        folder: Path | None = None,
        name: str = "",
        optimize: bool = True,
    ) -> None:
        self.name = name or (str(source) if isinstance(source, Path) else "the model")
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, runtime.threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if folder:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        for library in runtime.custom_ops:
            options.register_custom_ops_library(str(library))
        # ONNX Runtime borrows these arrays' memory for as long as the session lives.
        self._borrowed = [ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(a)) for a in (arrays or {}).values()]
        if arrays:
            options.add_external_initializers(list(arrays), self._borrowed)
        content = source if isinstance(source, Path) else source.SerializeToString()
        try:
            providers = [(provider, dict(settings)) for provider, settings in runtime.providers]
            self._session = ort.InferenceSession(content, options, providers, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise CalibError(f"ONNX Runtime cannot load {self.name}: {error}") from error
        self.outputs: list[str] = [output.name for output in self._session.get_outputs()]

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """The outputs, by name, for one sample that has every input."""
        names = self.outputs if outputs is None else list(outputs)
        try:
            return dict(zip(names, self._session.run(names, feed), strict=True))
        except Exception as error:
            raise CalibError(f"{self.name} fails on a sample: {error}") from error

    def run_all(self, feeds: Iterable[Feed], state: State) -> Iterator[dict[str, Any]]:
        """The outputs for samples in order, each of which gets the state that the one before it left."""
        carried: Feed = {}
        for feed in feeds:
            outputs = self.run(state.complete(feed, carried))
            carried = state.following(outputs)
            yield outputs
