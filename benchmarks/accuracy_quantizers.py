"""The quantizers that the accuracy benchmark compares. Each writes `out` from a model and its calibration samples."""

import logging
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx
from accuracy_scores import WEIGHTED
from zoo import Feed

Quantizer = Callable[[Path, list[Feed], Path], None]


def preprocess(model: Path, out: Path) -> None:
    """ONNX Runtime's recommended preparation, at an opset that has per-channel weights."""
    from onnxruntime.quantization import quant_pre_process

    with tempfile.TemporaryDirectory() as folder:
        quant_pre_process(_upgraded(model, Path(folder)), out, skip_symbolic_shape=True)


class _Chunks:
    """Samples as ONNX Runtime reads them a few at a time. Its histograms would otherwise hold every activation."""

    def __init__(self, feeds: list[Feed]) -> None:
        self._feeds, self._chunk = feeds, iter(feeds)

    def __len__(self) -> int:
        return len(self._feeds)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._chunk = iter(self._feeds[start_index:end_index])

    def get_next(self) -> Feed | None:
        return next(self._chunk, None)


def _ort(method: str, weighted_only: bool, model: Path, feeds: list[Feed], out: Path) -> None:
    from onnxruntime.quantization import CalibrationMethod, QuantType, quantize_static

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        model = _upgraded(model, Path(folder))
        graph = onnx.load(model).graph
        constants = {tensor.name for tensor in graph.initializer}
        for node in graph.node:
            if constants.issuperset(node.input):
                constants.update(node.output)
        layers = [node.name for node in graph.node if node.op_type in WEIGHTED and node.input[1] in constants]
        quantize_static(
            model,
            out,
            _Chunks(feeds),
            per_channel=True,
            activation_type=QuantType.QUInt8,
            calibrate_method=CalibrationMethod[method],
            op_types_to_quantize=list(WEIGHTED) if weighted_only else None,
            nodes_to_quantize=layers if weighted_only else None,
            extra_options={"CalibStridedMinMax": 4} if method == "Percentile" else None,
        )


def _nncf(model: Path, feeds: list[Feed], out: Path) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # NNCF would import it for nothing.
    import nncf

    nncf.set_log_level(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        proto = onnx.load(_upgraded(model, Path(folder)))
    attends = sum(node.op_type == "Softmax" for node in proto.graph.node) > 1
    kind = nncf.ModelType.TRANSFORMER if attends else None
    onnx.save(nncf.quantize(proto, nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind), out)


def _calib(search: bool, model: Path, feeds: list[Feed], out: Path) -> None:
    import calib

    calib.quantize(model, calib.record(model, feeds), out, data=feeds if search else None)


def _upgraded(model: Path, folder: Path) -> Path:
    """A copy in `folder`, since ONNX Runtime writes beside its input."""
    proto = onnx.load(model)
    if next(entry.version for entry in proto.opset_import if not entry.domain) < 13:
        proto = onnx.version_converter.convert_version(proto, 13)
    onnx.save(proto, folder / model.name)
    return folder / model.name


PEERS: dict[str, Quantizer] = {
    "ort-minmax-all": partial(_ort, "MinMax", False),
    "ort-minmax-weighted": partial(_ort, "MinMax", True),
    "ort-percentile-all": partial(_ort, "Percentile", False),
    "ort-percentile-weighted": partial(_ort, "Percentile", True),
    "nncf": _nncf,
}
OURS: dict[str, Quantizer] = {"calib": partial(_calib, False), "calib-data": partial(_calib, True)}
