"""Find the tensors that carry an additive mask into a Softmax."""

from calib.exec.graph import Index

_JOINS = {"Add", "Sub", "Sum", "Where", "Min"}
_CARRIES = _JOINS | {
    *("Cast", "CastLike", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Slice", "Gather", "Concat", "Pad", "Trilu", "ConstantOfShape", "Mul", "Div", "Neg", "Max", "Clip"),
}


def roles(index: Index) -> dict[str, str]:
    """By value: "scores" from a Softmax's input back to where a mask may join it, and "mask" for what joins.

    A role says that values at or below `MASK_FLOOR` are fill. It does not say that there are any.
    """
    nodes = list(index.main.walk())
    reaching = {node.inputs[0] for node in nodes if node.operator in ("Softmax", "LogSoftmax")}
    for node in reversed(nodes):
        if node.operator in _CARRIES and reaching.intersection(node.outputs):
            reaching.update(node.reads)
    found = dict.fromkeys(reaching - index.producers.keys(), "mask")
    for node in nodes:
        if node.operator in _CARRIES and node.outputs[0] in reaching:
            sources = {found.get(value, "computed") for value in node.reads}
            if "scores" in sources or (node.operator in _JOINS and sources == {"mask", "computed"}):
                found[node.outputs[0]] = "scores"
            elif sources == {"mask"}:
                found[node.outputs[0]] = "mask"
    return found
