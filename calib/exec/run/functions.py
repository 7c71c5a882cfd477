"""Local functions that bear the name of a built-in operator."""

from functools import lru_cache

from onnx import ModelProto, TensorProto, helper

from calib.core.errors import CalibError
from calib.exec.run.runtime import Runtime


def drop_shadowed(proto: ModelProto, runtime: Runtime) -> None:
    """Remove the functions that ONNX Runtime never calls, because an operator of its own has their name and domain.

    Do this before inlining functions, which would give such nodes another meaning.
    """
    versions = {opset.domain: opset.version for opset in proto.opset_import}
    on_cpu = Runtime(custom_ops=runtime.custom_ops)
    for position, function in reversed(list(enumerate(proto.functions))):
        domain = function.domain
        if not _calls_function(on_cpu, domain, function.name, versions.get(domain, 1), versions.get("", 17)):
            del proto.functions[position]


@lru_cache(1024)
def _calls_function(runtime: Runtime, domain: str, name: str, version: int, opset: int) -> bool:
    """Whether ONNX Runtime calls a local function of this name, and not an operator of its own.

    It is given a node with 40 string inputs and an unknown attribute. A local function can accept those and no built-in
    operator does, so the model loads only if the function is what gets called.
    """
    inputs = ["x"] * 40
    node = helper.make_node(name, inputs, ["y"], domain=domain, calib_probe=1)
    opsets = [helper.make_opsetid(*pair) for pair in {"": opset, domain: version if domain else opset}.items()]
    formal = [f"x{position}" for position in range(len(inputs))]
    body = [helper.make_node("Shape", ["x0"], ["y"])]
    function = helper.make_function(domain, name, formal, ["y"], body, opsets, ["calib_probe"])
    x = helper.make_tensor_value_info("x", TensorProto.STRING, [1])
    graph = helper.make_graph([node], "probe", [x], [helper.make_tensor_value_info("y", TensorProto.INT64, [1])])
    model = helper.make_model(graph, opset_imports=opsets, functions=[function], ir_version=8)
    try:
        runtime.start(model.SerializeToString(), runtime.options(optimize=False), name)
    except CalibError:
        return False
    return True
