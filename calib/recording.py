"""`calib.record`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from calib import running
from calib.core import samples
from calib.core.errors import CalibError
from calib.core.hook import Hook
from calib.exec import plan
from calib.exec import workers as threads
from calib.exec.accumulator import Accumulator
from calib.exec.executor import Executor
from calib.exec.runtime import Provider
from calib.feeding import open_dataset
from calib.io import atomic, package
from calib.running import PathLike
from calib.stats import Stats


def record(
    model: PathLike,
    data: Any = None,
    *,
    out: PathLike | None = None,
    minmax_only: bool = False,
    workers: int | None = None,
    carry: Mapping[str, str] | None = None,
    set: Mapping[str, Any] | None = None,
    hooks: Sequence[Hook] = (),
    providers: Sequence[Provider] | None = None,
    custom_ops: Sequence[PathLike] = (),
    memory: int | str | None = None,
    progress: Callable[[int, int | None], None] | None = None,
    **data_options: Any,
) -> Stats:
    """Run a model, or the models of a ONE package, over `data`, and give the statistics of every float tensor."""
    if workers is not None and workers < 1:
        raise CalibError(f"--workers must be at least 1, not {workers}")
    settings = running.settings(minmax_only, memory, providers, custom_ops, carry, set)
    executor = Executor(package.read(Path(model)), settings, hooks)
    dataset = open_dataset(data, executor.inputs, **data_options)
    sources = (*executor.files, *dataset.files)
    if out is not None:
        atomic.check_output(Path(out), sources)
    accumulator, blocks, done = Accumulator(executor.plan), [], 0
    with closing(threads.run(executor, dataset.samples, workers or plan.cpus())) as batches:
        for batch in batches:
            blocks.append(accumulator.add(batch.recording, batch.samples))
            done += len(batch.samples)
            if progress:
                progress(done, dataset.count)
    if not blocks:
        raise CalibError(f"there are no samples in {dataset.info.name}")
    stats = Stats(
        running.dump(executor, accumulator.totals(), samples.concatenate(blocks), dataset.info), None, sources
    )
    if out is not None:
        stats.save(out)
        stats.path = Path(out)
    return stats
