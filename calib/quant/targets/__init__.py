"""What each runtime takes and runs fast, in a file for each. No pass names a runtime: it asks the `Target`."""

from calib.core.errors import CalibError
from calib.quant.targets import npu, onnxruntime_cpu, openvino, qnn, tensorrt
from calib.quant.targets.target import Target

TARGETS = {
    target.name: target
    for target in (*onnxruntime_cpu.TARGETS, tensorrt.TARGET, openvino.TARGET, qnn.TARGET, npu.TARGET)
}


def look_up(name: str) -> Target:
    """A target by its name. "cpu" is the machine that this runs on."""
    if name == "cpu":
        return onnxruntime_cpu.this_machine()
    if name not in TARGETS:
        raise CalibError(f"there is no target {name!r}; choose from cpu, {', '.join(TARGETS)}")
    return TARGETS[name]
