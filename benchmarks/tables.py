"""Print results in the form that the docs hold them."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a titled table, with every column but the first aligned right."""
    print(f"{title}\n")
    for cells in (header, ["---", *["---:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def hardware(*packages: str) -> None:
    """Print the machine, and the versions of `packages`."""
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"^model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE)
    processor = name[1] if name else platform.processor() or platform.machine()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    print(f"{processor}, {cores} cores, {memory:.0f} GiB, {platform.system()}.", end=" ")
    print(f"Python {platform.python_version()}, {versions}.")
