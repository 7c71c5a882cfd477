"""Find the tensors that carry an additive mask into a Softmax."""

from calib.exec.graph import Index, Node

_JOINS = {"Add", "Sub", "Sum", "Where", "Min", "Concat", "Pad", "ScatterND", "ScatterElements"}
"""Where fill may meet other values."""
_ALL, _FIRST = slice(None), slice(1)
_CARRIED = {
    **dict.fromkeys(("Add", "Sub", "Sum", "Min", "Max", "Mul", "Div", "Concat", "Clip"), _ALL),
    **dict.fromkeys(("Cast", "CastLike", "Identity", "Dropout", "Neg", "Reshape", "Flatten", "Squeeze"), _FIRST),
    **dict.fromkeys(("Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Split", "Trilu"), _FIRST),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND"), _FIRST),
    **dict.fromkeys(("Pad", "ScatterND", "ScatterElements"), slice(0, 3, 2)),
    "Where": slice(1, None),
}
"""The inputs whose values an operator hands on, unlike a shape, an index or a condition."""
_LOGIC = {
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or", "Xor"),
    *("ConstantOfShape", "EyeLike", "OneHot", "Range", "Shape"),
}
_FUSED = {"Attention": 3, "com.microsoft.Attention": 5, "com.microsoft.MultiHeadAttention": 5}
"""Operators that hold their own Softmax, and which input is their mask."""


def roles(index: Index) -> dict[str, str]:
    """By value: "mask" for what is made of inputs, constants and logic alone, and "scores" for the rest of its way.

    The scores that a mask joins count too, since it must outweigh them. A role says that values at or below
    `MASK_FLOOR` may be fill. It does not say that there are any.
    """
    nodes = list(index.main.walk())
    sources = {value: origins for node in nodes for value, origins in _sources(node).items()}
    operators = {value: node.operator for value, node in index.producers.items()}
    softened = {node.inputs[0] for node in nodes if node.operator in ("Softmax", "LogSoftmax") and node.inputs}
    fused = {v for node in nodes if node.operator in _FUSED for v in node.inputs[_FUSED[node.operator] :][:1] if v}
    reaching = _spread(softened | fused, sources)
    users: dict[str, list[str]] = {}
    for value in reaching:
        for origin in sources.get(value, ()):
            users.setdefault(origin, []).append(value)
    roots = reaching - sources.keys()
    computed = {value for value in roots if value in operators and operators[value] not in _LOGIC}
    scores = _spread(computed, users) | softened
    # With nothing to bring fill in, as between a classifier's last layer and its Softmax, there is no role.
    entries = {value for value in reaching if operators.get(value) in _JOINS} | (
        roots - computed - index.weights.keys()
    )
    ways = _spread(entries | fused, sources) | _spread(entries, users)
    return {value: "scores" if value in scores else "mask" for value in ways}


def _sources(node: Node) -> dict[str, list[str]]:
    """The values that a node fills from others, and those others."""
    if node.operator in _CARRIED:
        return {output: list(filter(None, node.inputs[_CARRIED[node.operator]])) for output in node.outputs if output}
    if node.operator == "If" and node.bodies:
        return {out: [body.outputs[at] for body in node.bodies.values()] for at, out in enumerate(node.outputs) if out}
    if node.operator in ("Loop", "Scan") and node.bodies:
        return {inner: [outer] for inner, outer in zip(node.bodies["body"].inputs, node.inputs, strict=False) if outer}
    return {}


def _spread(start: set[str], edges: dict[str, list[str]]) -> set[str]:
    reached, stack = set(start), list(start)
    while stack:
        new = set(edges.get(stack.pop(), ())) - reached
        reached |= new
        stack += new
    return reached
