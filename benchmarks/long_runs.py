"""Measure what a checkpoint costs, and the time and memory of merging many shards, each in a fresh process."""

import argparse
import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import tables
import zoo
from isolation import Call, measure

SAMPLES_PER_SHARD = 16


def _checkpoint_seconds(name: str, folder: Path) -> float:
    """The processor time of one snapshot of the totals and of writing it."""
    from calib.api import opening
    from calib.api.data import open_dataset
    from calib.exec.stats import workers
    from calib.io.checkpoint import Checkpoint, Progress
    from calib.runs.journal import Journal

    executor = opening.executor(zoo.model(name), opening.settings())
    journal, checkpoint = Journal(executor.plan), Checkpoint(folder / f"{name}.h5")
    for batch in workers.run(executor, open_dataset(zoo.samples(name, SAMPLES_PER_SHARD), executor.inputs).samples, 1):
        journal.add(batch)
    started = time.process_time()
    checkpoint.append(journal.rows())
    checkpoint.save(Progress({}, journal.samples, journal.totals(), {}, checkpoint.rows_bytes))
    return time.process_time() - started


def _merge(paths: list[Path], out: Path) -> Call:
    from calib.api.merge import MissingShardsWarning, merge

    warnings.simplefilter("ignore", MissingShardsWarning)
    return partial(merge, paths, out)


def _merges(shards: int, folder: Path) -> Iterator[list[str]]:
    from calib.api.record import record

    feeds = list(islice(cycle(zoo.samples("cls", zoo.CACHED_SAMPLES)), shards * SAMPLES_PER_SHARD))
    paths = [folder / f"{number}.h5" for number in range(shards)]
    for number, path in enumerate(paths):
        record(zoo.model("cls"), feeds, shard=(number, shards), out=path)
    for count in (max(1, shards // 10), shards):
        cost = measure(partial(_merge, paths[:count], folder / "all.h5"))
        yield [str(count), f"{cost.seconds:.1f} s", f"{cost.megabytes:.0f} MB"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=100)
    options = parser.parse_args()
    if options.shards < 1:
        parser.error("--shards must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        names = ("resnet50", "minilm", "cls")
        costs = [[name, f"{1000 * _checkpoint_seconds(name, Path(folder)):.0f} ms"] for name in names]
        tables.table("One checkpoint.", ["Model", "Processor time"], costs)
        merges = _merges(options.shards, Path(folder))
        tables.table("Merging shards of PP-OCR cls into a file.", ["Shards", "Time", "Peak memory"], merges)
    tables.hardware("onnxruntime", "numpy", "h5py")


if __name__ == "__main__":
    main()
