"""Find the tensors that carry an additive mask into a Softmax."""

from collections.abc import Collection

from calib.exec.graph import operators
from calib.exec.graph.nodes import Index, Node

_JOINS = {"Add", "Sub", "Sum", "Where", "Min", "Concat", "Pad", "ScatterND", "ScatterElements", "Gemm"}
"""Where fill may meet other values."""
_CARRIED = {
    **operators.MOVED_INPUTS,
    **dict.fromkeys(("Add", "Sub", "Sum", "Min", "Max", "Mul", "Div", "Clip"), slice(None)),
    **dict.fromkeys(("Cast", "CastLike", "Dropout", "Neg", "Trilu", "Resize"), slice(1)),
    **dict.fromkeys(("ReduceMin", "ReduceMax", "LogSoftmax"), slice(1)),
    **dict.fromkeys(("Pad", "ScatterND", "ScatterElements"), slice(0, 3, 2)),
}
"""The operators through which a mask's fill stays recognizable, and the inputs that it may come from."""
_LOGIC = operators.LOGICAL | {"ConstantOfShape", "EyeLike", "OneHot", "Range", "Shape"}
"""Operators whose results come from positions and comparisons, as the pattern of a mask does."""


def roles(index: Index) -> dict[str, str]:
    """By value: "mask" for what is made of inputs, constants and logic alone, and "scores" for the rest of its way.

    The scores that a mask joins count too, since it must outweigh them. A role says that values at or below
    `MASK_FLOOR` may be fill. It does not say that there are any.
    """
    nodes = list(index.main.walk())
    sources = {value: origins for node in nodes for value, origins in _sources(node, index).items()}
    users: dict[str, list[str]] = {}
    for value, origins in sources.items():
        for origin in origins:
            users.setdefault(origin, []).append(value)
    made_by = {value: node.operator for value, node in index.producers.items()}
    computed = {v for v, name in made_by.items() if name == "Gemm" or (v not in sources and name not in _LOGIC)}
    softened = _softened(nodes, index)
    scores = _spread(computed | softened, users)
    attentions = [node for node in nodes if node.operator in operators.MASK_INPUT]
    fused = {value for node in attentions for value in node.inputs[operators.MASK_INPUT[node.operator] :][:1] if value}
    reaching = _spread(softened | fused, sources)
    # With nothing to bring fill in, as between a classifier's last layer and its Softmax, there is no role.
    entries = {value for value in reaching if value in sources and made_by.get(value) in _JOINS}
    entries |= reaching - sources.keys() - computed - index.weights.keys()
    ways = _spread(entries | fused, sources) | (_spread(entries, users) & reaching)
    # Fill also leaves the way, as where Llama adds two masks to compare the sum. That ends where other values join.
    foreign = _spread(computed - ways, users, ways)
    ways |= _spread(ways - scores - index.weights.keys(), users, foreign)
    return {value: "scores" if value in scores else "mask" for value in ways}


def _softened(nodes: list[Node], index: Index) -> set[str]:
    """The inputs of each Softmax, be it one operator or spelt out with Exp and ReduceSum."""
    summed = [index.producers.get(value) for node in nodes if node.operator == "ReduceSum" for value in node.inputs]
    spelt = [node for node in summed if node and node.operator == "Exp"]
    whole = [node for node in nodes if node.operator in operators.SOFTMAXES]
    return {value for node in (*spelt, *whole) for value in node.inputs[:1]}


def _sources(node: Node, index: Index) -> dict[str, list[str]]:
    """The values that a node fills from others, and those others."""
    if node.operator in _CARRIED:
        return {output: list(filter(None, node.inputs[_CARRIED[node.operator]])) for output in node.outputs if output}
    if node.operator == "Gemm":
        added = [value for value in node.inputs[2:] if value and value not in index.weights]
        return dict.fromkeys(node.outputs, added) if added else {}
    if node.operator == "If" and node.bodies:
        return {out: [body.outputs[at] for body in node.bodies.values()] for at, out in enumerate(node.outputs) if out}
    if not node.bodies:
        return {}
    body, looped = node.bodies["body"], node.operator == "Loop"
    results = body.outputs[looped:]
    found = {inner: [outer] for inner, outer in zip(body.inputs, node.inputs, strict=False) if outer}
    state = body.inputs[2:] if looped else body.inputs[: -node.attribute("num_scan_inputs", 0)]
    for inner, result in zip(state, results, strict=False):
        found.setdefault(inner, []).append(result)
    return found | {output: [result] for output, result in zip(node.outputs, results, strict=False) if output}


def _spread(start: set[str], edges: dict[str, list[str]], barred: Collection[str] = ()) -> set[str]:
    reached, stack = set(start), list(start)
    while stack:
        new = {value for value in edges.get(stack.pop(), ()) if value not in reached and value not in barred}
        reached |= new
        stack += new
    return reached
