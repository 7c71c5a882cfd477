"""Share the processors between samples and operators."""

import os
from contextlib import suppress
from pathlib import Path

from calib.exec.plan.cache import Plan

MAX_THREADS = 16
HEAVY_BYTES = 16 << 20
"""A sample that touches less than this, in weights and activations, gains nothing from threads within an operator."""
HISTOGRAM_BYTES = 64 << 10
"""About what each worker holds for each tap."""


def share(plan: Plan, samples: int | None) -> tuple[int, int]:
    """How many samples run at once, and on how many threads each, when at most `samples` can.

    Samples side by side are faster, so operators get only the processors that are left over. Threads change how sums
    round, which is why the user's number of workers has no say here.
    """
    schedules = [plan.program(model).scheduler.schedule() for model in range(len(plan.analyses))]
    each = max(schedule.footprint for schedule in schedules) + plan.layout.taps * plan.layout.binned * HISTOGRAM_BYTES
    workers = max(1, min(cpus(), samples or cpus(), plan.options.memory // max(each, 1)))
    touched = sum(s.volume for s in schedules) + sum(analysis.index.weight_bytes for analysis in plan.analyses)
    return workers, min(cpus() // workers, MAX_THREADS) if touched >= HEAVY_BYTES else 1


def cpus() -> int:
    """How many processors this process may use: a container's quota counts, as well as the affinity mask."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        count = min(count, -(-quota // period))
    return count
