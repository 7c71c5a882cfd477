"""The quantizers that calib is compared with. Each writes `out` from a model and its calibration samples."""

import logging
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import onnx
from accuracy_work import WEIGHTED, layers
from labelled import Feed
from onnx import numpy_helper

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
        weighted = [layer.node.name for layer in layers(onnx.load(model).graph)]
        quantize_static(
            model,
            out,
            _Chunks(feeds),
            per_channel=True,
            activation_type=QuantType.QUInt8,
            calibrate_method=CalibrationMethod[method],
            op_types_to_quantize=list(WEIGHTED) if weighted_only else None,
            nodes_to_quantize=weighted if weighted_only else None,
            extra_options={"CalibStridedMinMax": 4} if method == "Percentile" else None,
        )


def _ort_dynamic(model: Path, feeds: list[Feed], out: Path) -> None:
    """On MatMul alone, since its integer Conv is slower than float."""
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        quantize_dynamic(_upgraded(model, Path(folder)), out, op_types_to_quantize=["MatMul"])


def _ort_int4(model: Path, feeds: list[Feed], out: Path) -> None:
    """Rounding to nearest in blocks of 32 with a zero point, on the fast kernel."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.WARNING)
    quantizer = MatMulNBitsQuantizer(_loaded(model), block_size=32, is_symmetric=False, accuracy_level=4)
    quantizer.process()
    onnx.save(quantizer.model.model, out)


def _import_nncf() -> ModuleType:
    """Import NNCF quietly, and without PyTorch, which it would load for nothing."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    import nncf

    nncf.set_log_level(logging.ERROR)
    return nncf


def _nncf(tell_kind: bool, model: Path, feeds: list[Feed], out: Path) -> None:
    """With `tell_kind`, a model with attention is declared a transformer, as NNCF advises."""
    nncf, proto = _import_nncf(), _loaded(model)
    attends = sum(node.op_type == "Softmax" for node in proto.graph.node) > 1
    kind = nncf.ModelType.TRANSFORMER if attends and tell_kind else None
    onnx.save(nncf.quantize(proto, nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind), out)


def _nncf_int4(model: Path, feeds: list[Feed], out: Path) -> None:
    """With AWQ and scale estimation, in blocks of 32 with a zero point."""
    nncf = _import_nncf()
    options = {"group_size": 32, "subset_size": len(feeds), "awq": True, "scale_estimation": True}
    mode = nncf.CompressWeightsMode.INT4_ASYM
    # Below opset 21 it writes MatMulNBits with zero points that ONNX Runtime refuses.
    proto = _with_stored_transposes(_loaded(model, opset=21))
    onnx.save(nncf.compress_weights(proto, mode=mode, dataset=nncf.Dataset(feeds), **options), out)


def _with_stored_transposes(proto: onnx.ModelProto) -> onnx.ModelProto:
    """PyTorch's exporter leaves a large head as a Transpose of a weight, on which NNCF's compression fails."""
    graph = proto.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "Transpose" and node.input[0] in weights]:
        array = numpy_helper.to_array(weights[node.input[0]]).transpose(onnx.helper.get_node_attr_value(node, "perm"))
        graph.initializer.append(numpy_helper.from_array(array, node.output[0]))
        graph.node.remove(node)
    for name in weights.keys() - {name for node in graph.node for name in node.input}:
        graph.initializer.remove(weights[name])
    return proto


def _loaded(model: Path, opset: int = 13) -> onnx.ModelProto:
    """At `opset` or later. The default is the first that has per-channel weights."""
    proto = onnx.load(model)
    if next(entry.version for entry in proto.opset_import if not entry.domain) < opset:
        proto = onnx.version_converter.convert_version(proto, opset)
    return proto


def _upgraded(model: Path, folder: Path) -> Path:
    """A copy in `folder`, since ONNX Runtime writes beside its input."""
    proto = _loaded(model)
    weights = {tensor.name for tensor in proto.graph.initializer}
    # quantize_dynamic transposes a Gemm's weight, and then fails on the shape that was declared for it.
    for info in [info for info in proto.graph.value_info if info.name in weights]:
        proto.graph.value_info.remove(info)
    onnx.save(proto, folder / model.name)
    return folder / model.name


PEERS: dict[str, Quantizer] = {
    "ort-minmax-all": partial(_ort, "MinMax", False),
    "ort-minmax-weighted": partial(_ort, "MinMax", True),
    "ort-percentile-all": partial(_ort, "Percentile", False),
    "ort-percentile-weighted": partial(_ort, "Percentile", True),
    "ort-dynamic": _ort_dynamic,
    "nncf": partial(_nncf, True),
    "nncf-defaults": partial(_nncf, False),
    "ort-int4": _ort_int4,
    "nncf-int4": _nncf_int4,
}
