"""`calib.merge`."""

import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from calib.api.load import StatsOrPath, as_stats
from calib.core import blocks, joining, samples, shards, totals
from calib.core.arguments import public
from calib.core.catalog import ModelInfo
from calib.core.dump import Dump
from calib.core.errors import CalibError
from calib.core.histogram import Floats
from calib.core.samples import SampleRows
from calib.io import dumpfile, locking
from calib.io.interleaving import Interleaver
from calib.merging import MissingShardsWarning
from calib.stats import Stats

SAME_OPTIONS = ("minmax_only", "carry", "set")
"""The others, memory and providers, change only how sums round, and differ between machines."""
TOTALS_AT_ONCE = 4


@public
def merge(
    dumps: Iterable[StatsOrPath] | StatsOrPath,
    out: str | os.PathLike[str] | None = None,
    *,
    progress: Callable[[int, int | None], None] | None = None,
) -> Stats:
    """Join dumps of one model: shards of a dataset, or recordings of different data. Their order does not matter.

    All the shards of a dataset give exactly what one run would. Some of them give a dump that the rest can join
    later, and a `MissingShardsWarning`.

    Args:
        dumps: `Stats` objects or paths.
        out: The dump to write. With it, per-sample rows stream to disk.
        progress: Called with how many dumps have been read, and how many there are.

    Raises:
        CalibError: For another model's dump, options that bear on the statistics and differ, or repeated samples.
    """
    given: list[StatsOrPath] = [dumps] if isinstance(dumps, Stats | str | os.PathLike) else list(dumps)
    if not given:
        raise CalibError("there are no dumps to merge")
    sources = tuple(path for each in given for path in _files(each))
    path = None if out is None else Path(out)
    if path is None:
        dump, rows = _merged(given, BytesIO(), progress)
        dump = replace(dump, samples=samples.concatenate(list(rows)))
    else:
        with locking.claiming(path, sources):
            try:
                with tempfile.TemporaryFile(dir=path.resolve().parent) as scratch:
                    dumpfile.write(path, *_merged(given, scratch, progress))
            except OSError as error:
                raise CalibError(f"cannot write {path}: {error.strerror}") from error
            dump = dumpfile.read(path)
    for sentence in shards.missing(dump.datasets):
        warnings.warn(sentence, MissingShardsWarning, stacklevel=2)
    return Stats(dump, path, sources)


class _Origin(NamedTuple):
    """What may differ between dumps that merge."""

    models: list[ModelInfo]
    options: dict[str, Any]
    versions: dict[str, str]
    probe: Floats | None

    def rank(self) -> tuple[object, ...]:
        probe = b"" if self.probe is None else self.probe.tobytes()
        return self.probe is None, json.dumps([self.models, self.options, self.versions]), probe


def _merged(
    given: list[StatsOrPath], scratch: IO[bytes], progress: Callable[[int, int | None], None] | None
) -> tuple[Dump, Iterator[SampleRows]]:
    """The merged dump without its rows, and those rows. Dumps are read one at a time."""
    pieces: list[joining.Piece] = []
    sums, origins, piece_of_row = [], [], []
    for number, each in enumerate(given):
        stats = as_stats(each)
        dump, name = stats.dump, str(stats.path or f"dump {number}")
        if dump.options.get("source") == "one":
            raise CalibError(f"{name} is a min/max file of ONE, which cannot be merged: it does not name its model")
        if not number:
            first, first_name = replace(dump, samples=blocks.empty(dump.catalog)), name
            interleaver = Interleaver(dump.catalog, scratch)
        if difference := _difference(first, dump):
            raise CalibError(f"{first_name} and {name} cannot be merged: {difference}")
        piece_of_row.append(len(pieces) + dump.samples.dataset)
        for position, dataset in enumerate(dump.datasets):
            own = dump.samples.dataset == position
            pieces.append(joining.Piece(name, dataset, dump.samples.index[own], dump.samples.digest[own]))
        interleaver.add(dump.samples)
        origins.append(_Origin(dump.catalog.models, dump.options, dump.versions, dump.probe))
        sums.append(dump.totals)
        if len(sums) > TOTALS_AT_ONCE:
            sums = [totals.add(sums)]
        if progress:
            progress(number + 1, len(given))
    datasets, positions = joining.join(pieces)
    origins.sort(key=_Origin.rank)
    models, options, versions, probe = origins[0]
    providers = list(dict.fromkeys(name for origin in origins for name in origin.options["providers"]))
    catalog, options = replace(first.catalog, models=models), options | {"providers": providers}
    merged = Dump(catalog, totals.add(sums), first.samples, datasets, options, versions, probe)
    return merged, interleaver.ordered(np.array(positions, np.int64)[np.concatenate(piece_of_row)])


def _difference(a: Dump, b: Dump) -> str:
    if [model.digest for model in a.catalog.models] != [model.digest for model in b.catalog.models]:
        names = (", ".join(f"{model.name} ({model.digest[:8]})" for model in dump.catalog.models) for dump in (a, b))
        return f"they are of different models, {' and '.join(names)}"
    for option in SAME_OPTIONS:
        if a.options.get(option) != b.options.get(option):
            values = " and ".join(json.dumps(dump.options.get(option), ensure_ascii=False) for dump in (a, b))
            return f"they were recorded with different options: --{option.replace('_', '-')} was {values}"
    if joining.layout(a.catalog) != joining.layout(b.catalog):
        return "they list different tensors: record both with one version of calib"
    return ""


def _files(dump: StatsOrPath) -> list[Path]:
    return dump.files if isinstance(dump, Stats) else [Path(dump)]
