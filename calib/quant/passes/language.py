"""What language models need: a head and a table that keep 8 bits, and activations' scales that follow the text."""

from calib.core.encoding import ACTIVATION_TYPES
from calib.quant.graph.layers import Layer
from calib.quant.passes import placement
from calib.quant.plan import Pin, Pins, QuantPlan

_PADDING = 1.05
"""A head may be padded to a round size, a little past the vocabulary."""
_VOCABULARY, _WIDENING = 8000, 4
"""Without a table, a head is known by having at least so many outputs, and so many times its inputs."""


def run(plan: QuantPlan) -> None:
    """Scale a language model's activations for each token, since ranges from prose do not hold on code."""
    if plan.config.activations is None and is_dynamic(plan):
        names = [each.input for each in plan.with_mode("integer") if not each.convolves]
        sources = [
            plan.profiles[name].observed.source for name in names if name in plan.profiles and not plan.pin(name)
        ]
        plan.pins |= Pins(dict.fromkeys(sources, Pin("dynamic", "since other text would leave a fixed range")))


def is_dynamic(plan: QuantPlan) -> bool:
    """Whether it is a language model whose activations have no fixed ranges."""
    config = plan.config
    allowed = plan.target.dynamic and "dynamic_scaling" not in config.skip
    return allowed and config.activations not in ACTIVATION_TYPES and bool(heads(plan))


def heads(plan: QuantPlan) -> list[Layer]:
    """The layers that give a score for each token of a vocabulary, and lead to no other layer."""
    vocabulary = max((layer.weight.shape[0] for layer in plan.layers if layer.kind == "table"), default=0)
    # A model that reads pictures or sound can have as many classes.
    takes_embeddings = not vocabulary and not any(layer.convolves for layer in plan.layers)

    def scores_tokens(layer: Layer) -> bool:
        if not takes_embeddings:
            return layer.inputs < layer.outputs and vocabulary <= layer.outputs <= _PADDING * vocabulary
        profile = plan.profiles.get(layer.output)
        of_sequences = profile is not None and profile.observed.rank != 2
        return of_sequences and layer.outputs >= max(_VOCABULARY, _WIDENING * layer.inputs)

    found = [layer for layer in plan.layers if layer.regular and not layer.convolves and scores_tokens(layer)]
    leading_on = placement.before_layers(plan, plan.graph.nodes()) if found else set()
    return [layer for layer in found if layer.output not in leading_on]
