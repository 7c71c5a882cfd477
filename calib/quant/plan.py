"""Every decision about a model. The passes fill it in, and the emitter and the summary read it."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from calib.core.encoding import ACTIVATION_TYPES, Encoding
from calib.core.histogram import Floats
from calib.core.ranges import Range
from calib.exec.graph.nodes import Node
from calib.quant.config import Config
from calib.quant.graph.constant import Constant
from calib.quant.graph.layers import Layer
from calib.quant.graph.model import ModelGraph
from calib.quant.graph.proto import Shapes
from calib.quant.sensitivity.harm import Profile
from calib.quant.targets.target import Target


class Pin(NamedTuple):
    """A choice for one tensor that later passes keep to."""

    form: str
    """A type, "dynamic" or "float"."""
    reason: str
    range: Range | None = None
    asked: bool = False
    """Whether the user made it."""


@dataclass(frozen=True)
class Pins:
    """Choices under names that outlast any rewriting, so that a plan can be made anew with them."""

    tensors: dict[str, Pin] = field(default_factory=dict)
    """By the name of the recorded tensor."""
    weights: dict[int, str] = field(default_factory=dict)
    """Why a layer's weights stay in float, by its position among the layers. Those that have 4 bits get 8."""
    wide: dict[str, str] = field(default_factory=dict)
    """Why a tensor has 16 bits, by its name in one plan's graph, after smoothing."""

    def __or__(self, other: "Pins") -> "Pins":
        return Pins(self.tensors | other.tensors, self.weights | other.weights, self.wide | other.wide)

    def __len__(self) -> int:
        return len(self.tensors) + len(self.weights) + len(self.wide)


class Relief(NamedTuple):
    """One way to take noise out of a plan."""

    pins: Pins
    harm: float
    """The predicted noise that it removes."""
    cost: float
    """The dB that it must gain to be worth it."""


class RoundedWeights(NamedTuple):
    """Weights as integers."""

    encoding: Encoding
    integers: Constant
    method: str = "nearest"
    transpose_of: "RoundedWeights | None" = None
    """For a head that is tied to a table, the table's. Only those are stored."""


@dataclass(frozen=True)
class LayerPlan:
    """What one layer gets."""

    mode: Literal["integer", "weight-only", "float"]
    """Both its input and its weights are rounded, or only its weights, or neither."""
    reason: str = ""
    """Why it is not "integer", as the end of a sentence."""
    weight_harm: float = 0.0
    """That of rounding its weights to 8 bits, or to 4 once they are."""
    smoothed: bool = False
    weights: RoundedWeights | None = None
    bias_shift: Floats | None = None
    """To add to its bias, against the mean error of its rounded weights."""
    block_bits: int = 0
    """4 or 8 if its weights are rounded in blocks. Its mode is then "weight-only", since its input has no Q/DQ pair."""
    tied_to: Layer | None = None
    """For a table, the head whose weights it shares."""


class Edge(NamedTuple):
    """A tensor that has a Q/DQ pair."""

    readers: list[Node]
    """The operations that read it through the pair."""
    grid: str
    """The tensor whose encoding it has: itself, or the one that its values were moved from."""
    integer_source: bool
    """Whether its producer runs in integers, so that nothing sees it unrounded."""


@dataclass
class QuantPlan:
    """`graph` always computes what the user's model does. Smoothing rewrites it, and nothing after that."""

    config: Config
    graph: ModelGraph
    shapes: Shapes
    profiles: dict[str, Profile]
    """For each tensor that was recorded, or that smoothing made from one."""
    layers: dict[Layer, LayerPlan]
    """In running order."""
    pins: Pins = field(default_factory=Pins)
    edges: dict[str, Edge] = field(default_factory=dict)
    encodings: dict[str, Encoding] = field(default_factory=dict)
    """For each edge's grid."""
    harms: dict[str, float] = field(default_factory=dict)
    """For each edge's grid, the noise that its rounding is predicted to add to the outputs."""
    conversions: dict[tuple[Node, int], Encoding] = field(default_factory=dict)
    """For each operand, by operation and position, that is read in another encoding than it was written in."""
    constants: dict[Node, dict[int, str]] = field(default_factory=dict)
    """By operation and position, the type of each constant that is rounded, other than a layer's own."""
    floats: dict[Node, str] = field(default_factory=dict)
    """On a target that is all integer, why each operation that stays in float does."""

    @property
    def target(self) -> Target:
        """The runtime that it is for."""
        return self.config.target

    def copy(self) -> "QuantPlan":
        """One whose decisions can be changed. The graph is shared, so it must not be smoothed again."""
        return replace(self, layers=dict(self.layers), encodings=dict(self.encodings), harms=dict(self.harms))

    def update(self, layer: Layer, **changes: object) -> None:
        """Change some fields of a layer's plan."""
        self.layers[layer] = replace(self.layers[layer], **changes)  # type: ignore[arg-type]

    def with_mode(self, *modes: str) -> list[Layer]:
        """The layers that have one of these modes."""
        return [layer for layer, decided in self.layers.items() if decided.mode in modes]

    def lineage(self, name: str) -> list[str]:
        """A tensor, then those that its values were moved from. A choice for one of them holds for all after it."""
        names = [name]
        while (source := self.graph.producer(names[-1])) and (rule := self.target.rules.get(source.operator)):
            if rule.output != "shared":
                break
            names.append(source.inputs[0])
        return names

    def pin(self, name: str) -> Pin | None:
        """The choice that was made for a tensor, if any."""
        known = (self.profiles[each].observed.source for each in self.lineage(name) if each in self.profiles)
        return next((self.pins.tensors[source] for source in known if source in self.pins.tensors), None)

    def form(self, name: str) -> str:
        """The type that a tensor has if it is rounded, or "dynamic", or "float" if it must not be."""
        pin = self.pin(name)
        return pin.form if pin else self.config.activations or self.config.dtype

    def dtype(self, name: str) -> str:
        """The type that a tensor has if it is rounded."""
        return form if (form := self.form(name)) in ACTIVATION_TYPES else self.config.dtype

    def encoding(self, name: str) -> Encoding:
        """Of a tensor that has an edge."""
        return self.encodings[self.edges[name].grid]

    def rounds_own_input(self, layer: Layer) -> bool:
        """Whether a layer's kernel rounds each block of its input to 8 bits as it runs."""
        return bool(self.layers[layer].block_bits) and layer.kind == "product" and self.form(layer.input) != "float"

    def operand_encoding(self, node: Node, position: int) -> Encoding:
        """That in which an operation reads one of its inputs."""
        return self.conversions.get((node, position)) or self.encoding(node.inputs[position])

    def input_encoding(self, layer: Layer) -> Encoding:
        """Of the input of a layer that runs in integers."""
        return self.operand_encoding(layer.node, 0 if layer.side else 1)

    def past_activation(self, name: str) -> str:
        """The result of the activation function that a rounding of this tensor absorbs, or else the tensor."""
        reader = self.graph.only_reader(name)
        absorbed = reader and reader.operator in self.target.absorbed and self.graph.computed(reader) == [name]
        return reader.outputs[0] if reader and absorbed and not self.config.symmetric else name

    def rounded_output(self, node: Node) -> str | None:
        """The tensor that an operation gives in integers, if it does."""
        name = self.past_activation(node.outputs[0])
        return name if name in self.edges and self.edges[name].integer_source else None

    def work(self, layer: Layer) -> float:
        """A layer's multiply-adds in a sample. A table has none."""
        if layer.kind in ("table", "other"):
            return 0.0
        if layer.kind == "product" and layer.output_axis is not None and layer.output in self.profiles:
            summed = layer.inputs / layer.axes.groups * layer.taps * layer.overlap
            return self.profiles[layer.output].observed.size * summed
        rows = self.profiles[layer.input].observed.size / layer.inputs if layer.input in self.profiles else 0.0
        return rows * layer.weight.size

    @property
    def noise(self) -> float:
        """The predicted noise at the outputs, as a share of their variance."""
        activations = sum(self.harms[name] for name, edge in self.edges.items() if edge.grid == name)
        return activations + sum(each.weight_harm for each in self.layers.values() if each.mode != "float")
