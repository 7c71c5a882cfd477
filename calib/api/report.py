"""`calib.report`."""

import os
from pathlib import Path

from calib.api.load import StatsOrPath, as_stats
from calib.core.arguments import public
from calib.io import atomic
from calib.io.pages.report import page


@public
def report(stats: StatsOrPath, out: str | os.PathLike[str]) -> Path:
    """Write a dump's findings, table and plots as one HTML file that works offline, and give its path."""
    stats, path = as_stats(stats), Path(out)
    atomic.check_output(path, stats.files)
    html = page(stats.dump, stats.sqnr, stats.findings())
    with atomic.replacing(path) as temporary:
        temporary.write_text(html, encoding="utf-8", errors="backslashreplace")
    return path
