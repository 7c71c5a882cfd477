"""What `calib.compare` returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from calib.comparison.accuracy import Accuracy
from calib.comparison.blame import TensorError
from calib.comparison.meters import OutputError
from calib.comparison.scorecard import SampleError, Scorecard, strict_json
from calib.io.pages import verdict

if TYPE_CHECKING:
    from pandas import DataFrame


class Cost(NamedTuple):
    """What one model takes. Times are in seconds."""

    name: str
    size: int
    """In bytes, with its external weights."""
    latency: float
    """For a sample."""
    prefill: float | None = None
    """With a key/value cache: to read a prompt of `prompt` tokens."""
    prompt: int | None = None
    per_token: float | None = None
    """To give each token after that prompt."""


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `calib.compare` measured."""

    scorecard: Scorecard
    reference: Cost
    quantized: Cost
    threads: int
    random: bool = False
    """Whether the data was made up."""
    tensors: list[TensorError] = field(default_factory=list)
    """What was quantized, with the most harmful to the outputs first."""
    blame_samples: int = 0
    """How many samples `tensors` rests on."""
    notes: list[str] = field(default_factory=list)
    """How the data and its labels were read, and why any figure is missing."""
    failures: list[str] = field(default_factory=list)
    """A sentence for each of `min_sqnr` and `max_drop` that was missed."""

    @property
    def samples(self) -> int:
        """How many were compared."""
        return self.scorecard.samples

    @property
    def outputs(self) -> dict[str, OutputError]:
        """Each output's figures, by name."""
        return self.scorecard.outputs

    @property
    def sqnr(self) -> float:
        """In dB, of the worst judged output."""
        return self.scorecard.sqnr

    @property
    def accuracy(self) -> Accuracy | None:
        """None without labels."""
        return self.scorecard.accuracy

    @property
    def worst(self) -> list[SampleError]:
        """The samples with the lowest SQNR, the worst first."""
        return self.scorecard.worst

    @property
    def broken(self) -> str:
        """A sentence that says why the quantized model is plainly broken, or "" if it is not."""
        return self.scorecard.broken

    def as_json(self) -> dict[str, Any]:
        """Everything, as strict JSON values, in which Inf is 1e308."""
        own = {
            "random": self.random,
            "verdict": self.scorecard.lines(),
            "notes": self.notes,
            "failures": self.failures,
            "threads": self.threads,
            "float": self.reference._asdict(),
            "quantized": self.quantized._asdict(),
            "blame_samples": self.blame_samples,
            "tensors": [tensor._asdict() | {"together": list(tensor.together)} for tensor in self.tensors],
        }
        return self.scorecard.as_json() | strict_json(own)

    def to_pandas(self) -> "DataFrame":
        """`tensors` in running order, with each one's `share` of the blame."""
        return verdict.frame(self.as_json())

    def _repr_html_(self) -> str:
        return verdict.notebook(self.as_json())

    def __repr__(self) -> str:
        lines = [*self.failures, *filter(None, [self.broken]), *self.scorecard.lines(), *self.notes]
        for name, cost in (("float", self.reference), ("quantized", self.quantized)):
            lines.append(f"{name}: {cost.size / 1e6:.3g} MB, {cost.latency * 1e3:.3g} ms")
        if self.tensors:
            lines.append(f"most harm from: {', '.join(repr(tensor.name) for tensor in self.tensors[:3])}")
        shown = (line if line.isprintable() else repr(line)[1:-1] for line in lines)
        return "\n ".join([f"<Comparison over {self.samples:,} {'random ' * self.random}samples", *shown]) + ">"
