"""A quantization calibrator for ONNX models: record once, decide later.

Names are imported on first use, so that reading a dump loads none of onnx, onnxruntime and numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from calib.comparing import compare as compare
    from calib.core.errors import CalibError as CalibError
    from calib.core.hook import Hook as Hook
    from calib.core.keys import Key as Key
    from calib.diffing import diff as diff
    from calib.exporting import export as export
    from calib.loading import load as load
    from calib.merging import merge as merge
    from calib.planning import plan as plan
    from calib.quantizing import quantize as quantize
    from calib.recorder import Recorder as Recorder
    from calib.recording import record as record
    from calib.reporting import report as report
    from calib.stats import Stats as Stats
    from calib.stats import TensorStats as TensorStats

_HOMES = {
    "CalibError": "core.errors",
    "Hook": "core.hook",
    "Key": "core.keys",
    "Recorder": "recorder",
    "Stats": "stats",
    "TensorStats": "stats",
    "compare": "comparing",
    "diff": "diffing",
    "export": "exporting",
    "load": "loading",
    "merge": "merging",
    "plan": "planning",
    "quantize": "quantizing",
    "record": "recording",
    "report": "reporting",
}

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'calib' has no attribute {name!r}")
        return getattr(import_module(f"calib.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
