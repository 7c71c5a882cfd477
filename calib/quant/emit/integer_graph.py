"""Emit a graph in which every operation lies between Q/DQ pairs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from calib.core.encoding import Encoding
from calib.exec.graph.nodes import Graph, Node
from calib.quant.graph.model import OUTSIDE, operation
from calib.quant.integer import encodings

if TYPE_CHECKING:
    from calib.quant.emit.qdq import Emitter


def write(emitter: "Emitter", twins: Mapping[Node, Node]) -> None:
    """The layers' weights and biases are written already. `twins` maps the plan's operations to the emitter's."""
    plan, graph = emitter.plan, emitter.graph
    for node, forms in plan.constants.items():
        twin = twins[node]
        # Bias correction may have changed a constant since the plan was made.
        values = {position: graph.constants[twin.inputs[position]].load() for position in forms}
        for position, rounded in encodings.of_constants(plan, node, values).items():
            graph.set_input(twin, position, emitter.dequantized(twin.inputs[position], rounded, graph.home(twin)))
    for name, edge in plan.edges.items():
        readers = [twins[reader] for reader in edge.readers if reader is not OUTSIDE]
        producer = graph.producer(name)
        if producer and OUTSIDE in edge.readers:
            _round_output(emitter, producer, name)
        else:
            emitter.activation(name, plan.encoding(name), readers)
    made: dict[tuple[str, Encoding, Graph], str] = {}
    for (node, position), encoding in plan.conversions.items():
        twin = twins[node]
        key = (twin.inputs[position], encoding, graph.home(twin))
        if key not in made:
            name = f"{node.inputs[position]}_{encoding.dtype}"
            parameters = emitter.parameters(name, encoding)
            made[key] = graph.round_trip(key[0], parameters, name, key[2])
        graph.set_input(twin, position, made[key])


def _round_output(emitter: "Emitter", producer: Node, name: str) -> None:
    """An output keeps its name, so here it is the unrounded tensor that gets a new one."""
    graph, home = emitter.graph, emitter.graph.home(producer)
    parameters, unrounded = emitter.parameters(name, emitter.plan.encoding(name)), graph.fresh(f"{name}_unrounded")
    graph.set_output(producer, unrounded, producer.outputs.index(name))
    integers = graph.compute("QuantizeLinear", [unrounded, *parameters], f"{name}_quantized", home)
    graph.add(operation("DequantizeLinear", [integers, *parameters], name, graph.fresh(f"{name}_dequantized")), home)
