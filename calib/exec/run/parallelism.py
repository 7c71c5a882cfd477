"""Share the processors between samples and operators."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from calib.exec.run.execution_plan import ExecutionPlan

MAX_THREADS = 16
HEAVY_BYTES = 16 << 20
"""A sample that touches less than this, in weights and activations, gains nothing from threads within an operator."""
HISTOGRAM_BYTES = 64 << 10
"""About what each worker holds for each tap."""
CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def share(plan: ExecutionPlan, samples: int | None) -> tuple[int, int]:
    """How many samples run at once, and on how many threads each, when at most `samples` can.

    Samples side by side are faster, so operators get only the processors that are left over. Threads change how sums
    round, so their number must not depend on `--workers`, which promises not to change the result.
    """
    schedules = [plan.program(model).scheduler.schedule() for model in range(len(plan.analyses))]
    each = max(schedule.footprint for schedule in schedules) + plan.layout.taps * plan.layout.binned * HISTOGRAM_BYTES
    workers = max(1, min(cpus(), samples or cpus(), plan.options.memory // max(each, 1)))
    touched = sum(s.volume for s in schedules) + sum(analysis.index.weight_bytes for analysis in plan.analyses)
    return workers, min(cpus() // workers, MAX_THREADS) if touched >= HEAVY_BYTES else 1


def cpus() -> int:
    """How many processors this process may use: a container's quota counts, as well as the affinity mask."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([count, *_quotas()])


def _quotas() -> Iterator[int]:
    """The processors that this process's control group allows, and each group above it, rounded up."""
    for folder in _control_groups():
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, and v1
            with suppress(OSError, ValueError):  # With no quota, v2 says "max" and v1 says -1.
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _control_groups() -> Iterator[Path]:
    """The folders of this process's groups and of their ancestors.

    A container may see its own group at the root, under the host's name for it. Then only the root's folder exists.
    """
    yield CGROUP_ROOT
    with suppress(OSError, ValueError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(path.lstrip("/"))
                for mount in {controllers, "cpu"} if controllers else {""}:
                    yield from (CGROUP_ROOT / mount / each for each in (group, *group.parents))
