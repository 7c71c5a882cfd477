"""What a check reports."""

from typing import Any, NamedTuple

from calib.core.catalog import TensorInfo
from calib.core.keys import Key

EXAMPLES = 3
"""A finding names no more than this many tensors, so that it stays readable."""


class Example(NamedTuple):
    """One tensor that shows a finding, or the first tensor of a branch."""

    key: Key
    name: str
    detail: str


class Finding(NamedTuple):
    """Something in a dump that will hurt a quantized model."""

    kind: str
    """One of "nonfinite", "random", "sample", "unused", "unvarying", "channels", "precision" and "unsettled"."""
    severity: str
    """"error": the ranges are wrong. "warning": they may be. "note": the model is hard to quantize, or data is thin."""
    summary: str
    advice: str
    examples: tuple[Example, ...] = ()
    """The worst few."""

    def lines(self) -> list[str]:
        """As plain text."""
        examples = (f"  {example.name}: {example.detail}" for example in self.examples)
        return [f"{self.severity}: {self.summary}", *examples, f"  {self.advice}"]

    def to_json(self) -> dict[str, Any]:
        """As JSON values."""
        return self._asdict() | {"examples": [each._asdict() | {"key": str(each.key)} for each in self.examples]}

    def __str__(self) -> str:
        return "\n".join(self.lines())


def example(tensor: TensorInfo, detail: str) -> Example:
    """Name a tensor in a finding."""
    return Example(tensor.key, tensor.name, detail)


def is_fed(tensor: TensorInfo) -> bool:
    """Whether it is an input of a model, rather than of a body or the result of an operation."""
    return tensor.key.kind == "inputs" and tensor.key.subgraph == 0


def counted(count: int, noun: str) -> str:
    """Such as "1 tensor" or "1,200 tensors"."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def listed(first: list[str], count: int) -> str:
    """The first few of `count` things, and how many more there are."""
    return ", ".join(first) + (f" and {count - len(first):,} more" if count > len(first) else "")
