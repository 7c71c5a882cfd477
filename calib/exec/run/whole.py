"""Run a whole model in one session, set up as its users' own would be."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import ModelProto

from calib.core.dataset import Feed
from calib.core.errors import CalibError
from calib.exec.graph.load import load
from calib.exec.run.fixed_shapes import SessionPerShape, has_open_dimensions
from calib.exec.run.providers import CPU, QNN
from calib.exec.run.runtime import Runtime


class WholeModel:
    """A model under ONNX Runtime's default session options, so that what is measured is what users will get.

    Args:
        source: A file, or a model whose external weights are in `arrays` or in files under `folder`.
        name: What error messages call the model. By default, the file's path.
        optimize: False runs each operator as it is written.
        prepack: False leaves external weights on disk until they are used, where kernels would copy them at once.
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
        prepack: bool = True,
    ) -> None:
        self.name = name or (str(source) if isinstance(source, Path) else "the model")
        # ONNX Runtime borrows these arrays' memory for as long as the session lives.
        self._borrowed = {
            key: ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array)) for key, array in (arrays or {}).items()
        }

        def start(model: Path | ModelProto) -> ort.InferenceSession:
            options = runtime.options(folder, optimize)
            if not prepack:
                options.add_session_config_entry("session.disable_prepacking", "1")
            if self._borrowed:
                options.add_external_initializers(list(self._borrowed), list(self._borrowed.values()))
            # What the NPU refuses would silently run on the CPU, and be measured in its place.
            if QNN in runtime.provider_names and CPU not in runtime.provider_names:
                options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            return runtime.start(model if isinstance(model, Path) else model.SerializeToString(), options, self.name)

        if runtime.fixed_shapes and isinstance(source, Path):
            loaded = load(source)
            source, folder = loaded.proto, loaded.folder
        if runtime.fixed_shapes and isinstance(source, ModelProto) and has_open_dimensions(source):
            self._session: Any = SessionPerShape(source, start)
            self.outputs: list[str] = [output.name for output in source.graph.output]
        else:
            self._session = start(source)
            self.outputs = [output.name for output in self._session.get_outputs()]

    def run(self, feed: Feed, outputs: Sequence[str] | None = None) -> dict[str, Any]:
        """The outputs, by name, for one sample that has every input."""
        names = self.outputs if outputs is None else list(outputs)
        try:
            return dict(zip(names, self._session.run(names, feed), strict=True))
        except CalibError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise CalibError(f"{self.name} fails on a sample: {error}") from error
