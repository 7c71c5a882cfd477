"""Say what was quantized, and what was left in float and why."""

from dataclasses import dataclass
from pathlib import Path

from calib.quant import selecting
from calib.quant.drafting import Draft
from calib.quant.search import Outcome

_NAMED = 3


@dataclass(frozen=True)
class Quantization:
    """What `calib.quantize` did."""

    files: list[Path]
    """The model, then the file of its weights if it needs one."""
    size: int
    original_size: int
    target: str
    formats: str
    layers: list[str]
    """Those whose weights and input are quantized."""
    share: float
    """Of all layers' weights, by size, that those hold."""
    smoothed: list[str]
    levelled: list[str]
    """Those whose input is divided by its own peak."""
    stored: dict[str, str]
    """Embedding tables and recurrent layers, whose weights alone are quantized, with their operators."""
    floats: dict[str, list[str]]
    """The operations with weights that stay in float, by reason."""
    notes: list[str]
    outcome: Outcome | None
    """Of the search, if there was data."""

    def lines(self) -> list[str]:
        """The summary that the command prints."""
        sizes = f"{self.size / 1e6:,.2f} MB, from {self.original_size / 1e6:,.2f} MB"
        lines = [f"Wrote {' and '.join(map(str, self.files))} ({sizes}) for {self.target}: {self.formats}."]
        if self.layers:
            count, smoothed = _counted(len(self.layers), "layer"), len(self.smoothed)
            lines.append(f"Quantized {count}, with {self.share:.1%} of all layers' weights; smoothed {smoothed:,}.")
        if self.levelled:
            lines.append(
                f"Samples differ widely in loudness, so each is scaled to its peak for {_listed(self.levelled)}."
            )
        if self.stored:
            names = _listed([f"{name} ({operator})" for name, operator in self.stored.items()])
            lines.append(f"Stored in int8, but computed in float: the weights of {names}.")
        lines += [f"Left in float, {why}: {_listed(names)}." for why, names in self.floats.items()]
        lines.append(
            "All else stays in float, such as masks, normalization and outputs, to which rounding adds only error."
        )
        return [*lines, *self.notes, *(self.outcome.lines() if self.outcome else ())]

    def __repr__(self) -> str:
        return "\n".join(self.lines())


def summarize(draft: Draft, files: list[Path], notes: list[str], outcome: Outcome | None) -> Quantization:
    """Describe a draft that was written to `files`."""
    subject, target = draft.subject, draft.subject.target
    producers = subject.network.producers()

    def labels(names: set[str]) -> list[str]:
        return [selecting.label(layer.node) for layer in draft.layers if layer.name in names]

    weights = "int8 weights per channel" + (", in 7 bits so that sums cannot saturate" if target.reduced else "")
    sizes = [
        sum(f.stat().st_size for f in {f.resolve() for f in each}) for each in (files, subject.network.model.files)
    ]
    return Quantization(
        files,
        sizes[0],
        sizes[1],
        target.title,
        f"{'symmetric ' * target.symmetric}{target.activations} activations, {weights}",
        labels({layer.name for layer in draft.layers}),
        sum(layer.weight.size for layer in draft.layers) / (subject.total or 1),
        labels(draft.smoothed),
        labels(draft.levelled),
        {selecting.label(node): node.operator for name, node in producers.items() if name in draft.tables},
        _floats(draft),
        [*subject.notes, *notes],
        outcome,
    )


def refusal(draft: Draft) -> str:
    """Why a draft has nothing to quantize."""
    causes = [f"left in float, {why}: {_listed(names)}" for why, names in _floats(draft).items()]
    cause = "; ".join(causes) or "it has no Conv, MatMul or Gemm with constant weights, and no embedding table"
    return f"nothing in {draft.subject.network.model.path} can be quantized: {cause}"


def _floats(draft: Draft) -> dict[str, list[str]]:
    producers = draft.subject.network.producers()
    floats: dict[str, list[str]] = {}
    for node, why in (*draft.subject.refused.items(), *((producers[name], why) for name, why in draft.floats.items())):
        floats.setdefault(why, []).append(selecting.label(node))
    return floats


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")
