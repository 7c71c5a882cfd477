"""Run a model with open dimensions on a provider that takes none, such as Qualcomm's."""

import copy
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import ModelProto, helper

from calib.core.dataset import Feed
from calib.exec.graph import elements

KEPT_SESSIONS = 4

Shapes = tuple[tuple[str, tuple[int, ...]], ...]


class SessionPerShape:
    """Stands for a session of `proto`. For each shape of input, `start` opens a copy that has that shape written in."""

    def __init__(self, proto: ModelProto, start: Callable[[ModelProto], ort.InferenceSession]) -> None:
        self._proto, self._start = proto, start
        self._session = lru_cache(KEPT_SESSIONS)(self._open)

    def run(self, outputs: Sequence[str], feed: Feed) -> Any:
        """As `InferenceSession.run`."""
        shapes = tuple((name, value.shape) for name, value in feed.items() if isinstance(value, np.ndarray))
        return self._session(shapes).run(outputs, feed)

    def _open(self, shapes: Shapes) -> ort.InferenceSession:
        proto, given = copy.deepcopy(self._proto), dict(shapes)
        for info in proto.graph.input:
            if info.name in given and info.type.HasField("tensor_type"):
                info.type.CopyFrom(helper.make_tensor_type_proto(info.type.tensor_type.elem_type, given[info.name]))
        return self._start(proto)


def has_open_dimensions(proto: ModelProto) -> bool:
    """Whether the model leaves the size of any input open."""
    shapes = [elements.shape(info.type) for info in proto.graph.input]
    return any(shape is None or not all(isinstance(size, int) for size in shape) for shape in shapes)
