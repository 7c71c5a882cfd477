"""`calib.load`."""

import os
from pathlib import Path

from calib.core.arguments import public
from calib.io import dumpfile, minmaxfile
from calib.io.readers import files
from calib.stats import Stats

StatsOrPath = Stats | str | os.PathLike[str]


@public
def load(path: str | os.PathLike[str]) -> Stats:
    """Read a dump, ONE's min/max HDF5, or the `minmax.bin` of ONE's runtime."""
    file = Path(path)
    files.check(file)
    return Stats(minmaxfile.read(file) or dumpfile.read(file), file)


def as_stats(stats: StatsOrPath) -> Stats:
    """Let a public function take a dump or its path."""
    return stats if isinstance(stats, Stats) else load(stats)
