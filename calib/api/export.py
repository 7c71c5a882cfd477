"""`calib.export`."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from calib.api.load import StatsOrPath, as_stats
from calib.core import shards
from calib.core.arguments import public
from calib.core.errors import CalibError
from calib.core.ranges import choose_each, union
from calib.io import interrupts, outputs
from calib.io.exports import FORMATS
from calib.io.exports.entry import ExportEntry
from calib.merging import MissingShardsWarning

if TYPE_CHECKING:
    from onnx import ModelProto


class Exported(NamedTuple):
    """The names of the tensors that an export dealt with."""

    written: list[str]
    empty: list[str]
    """These never held a finite value, so they have no range."""
    unmatched: list[str]
    """These are in the model that the export is for, and no recorded tensor has their values."""


@public
def export(
    stats: StatsOrPath,
    to: str,
    path: str | os.PathLike[str],
    method: str = "minmax",
    *,
    model: int | str | None = None,
    for_model: "str | os.PathLike[str] | ModelProto | None" = None,
    custom_ops: Sequence[str | os.PathLike[str]] = (),
    aimet_version: str | None = None,
    tensorrt_version: str | None = None,
    force: bool = False,
    **options: Any,
) -> Exported:
    """Write ranges for another tool: `to` is ort, tensorrt, aimet, quark, one or csv.

    `method` and `options` are those of `Stats.ranges`. `model` picks one model of a pipeline, by position or file name.
    `for_model` is an ONNX file that is checked against the dump, and whose names are written. Tensors that are left
    without a range are named in a warning, and in the result. `aimet_version` and `tensorrt_version` choose the
    version that those files are for.

    `path` may be "-", for standard output. It replaces only an empty file or an earlier export, unless `force`
    is given.
    """
    if to not in FORMATS:
        raise CalibError(f"there is no format {to!r}; choose from {', '.join(FORMATS)}")
    if aimet_version and to != "aimet":
        raise CalibError(f"an AIMET version has no bearing on the format {to}")
    if tensorrt_version and to != "tensorrt":
        raise CalibError(f"a TensorRT version has no bearing on the format {to}")
    form, loaded, out = FORMATS[to], as_stats(stats), Path(path)
    dump = loaded.dump
    inputs = [*loaded.files, *(Path(file) for file in (for_model, *custom_ops) if isinstance(file, str | os.PathLike))]
    outputs.check(out, form.kind, inputs, force=force)
    position = None if model is None else dump.catalog.position(model)
    if for_model is None:
        if form.by_name and position is None and len(dump.catalog.models) > 1:
            raise CalibError(
                f"the format {to} serves one model: pick one with --model, from {dump.catalog.listed_models}"
            )
        pairs = [(t.info, [t]) for t in dump.tensors() if position in (None, t.key.model)]
    else:
        with interrupts.deferred():  # An exception inside the import of onnx can crash the process.
            from calib.api.opening import model_path
            from calib.exec.match import matching

        for_model = model_path(for_model)
        found = matching.match(dump, for_model, position, [Path(library) for library in custom_ops])
        outputs.check(out, form.kind, found.files, force=force)
        pairs = found.pairs

    if not form.holds_ranges and (options or method != "minmax"):
        _warn(f"the format {to} holds each sample's min and max, so range options have no effect on it")
    if form.signed_bytes:
        options = {"symmetric": True, **options}
    chosen = choose_each(pairs, method, **options)
    groups: dict[object, list[int]] = {}
    for at, (info, _) in enumerate(pairs):
        if form.constants or not info.constant:
            groups.setdefault(info.name if form.by_name else info.key, []).append(at)
    entries = [
        ExportEntry(pairs[group[0]][0], [t for at in group for t in pairs[at][1]], union(chosen[at] for at in group))
        for group in groups.values()
    ]
    if not any(entry.tensors for entry in entries):
        raise CalibError("there are no float tensors to export")
    if form.signed_bytes and any(c and (c.grid.bits != 8 or not c.grid.symmetric) for c in chosen):
        raise CalibError(f"the format {to} holds symmetric 8-bit scales only")
    form.write(out, entries, *(str(version) for version in (aimet_version, tensorrt_version) if version))

    empty = [entry.info.name for entry in entries if not entry.choice and entry.tensors]
    unmatched = [entry.info.name for entry in entries if not entry.choice and not entry.tensors]
    for sentence in shards.missing(dump.datasets):
        warnings.warn(f"{sentence}, so the ranges cover only part of the data", MissingShardsWarning, stacklevel=3)
    if dump.random:
        _warn("the dump was recorded on random data: its ranges are good for a smoke test only")
    if empty:
        _warn(f"no range for {_listed(empty)}, which never held a finite value; --override NAME=LOW,HIGH gives one")
    if unmatched:
        remedy = f"record {for_model} itself, or give --override NAME=LOW,HIGH"
        _warn(f"no range for {_listed(unmatched)}, which no recorded tensor matches; {remedy}")
    return Exported([entry.info.name for entry in entries if entry.choice], empty, unmatched)


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
