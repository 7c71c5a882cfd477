"""`calib.merge`."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from io import BytesIO
from pathlib import Path

from calib import merging
from calib.api.load import StatsOrPath, as_stats
from calib.core import samples, shards
from calib.core.arguments import public
from calib.core.dump import Dump
from calib.core.errors import CalibError
from calib.io import atomic, dumpfile, interrupts, kinds, locking, outputs
from calib.stats import Stats


@public
def merge(
    dumps: Iterable[StatsOrPath] | StatsOrPath,
    out: str | os.PathLike[str] | None = None,
    *,
    force: bool = False,
    progress: Callable[[int, int | None], None] | None = None,
) -> Stats:
    """Join dumps of one model: shards of a dataset, or recordings of different data. Their order does not matter.

    All the shards of a dataset give what one run would: exactly, but for the rounding of means and variances. Some
    of them give a dump that the rest can join later, and a `MissingShardsWarning`.

    Args:
        dumps: `Stats` objects or paths.
        out: The dump to write. With it, per-sample rows stream to disk.
        force: Replace whatever is at `out`, unless it is one of `dumps`. Otherwise the rule of `calib.record` holds,
            and a merge of a single dump replaces nothing.
        progress: Called with how many dumps have been read, and how many there are.

    Raises:
        CalibError: For another model's dump, options that bear on the statistics and differ, or repeated samples.
    """
    given: list[StatsOrPath] = [dumps] if isinstance(dumps, Stats | str | os.PathLike) else list(dumps)
    if not given:
        raise CalibError("there are no dumps to merge")
    path = None if out is None else Path(out)
    if path is None:
        dump, rows = merging.join(_read(given, progress), BytesIO())
        dump = replace(dump, samples=samples.concatenate(list(rows)))
    else:
        inputs = [file for each in given for file in (each.files if isinstance(each, Stats) else [Path(each)])]
        outputs.check(path, kinds.DUMP, inputs, force=force)
        if len(given) == 1 and not force and not outputs.is_vacant(path):
            raise outputs.refusal(path, "there is only one dump to merge, so the output's name may be missing after -o")
        with locking.claiming(path), atomic.writing(path), tempfile.TemporaryFile(dir=path.resolve().parent) as scratch:
            dump, rows = merging.join(_read(given, progress), scratch)
            outputs.check_dump(path, force=force, random=dump.random)
            dumpfile.write(path, dump, interrupts.checking(rows))
            dump = dumpfile.read(path)
    for sentence in shards.missing(dump.datasets):
        warnings.warn(sentence, merging.MissingShardsWarning, stacklevel=3)
    return Stats(dump, path)


def _read(given: list[StatsOrPath], progress: Callable[[int, int | None], None] | None) -> Iterator[tuple[str, Dump]]:
    for number, each in enumerate(given):
        stats = as_stats(each)
        yield str(stats.path or f"dump {number}"), stats.dump
        if progress:
            progress(number + 1, len(given))
