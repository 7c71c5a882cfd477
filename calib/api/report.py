"""`calib.report`."""

import os
from pathlib import Path

from calib.api.load import StatsOrPath, as_stats
from calib.core.arguments import public
from calib.io import kinds, outputs
from calib.io.pages.report import page


@public
def report(stats: StatsOrPath, out: str | os.PathLike[str], *, force: bool = False) -> Path:
    """Write a dump's findings, table and plots as one HTML file that works offline, and give its path.

    `out` may be "-", for standard output. It replaces only an empty file or a report, unless `force` is given.
    """
    stats, path = as_stats(stats), Path(out)
    outputs.check(path, kinds.REPORT, stats.files, force=force)
    html = page(stats.dump, stats.estimates, stats.findings())
    outputs.write_text(path, html)
    return path
