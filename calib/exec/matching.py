"""Tie a dump to a model file, tensor by tensor."""

from dataclasses import dataclass
from pathlib import Path

from calib.core.dump import Dump, Tensor
from calib.core.errors import CalibError
from calib.exec import fingerprint, indexing
from calib.exec.model import load


@dataclass(frozen=True)
class Match:
    """The float tensors of a file, by the names that they have there."""

    tensors: dict[str, list[Tensor]]
    """The recorded tensors that have the same values. Where there are several, a range must cover them all."""
    unmatched: list[str]


def match(dump: Dump, path: Path, model: int | None = None) -> Match:
    index = indexing.index(load(path))
    prints = fingerprint.fingerprints(index)
    recorded: dict[str, list[Tensor]] = {}
    for tensor in dump.tensors():
        if model in (None, tensor.key.model):
            recorded.setdefault(tensor.info.fingerprint, []).append(tensor)
    skipped = {info.fingerprint for info in dump.catalog.skipped}
    tensors: dict[str, list[Tensor]] = {}
    for entry in index.entries:
        found = prints.get(entry.value, b"").hex()
        if found in recorded:
            same = [t for t in recorded[found] if t.name == entry.name]
            tensors.setdefault(entry.name, []).extend(same or recorded[found][:1])
        elif found not in skipped and entry.value not in index.weights:
            raise CalibError(f"{path} is not the model that was recorded: {entry.name!r} differs")
    return Match(tensors, [])
