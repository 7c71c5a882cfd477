"""Join several dumps into one."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import IO, Any, NamedTuple

import numpy as np

from calib.core import blocks, joining, sensitivity, totals
from calib.core.catalog import ModelInfo
from calib.core.dump import Dump
from calib.core.errors import CalibError
from calib.core.histogram import Floats
from calib.core.samples import SampleRows
from calib.io.interleaving import Interleaver

SAME_OPTIONS = ("minmax_only", "carry", "set")
"""The options that dumps must share to merge. Memory and providers may differ: they change only how sums round."""
TOTALS_AT_ONCE = 4


class MissingShardsWarning(UserWarning):
    """A dump holds only some shards of a dataset."""


class _Origin(NamedTuple):
    """What may differ between dumps that merge."""

    models: list[ModelInfo]
    options: dict[str, Any]
    versions: dict[str, str]
    probe: Floats | None

    def rank(self) -> tuple[object, ...]:
        probe = b"" if self.probe is None else self.probe.tobytes()
        return self.probe is None, json.dumps([self.models, self.options, self.versions]), probe


def join(dumps: Iterable[tuple[str, Dump]], scratch: IO[bytes]) -> tuple[Dump, Iterator[SampleRows]]:
    """The merged dump without its per-sample rows, and those rows.

    Each of `dumps` comes with a name for messages. They are drawn one at a time, and their rows wait in `scratch`.
    """
    pieces: list[joining.Piece] = []
    sums, origins, piece_of_row, sensitivities = [], [], [], []
    for number, (name, dump) in enumerate(dumps):
        if dump.options.get("source") == "one":
            raise CalibError(f"{name} is a min/max file of ONE, which cannot be merged: it does not name its model")
        if not number:
            first, first_name = replace(dump, samples=blocks.empty(dump.catalog)), name
            interleaver = Interleaver(dump.catalog, scratch)
        if difference := _difference(first, dump):
            raise CalibError(f"{first_name} and {name} cannot be merged: {difference}")
        first = replace(first, catalog=joining.common_axes(first.catalog, dump.catalog))
        sensitivities.append(dump.sensitivity)
        piece_of_row.append(len(pieces) + dump.samples.dataset)
        for position, dataset in enumerate(dump.datasets):
            own = dump.samples.dataset == position
            pieces.append(joining.Piece(name, dataset, dump.samples.index[own], dump.samples.digest[own]))
        interleaver.add(dump.samples)
        origins.append(_Origin(dump.catalog.models, dump.options, dump.versions, dump.probe))
        sums.append(dump.totals)
        if len(sums) > TOTALS_AT_ONCE:
            sums = [totals.add(sums)]
    datasets, positions = joining.join(pieces)
    origins.sort(key=_Origin.rank)
    models, options, versions, probe = origins[0]
    providers = list(dict.fromkeys(name for origin in origins for name in origin.options.get("providers", ())))
    catalog, options = replace(first.catalog, models=models), options | {"providers": providers}
    no_axis = {row for row, tensor in enumerate(catalog.tensors) if tensor.channel_axis is None}
    summed = totals.without_channels(totals.add(sums), no_axis)
    averaged = sensitivity.average(sensitivities, list(map(len, piece_of_row)))
    merged = Dump(catalog, summed, first.samples, datasets, options, versions, probe, averaged)
    return merged, interleaver.ordered(np.array(positions, np.int64)[np.concatenate(piece_of_row)])


def _difference(a: Dump, b: Dump) -> str:
    if [model.digest for model in a.catalog.models] != [model.digest for model in b.catalog.models]:
        names = (", ".join(f"{model.name} ({model.digest[:8]})" for model in dump.catalog.models) for dump in (a, b))
        return f"they are of different models, {' and '.join(names)}"
    for option in SAME_OPTIONS:
        if a.options.get(option) != b.options.get(option):
            values = " and ".join(json.dumps(dump.options.get(option), ensure_ascii=False) for dump in (a, b))
            return f"they were recorded with different options: --{option.replace('_', '-')} was {values}"
    if joining.layout(a.catalog, axes=False) != joining.layout(b.catalog, axes=False):
        return "they list different tensors: record both with the same --only, and one version of calib"
    return ""
