"""Open ONNX Runtime sessions."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnx import ModelProto

from calib.core.errors import CalibError
from calib.exec.graph.load import Model

CPU = "CPUExecutionProvider"
Provider = str | tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Runtime:
    """How sessions are set up."""

    providers: tuple[tuple[str, tuple[tuple[str, str], ...]], ...] = ((CPU, ()),)
    custom_ops: tuple[Path, ...] = ()
    threads: int = 1

    @property
    def provider_names(self) -> list[str]:
        """In order of preference."""
        return [name for name, _ in self.providers]

    def open(self, model: Model, proto: ModelProto, optimize: bool = True) -> ort.InferenceSession:
        """Open `proto`, a part of `model`."""
        model.check_unchanged()
        content = proto.SerializeToString()
        try:
            try:
                session = self._open(model, content, optimize)
            except Exception:
                if not optimize:
                    raise
                # Some fusions break a graph in which a tensor that they remove is also an output.
                session = self._open(model, content, False)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            hint = "; give its library with --custom-ops" if "not a registered function/op" in str(error) else ""
            raise CalibError(f"ONNX Runtime cannot load {model.path}: {error}{hint}") from error
        if missing := [name for name in self.provider_names if name not in session.get_providers()]:
            raise CalibError(f"{missing[0]} is installed but did not start; check its drivers and libraries")
        return session

    def _open(self, model: Model, content: bytes, optimize: bool) -> ort.InferenceSession:
        _share_arena()
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = self.threads
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(model.folder))
        # By default, a MatMul that is fused with its weight's DequantizeLinear rounds its other input to 8 bits.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        for library in self.custom_ops:
            options.register_custom_ops_library(str(library))
        providers = [(name, dict(settings)) for name, settings in self.providers]
        return ort.InferenceSession(content, options, providers, enable_fallback=False)


def configure(providers: Sequence[Provider] | str | None, custom_ops: Sequence[Path]) -> Runtime:
    """Check the user's choices. A provider may go by its short name, such as "cuda"."""
    available = ort.get_available_providers()
    names = {
        spelling.lower(): name for name in available for spelling in (name, name.removesuffix("ExecutionProvider"))
    }
    chosen = []
    for provider in [providers] if isinstance(providers, str) else providers or [CPU]:
        name, settings = (provider, {}) if isinstance(provider, str) else provider
        if name.lower() not in names:
            raise CalibError(f"there is no provider {name!r}; those available are {', '.join(available)}")
        chosen.append((names[name.lower()], tuple((key, str(value)) for key, value in settings.items())))
    for library in custom_ops:
        if not library.is_file():
            raise CalibError(f"there is no custom-operator library at {library}")
    return Runtime(tuple(chosen), tuple(library.resolve() for library in custom_ops))


@cache
def _share_arena() -> None:
    """Let all segments reuse the same memory. With an arena each, they would together hold every activation."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    with suppress(RuntimeError):  # The program has registered its own.
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg(0, -1, -1, -1))
