"""Write sizes into a model's inputs, and fold away the arithmetic on shapes that they decide."""

import math
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TypeProto, helper

from calib.core.dataset import InputSpec
from calib.core.errors import CalibError
from calib.core.shapes import ShapeRange
from calib.exec.graph import elements
from calib.quant.graph import proto
from calib.quant.graph.model import OUTSIDE, ModelGraph
from calib.quant.graph.proto import Shapes
from calib.quant.prepare import fold

Sizes = Mapping[str, tuple[int, ...]]
"""A shape for some of the inputs, by name."""


def parse(shapes: Mapping[str, Any] | None) -> Sizes:
    """Each shape is a sequence of sizes, or text such as "1,3,224,224"."""
    found = {}
    for name, shape in (shapes or {}).items():
        texts = shape.split(",") if isinstance(shape, str) else map(str, np.ravel(shape))
        sizes = tuple(int(text) if text.strip().isdecimal() else 0 for text in texts)
        if 0 in sizes:
            raise CalibError(f"--shape takes positive sizes, as in {name}=1,3,224,224; not {shape!r}")
        found[name] = sizes
    return found


def narrowed(specs: Sequence[InputSpec], given: Sizes) -> list[InputSpec]:
    """A model's inputs with the given shapes. A named size, such as "sequence", then holds for the other inputs too."""
    declared = {spec.name: spec.shape for spec in specs}
    named: dict[object, int] = {}
    for name, sizes in given.items():
        if name not in declared:
            raise CalibError(f"--shape names {name!r}, and the model's inputs are {', '.join(map(repr, declared))}")
        pairs = list(zip(sizes if (shape := declared[name]) is None else shape, sizes, strict=False))
        if (shape is not None and len(shape) != len(sizes)) or any(type(a) is int and a != b for a, b in pairs):
            raise CalibError(f"--shape gives {name!r} the shape {list(sizes)}, and the model takes {list(shape or ())}")
        named |= {symbol: size for symbol, size in pairs if isinstance(symbol, str)}
    return [
        spec._replace(shape=given.get(spec.name, spec.shape and tuple(named.get(size, size) for size in spec.shape)))
        for spec in specs
    ]


def settled(
    specs: Sequence[InputSpec],
    given: Sizes,
    recorded: Mapping[str, ShapeRange] | None,
    needed_by: str,
    fixed: Mapping[str, Any],
) -> Sizes:
    """The shapes to write in. If `needed_by` names a runtime, every input gets one: from the samples, if they agree."""
    found, unknown = {}, list[str]()
    for spec in narrowed(specs, given) if given or needed_by else ():
        seen = (recorded or {}).get(spec.name)
        if not seen and spec.name in fixed:
            seen = ShapeRange(np.shape(fixed[spec.name]), np.shape(fixed[spec.name]))
        sizes = list(spec.shape if spec.shape is not None else [None] * len(seen.least) if seen else [None])
        if needed_by and seen and len(seen.least) == len(sizes):
            agreed = [least if least == greatest else None for least, greatest in zip(*seen, strict=True)]
            sizes = [size if isinstance(size, int) else other for size, other in zip(sizes, agreed, strict=True)]
        if all(isinstance(size, int) for size in sizes):
            found[spec.name] = tuple(size for size in sizes if isinstance(size, int))
        elif needed_by and (spec.required or seen):
            largest = seen.greatest if seen else ["N"] * len(sizes)
            example = ",".join(str(a if isinstance(a, int) else b) for a, b in zip(sizes, largest, strict=False))
            unknown.append(f"--shape {shlex.quote(f'{spec.name}={example}')}")
    if unknown:
        why = "the samples' shapes differ" if recorded else "the dump does not hold the samples' shapes"
        raise CalibError(f"{needed_by} takes only fixed shapes, and {why}: choose them, as with {' '.join(unknown)}")
    return found


def declare(graph: ModelGraph, sizes: Sizes) -> None:
    """Give the inputs their shapes."""
    main = graph.main
    main.input_types = [
        _shaped(kind, sizes.get(name)) for name, kind in zip(main.inputs, main.input_types, strict=True)
    ]


def fold_shapes(graph: ModelGraph) -> Shapes:
    """Make each known shape a constant, fold what follows from it, and give the shapes of what remains."""
    while True:
        shapes, folded = proto.shapes(graph), False
        for node in graph.nodes():
            shape = shapes.get(node.inputs[0]) if node.operator in ("Shape", "Size") else None
            if shape is None or graph.readers(node.outputs[0]) == [OUTSIDE]:
                continue
            part = shape[node.attribute("start", 0) : node.attribute("end")]
            if len(known := [size for size in part if isinstance(size, int)]) == len(part):
                value = np.array(known if node.operator == "Shape" else math.prod(known), np.int64)
                readers = [each for each in graph.readers(node.outputs[0]) if each is not OUTSIDE]
                graph.reroute(node.outputs[0], graph.add_constant(node.outputs[0], value), readers)
                folded = True
        if not folded:
            break
        fold.fold(graph, {})
    main = graph.main
    for position, name in enumerate(main.outputs):
        if name in shapes and all(isinstance(size, int) for size in shapes[name]):
            main.output_types[position] = _shaped(main.output_types[position], shapes[name])
    return shapes


def _shaped(kind: TypeProto, shape: Sequence[int | str | None] | None) -> TypeProto:
    known = shape is not None and kind.HasField("tensor_type")
    return helper.make_tensor_type_proto(elements.element(kind), shape) if known else kind
