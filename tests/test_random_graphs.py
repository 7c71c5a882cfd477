"""Random graphs with nested control flow, against ONNX's reference evaluator."""

import itertools
from collections import defaultdict

import numpy as np
import pytest
from cases import build, feeds, rand
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from oracle import assert_holds

import calib


class Writer:
    """Writes a graph in ONNX's text form, where a `Spy` node follows each value. Every value has three columns."""

    def __init__(self, seed):
        self.rng, self.numbers = np.random.default_rng(seed), itertools.count()

    def name(self):
        return f"v{next(self.numbers)}"

    def block(self, visible, depth):
        """Lines, and the last value that they define."""
        lines, visible = [], list(visible)
        for _ in range(self.rng.integers(1, 5)):
            kinds = [self.plain, self.plain, self.branch, self.loop, self.scan] if depth else [self.plain]
            out = self.name()
            lines += [self.rng.choice(kinds)(out, visible, depth - 1), self.spy(out)]
            visible.append(out)
        return "\n".join(lines), out

    def spy(self, value):
        return f'{value}_ = test.Spy<label="{value}">({value})'

    def plain(self, out, visible, depth):
        a, b, mean = *self.rng.choice(visible, 2), self.name()
        options = [f"{out} = {op}({a})" for op in ("Relu", "Neg", "Tanh", "Identity")]
        options += [f"{out} = MatMul({a}, w)", f"{out} = Neg(w)", f"{out} = Clip({a}, low, high)"]
        options += [f"{mean} = ReduceMean<axes=[0]>({b}) {out} = Add({a}, {mean})"]
        options += [f"{mean} = Slice({b}, zeros, ones, zeros) {out} = Concat<axis=0>({a}, {mean})"]
        return self.rng.choice(options)

    def branch(self, out, visible, depth):
        (one, first), (other, second), test = self.block(visible, depth), self.block(visible, depth), self.name()
        return f"""{test}s = ReduceSum<keepdims=0>({self.rng.choice(visible)}) {test} = Greater({test}s, high)
            {out} = If({test}) <else_branch = e () => (float[?,3] {second}) {{ {other} }},
            then_branch = t () => (float[?,3] {first}) {{ {one} }}>"""

    def loop(self, out, visible, depth):
        state = self.name()
        body, result = self.block([*visible, state, state], depth)
        return f"""{out} = Loop(trips{self.rng.integers(4)}, yes, {self.rng.choice(visible)}) <body = b
            (int64 {state}i, bool {state}c, float[?,3] {state}) => (bool {state}d, float[?,3] {result})
            {{ {self.spy(state)} {state}d = Identity({state}c) {body} }}>"""

    def scan(self, out, visible, depth):
        row = self.name()
        body, result = self.block([*visible, row, row], depth)
        return f"""{row}a = Slice({self.rng.choice(visible)}, zeros, twos, zeros)
            {out}t, {out} = Scan(total, {row}a) <num_scan_inputs=1, body = s
            (float[3] {row}t, float[3] {row}e) => (float[3] {row}u, float[3] {row}o)
            {{ {row} = Unsqueeze({row}e, zeros) {body} {row}m = ReduceMean<axes=[0], keepdims=0>({result})
            {row}u = Add({row}t, {row}m) {row}o = Identity({row}u) }}>"""


def without_spies(graph):
    for node in list(graph.node):
        for attribute in node.attribute:
            without_spies(attribute.g) if attribute.HasField("g") else None
        if node.op_type == "Spy":
            graph.node.remove(node)


@pytest.mark.parametrize("seed", range(40))
def test_against_the_reference_evaluator(seed, save):
    body, result = Writer(seed).block(["x"], depth=3)
    weights = {"w": rand(3, 3, n=1)[0], "low": np.float32(-0.5), "high": np.float32(0.41), "yes": True}
    weights |= {"zeros": [0], "ones": [1], "twos": [2], "total": np.zeros(3, np.float32)}
    weights |= {f"trips{n}": n for n in range(4)}
    model = build(f"g (float[2,3] x) => (float[?,3] {result}) {{ {body} }}", domains=', "test": 1', **weights)
    seen = defaultdict(list)

    class Spy(OpRun):
        op_domain = "test"

        def _run(self, value, label=None):
            seen[label].append(value)
            return (value,)

    samples, evaluator = feeds(rand(2, 3, n=3, seed=seed)), ReferenceEvaluator(model, new_ops=[Spy])
    for sample in samples:
        evaluator.run(None, sample)
    without_spies(model.graph)
    stats = calib.record(save(model), samples, memory=1 if seed % 2 else None)
    assert result in seen
    for tensor in stats:
        if f'label="{tensor.name}"' in body:
            assert_holds([tensor], seen[tensor.name], rel=1e-3)
    assert seen.keys() <= {tensor.name for tensor in stats}
