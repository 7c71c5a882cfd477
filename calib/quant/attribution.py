"""Find the tensors at which a quantized model's error grows."""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from calib.core.catalog import MASK_FLOOR
from calib.core.keys import Key
from calib.exec.graph.nodes import Index
from calib.exec.plan.analysis import Analysis

_INTEGER = re.compile("uantize|Integer|NBits|^Q[A-Z]")


class TensorError(NamedTuple):
    """A tensor that both models have."""

    name: str
    operator: str
    sqnr: float
    """In dB, with all the error that has built up by this point."""
    added: float
    """The noise that arises here, as a share of the signal: its own share less that of its worst source.

    It is 0 where nothing is rounded. There a share can grow only because the signal shrinks, as in a mean near zero.
    """


@dataclass
class Calling:
    """A hook that passes each tensor to a function."""

    function: Callable[[str, NDArray[Any]], None]

    def begin_sample(self, index: int) -> None:
        pass

    def tensor(self, key: Key, name: str, array: NDArray[Any]) -> None:
        self.function(name, array)

    def end_sample(self, index: int) -> None:
        pass


class Attribution:
    """Show it each sample of the float model through `remember`, then of the quantized one through `compare`."""

    def __init__(self, reference: Analysis, quantized: Analysis, memory: int) -> None:
        self._reference, self._memory = reference, memory
        own, other = (Counter(tensor.name for tensor in analysis.tensors) for analysis in (reference, quantized))
        self._tensors = {t.name: t for t in reference.tensors if own[t.name] == other[t.name] == 1 and not t.constant}
        stand_ins = _dequantized(quantized.index)
        self._names = {stand_ins.get(name, name): name for name in self._tensors}
        self._rounding = {self._names[value] for value in _rounding(quantized, self._names)} or set(self._tensors)
        self._most = max(memory // 8 // max(len(self._tensors), 1), 1024)
        self._signal: dict[str, float] = defaultdict(float)
        self._noise: dict[str, float] = defaultdict(float)
        self.begin_sample()

    def begin_sample(self) -> None:
        """Forget the last sample's values."""
        self._kept: dict[str, deque[tuple[tuple[int, ...], NDArray[np.float32]]]] = defaultdict(deque)
        self._bytes = 0

    def remember(self, name: str, array: NDArray[Any]) -> None:
        """Keep a value of the float model, or as much of it as the budget allows."""
        if name in self._tensors and self._bytes < self._memory:
            self._kept[name].append((array.shape, values := self._thinned(array)))
            self._bytes += values.nbytes

    def compare(self, name: str, array: NDArray[Any]) -> None:
        """Set a value of the quantized model against the one that was kept."""
        name = self._names.get(name, "")
        if not self._kept.get(name):
            return
        shape, reference = self._kept[name].popleft()
        if shape != array.shape:
            return
        actual = self._thinned(array)
        real = np.isfinite(reference) & (reference > MASK_FLOOR if self._tensors[name].mask_role else True)
        if not real.all():
            reference, actual = reference[real], actual[real]
        with np.errstate(all="ignore"):
            actual -= reference
            self._signal[name] += float(np.einsum("i,i->", reference, reference))
            self._noise[name] += float(np.einsum("i,i->", actual, actual))

    def ranking(self) -> list[TensorError]:
        """The tensors that add the most come first."""
        ratios = {name: self._noise[name] / signal for name, signal in self._signal.items() if 0 < signal < math.inf}
        names = dict(zip(self._reference.values, (tensor.name for tensor in self._reference.tensors), strict=True))
        # For each value, the noise share of the nearest tensors that were compared: itself, or else its sources.
        reaching: dict[str, float] = {}
        ranked = []

        def settle(value: str, inherited: float) -> None:
            name = names.get(value, "")
            reaching[value] = ratio = ratios.get(name, inherited)
            if name in ratios:
                ratio = reaching[value] = math.inf if math.isnan(ratio) else ratio
                sqnr = -10 * math.log10(ratio) if ratio else math.inf
                added = ratio - inherited if ratio > inherited and name in self._rounding else 0.0
                ranked.append(TensorError(name, self._tensors[name].operator, sqnr, added))

        main = self._reference.index.main
        for value in main.inputs:
            settle(value, 0.0)
        for node in main.walk():
            sources = [*node.reads, *(value for body in node.bodies.values() for value in body.outputs)]
            inherited = max((reaching.get(value, 0.0) for value in sources), default=0.0)
            for value in filter(None, node.outputs):
                settle(value, inherited)
        return sorted(ranked, key=lambda tensor: -tensor.added)

    def _thinned(self, array: NDArray[Any]) -> NDArray[np.float32]:
        step = -(-array.size // self._most) or 1
        while math.gcd(step, array.size) > 1:  # Or it would meet the same few channels every time.
            step += 1
        with np.errstate(over="ignore"):
            return array.reshape(-1)[::step].astype(np.float32)


def _rounding(quantized: Analysis, compared: Container[str]) -> set[str]:
    """The compared tensors that have an integer operation between them and the last ones that were compared."""
    names = dict(zip(quantized.values, (tensor.name for tensor in quantized.tensors), strict=True))
    found: set[str] = set()
    carrying: set[str] = set()
    for node in quantized.index.main.walk():
        sources = [*node.reads, *(value for body in node.bodies.values() for value in body.outputs)]
        if _INTEGER.search(node.proto.op_type) or not carrying.isdisjoint(sources):
            for value in filter(None, node.outputs):
                if (name := names.get(value, value)) in compared:
                    found.add(name)
                else:
                    carrying.add(value)
    return found


def _dequantized(index: Index) -> dict[str, str]:
    """Each tensor that is quantized, to its value after rounding: before, it may lack a Relu that the range implies."""
    found = {}
    for node in index.main.walk():
        source = index.producers.get(node.inputs[0]) if node.operator.endswith("DequantizeLinear") else None
        if source and source.proto.op_type == "QuantizeLinear":
            found[source.inputs[0]] = node.outputs[0]
    return found
