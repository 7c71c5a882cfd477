"""The one place that opens ONNX Runtime sessions."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort
from onnx import ModelProto

from calib.core.errors import CalibError
from calib.exec.graph.load import Model
from calib.exec.run import allocation
from calib.exec.run import providers as known_providers
from calib.exec.run.providers import CPU, QNN, ChosenProvider
from calib.exec.run.providers import Provider as Provider

_HINTS = {
    "not a registered function/op": "give its library with --custom-ops",
    "CPU EP": "add --provider cpu to run what the NPU refuses on the CPU",
}
_redirecting = threading.Lock()


@dataclass(frozen=True)
class Runtime:
    """How sessions are set up."""

    providers: tuple[ChosenProvider, ...] = (ChosenProvider(CPU),)
    custom_ops: tuple[Path, ...] = ()
    threads: int = 1

    @property
    def provider_names(self) -> list[str]:
        """In order of preference."""
        return [provider.name for provider in self.providers]

    @property
    def fixed_shapes(self) -> bool:
        """Whether a provider takes no open dimensions, so that each shape of input needs a session of its own."""
        return QNN in self.provider_names

    def options(self, folder: Path | None = None, optimize: bool = True) -> ort.SessionOptions:
        """ONNX Runtime's defaults in all that bears on results. `folder` holds the external weights."""
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = self.threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if folder:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        return options

    def start(self, content: bytes | Path, options: ort.SessionOptions, name: object) -> ort.InferenceSession:
        """Open a model, which errors call `name`. `options` serves for this one session."""
        try:
            for library in self.custom_ops:
                options.register_custom_ops_library(str(library))
            providers = known_providers.attach(self.providers, options)
            with _stdout_to_stderr() if QNN in self.provider_names else nullcontext():
                session = ort.InferenceSession(content, options, providers, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            hints = "".join(f"; {hint}" for symptom, hint in _HINTS.items() if symptom in str(error))
            raise CalibError(f"ONNX Runtime cannot load {name}: {str(error).strip()}{hints}") from error
        if missing := [provider for provider in self.provider_names if provider not in session.get_providers()]:
            raise CalibError(f"{missing[0]} is installed but did not start; check its drivers and libraries")
        return session

    def open(self, model: Model, proto: ModelProto, optimize: bool = True, small: bool = False) -> ort.InferenceSession:
        """Open `proto`, one of the many parts in which `model` is recorded. `small` says so of all its tensors."""
        model.check_unchanged()
        options = self.options(model.folder, optimize)
        options.enable_mem_pattern = False
        allocation.configure(options, small)
        # By default, a MatMul that is fused with its weight's DequantizeLinear rounds its other input to 8 bits.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        try:
            return self.start(proto.SerializeToString(), options, model.path)
        except CalibError:
            if not optimize:
                raise
            # Some fusions break a graph in which a tensor that they remove is also an output.
            return self.open(model, proto, optimize=False, small=small)


def configure(providers: Sequence[Provider] | str | None, custom_ops: Sequence[Path]) -> Runtime:
    """Check the user's choices. A provider may go by its short name, such as "cuda"."""
    chosen = tuple(map(known_providers.choose, [providers] if isinstance(providers, str) else providers or ()))
    for library in custom_ops:
        if not library.is_file():
            raise CalibError(f"there is no custom-operator library at {library}")
    return Runtime(chosen or (ChosenProvider(CPU),), tuple(library.resolve() for library in custom_ops))


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Qualcomm's libraries print to standard output as they load, which would break a command's JSON."""
    with _redirecting:
        sys.stdout.flush()
        saved = os.dup(1)
        try:
            os.dup2(2, 1)
            yield
        finally:
            os.dup2(saved, 1)
            os.close(saved)
