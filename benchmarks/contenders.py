"""What the speed benchmark times. Each contender does its imports, then returns the whole call, set-up included."""

import logging
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from isolation import Call
from zoo import Feed


class Contender(NamedTuple):
    """A column's title, and how to get the call to time from a model and its samples."""

    title: str
    prepare: Callable[[Path, list[Feed]], Call]


class Reader:
    """Samples as ONNX Runtime's calibrators read them."""

    def __init__(self, feeds: list[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def _inference(model: Path, feeds: list[Feed]) -> Call:
    import onnxruntime

    def call() -> None:
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        for feed in feeds:
            session.run(None, feed)

    return call


def _ort(method: str, model: Path, feeds: list[Feed]) -> Call:
    from onnxruntime.quantization import CalibrationMethod, create_calibrator

    def call() -> None:
        with tempfile.TemporaryDirectory() as folder:
            # The calibrator writes a copy beside the model that it is given.
            link = Path(folder, model.name)
            link.symlink_to(model)
            calibrator = create_calibrator(link, None, f"{folder}/augmented.onnx", CalibrationMethod[method])
            chunk = len(feeds) if method == "MinMax" else _samples_that_fit(calibrator.infer_session, feeds[0])
            for start in range(0, len(feeds), chunk):
                calibrator.collect_data(Reader(feeds[start : start + chunk]))
            calibrator.compute_data()

    return call


def _samples_that_fit(session: Any, feed: Feed) -> int:
    """ORT's histogram calibrators hold every tensor of a chunk's samples, and peak near twice that."""
    budget = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 6
    return max(1, budget // int(sum(array.nbytes for array in session.run(None, feed))))


def _nncf(model: Path, feeds: list[Feed]) -> Call:
    """NNCF has no public call that only collects, so this follows `nncf.quantize` until it has its ranges' statistics.

    It observes only the tensors that it will quantize. Smoothing and bias correction, which need more, are left out.
    """
    # NNCF imports PyTorch wherever it finds it, at a cost in time and memory that its ONNX users need not pay.
    sys.modules["torch"] = None  # type: ignore[assignment]

    import nncf
    import nncf.onnx.engine
    import nncf.onnx.statistics.aggregator
    import nncf.quantization.algorithms.min_max.onnx_backend
    import onnx
    from nncf.onnx.graph.passes import apply_preprocess_passes
    from nncf.quantization.algorithms.min_max.algorithm import MinMaxQuantization
    from nncf.quantization.algorithms.pipeline import collect_statistics

    nncf.set_log_level(logging.ERROR)

    def call() -> None:
        proto = apply_preprocess_passes(onnx.load(model))
        graph = nncf.build_graph(proto)
        points = MinMaxQuantization(subset_size=len(feeds)).get_statistic_points(proto, graph)
        collect_statistics(points, proto, graph, nncf.Dataset(feeds))

    return call


def _calib(model: Path, feeds: list[Feed], minmax_only: bool = False) -> Call:
    import calib.quant.assessment  # noqa: F401  A recording would import it at its end.
    from calib.api.record import record

    return partial(record, model, feeds, minmax_only=minmax_only)


CONTENDERS = {
    "inference": Contender("Plain inference", _inference),
    "ort-minmax": Contender("ORT MinMax", partial(_ort, "MinMax")),
    "ort-percentile": Contender("ORT Percentile", partial(_ort, "Percentile")),
    "nncf": Contender("NNCF", _nncf),
    "calib": Contender("calib", _calib),
    "calib-minmax": Contender("calib `--minmax-only`", partial(_calib, minmax_only=True)),
}
