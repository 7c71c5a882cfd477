"""A quantization calibrator for ONNX models: record once, decide later.

Names are imported on first use, so that reading a dump loads none of onnx, onnxruntime and numba.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from calib.api.compare import compare as compare
    from calib.api.diff import diff as diff
    from calib.api.export import export as export
    from calib.api.load import load as load
    from calib.api.merge import merge as merge
    from calib.api.plan import plan as plan
    from calib.api.quantize import quantize as quantize
    from calib.api.record import record as record
    from calib.api.recorder import Recorder as Recorder
    from calib.api.report import report as report
    from calib.core.errors import CalibError as CalibError
    from calib.core.hook import Hook as Hook
    from calib.core.keys import Key as Key
    from calib.stats import Stats as Stats
    from calib.stats import TensorStats as TensorStats

# ONNX Runtime sends usage data to its makers unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_HOMES = {
    "CalibError": "core.errors",
    "Hook": "core.hook",
    "Key": "core.keys",
    "Recorder": "api.recorder",
    "Stats": "stats",
    "TensorStats": "stats",
    "compare": "api.compare",
    "diff": "api.diff",
    "export": "api.export",
    "load": "api.load",
    "merge": "api.merge",
    "plan": "api.plan",
    "quantize": "api.quantize",
    "record": "api.record",
    "report": "api.report",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name == "merging":  # Its warning is filtered before the first merge.
            return import_module("calib.merging")
        if name not in _HOMES:
            raise AttributeError(f"module 'calib' has no attribute {name!r}")
        from calib.io import interrupts

        with interrupts.deferred():  # An exception inside the import of onnx can crash the process.
            return getattr(import_module(f"calib.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
