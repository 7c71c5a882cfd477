"""`calib.record`."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from calib.api import opening
from calib.api.data import folder_options, open_dataset, set_files
from calib.api.opening import Libraries, ModelSource, Only, PathLike, Providers
from calib.core import shards
from calib.core.arguments import public
from calib.core.dump import Dump
from calib.core.errors import CalibError
from calib.core.hook import Hook
from calib.exec.stats import workers as threads
from calib.exec.stats.preloading import loading_kernels
from calib.io import dumpfile, locking, outputs
from calib.io.checkpoint import Checkpoint
from calib.runs import cluster, resuming, tasks
from calib.runs.journal import Journal, Part, SavedJournal
from calib.stats import Stats


@public
def record(
    model: ModelSource,
    data: Any = None,
    *,
    out: PathLike | None = None,
    force: bool = False,
    same_model: bool = False,
    minmax_only: bool = False,
    only: Only = None,
    workers: int | None = None,
    carry: Mapping[str, str] | None = None,
    set: Mapping[str, Any] | None = None,
    hooks: Sequence[Hook] = (),
    providers: Providers = None,
    custom_ops: Libraries = (),
    memory: float | str | None = None,
    resume: bool = False,
    shard: str | tuple[int, int] | None = None,
    scheduler: str | None = None,
    client: Any = None,
    progress: Callable[[int, int | None], None] | None = None,
    **data_options: Any,
) -> Stats:
    """Run a model over data, and give the statistics of every float tensor.

    Args:
        model: An ONNX file, an `onnx.ModelProto`, an onnxruntime-genai or Optimum folder, or a ONE package.
        data: A file, a folder, "loader.py:function", or any iterable of {input name: array}.
        out: The dump to write. With it, the run keeps a checkpoint beside that path, and per-sample rows stream to
            disk, so that memory stays flat.
        force: Replace whatever is at `out`, unless this run reads it. Otherwise only an empty file or a dump is
            replaced, and a dump of real data not by one of random data.
        same_model: Replace no other model's dump either, as on the command line when there is no `-o`.
        minmax_only: Drop histograms and per-channel statistics.
        only: Record, and show to hooks, just the tensors that a pattern or one of a list matches: a name, with `*` and
            `?` as wildcards, or an operator. A set holds exact names.
        workers: How many samples run at once; by default one for each processor, or one for each thread of a cluster.
            The statistics do not depend on it.
        carry: {output: input}, to feed each sample the state that the one before it left.
        set: {input: value}, to fix an input or to start a carried one.
        hooks: Objects that see every tensor of every sample that runs, in order. See `calib.Hook`.
        providers: ONNX Runtime's execution providers, in order of preference, as names or (name, options).
        custom_ops: Libraries of custom operators.
        memory: The budget for activations, in bytes or as "512M". The default is 2G.
        resume: Go on from the checkpoint of `out`, or from the start if there is none.
        shard: "I/N" or (I, N), to record only the samples whose index is I modulo N. With `carry`, whole sequences
            are dealt out. `calib.merge` joins the shards.
        scheduler: The address of a Dask scheduler, whose workers then run the samples.
        client: A `dask.distributed.Client` to use in place of `scheduler`.
        progress: Called with how many samples are done, and how many there are if that is known.
        **data_options: How `data` is read, as the flags of `calib record`: limit, shuffle, batch_size, tokenizer...

    Raises:
        CalibError: For any bad input. A dump that was at `out` stays as it was.
    """
    remote = scheduler is not None or client is not None
    if workers is not None and workers < 1:
        raise CalibError(f"--workers must be at least 1, not {workers}")
    if resume and out is None:
        raise CalibError("resume=True needs out=, beside which the checkpoint lies")
    if remote and hooks:
        raise CalibError("hooks run in this process, so they cannot be used with a cluster")
    part = shards.parse(shard)
    settings = opening.settings(minmax_only, memory, providers, custom_ops, carry, set, only)
    model_file = opening.model_path(model)
    with loading_kernels(binned=not minmax_only):
        executor = opening.executor(model_file, settings, hooks)
        if model_file.is_dir():
            data_options = folder_options(model_file, data, data_options.get("pattern")) | data_options
        dataset = open_dataset(data, executor.inputs, **data_options)
        executor = executor.suited(dataset.count)
    info = shards.holding(dataset.info, [part])
    samples = shards.select(dataset.samples, part, executor.state.starts_sequence if carry else None)
    total = None if dataset.count is None or (carry and part != shards.WHOLE) else part.size(dataset.count)

    def run(journal: Journal) -> None:
        results: Generator[threads.Batch | Part, None, None]
        if remote:
            work = tasks.prepare(model_file, settings, executor, data, data_options, dataset, workers or 1)
            results = cluster.run(work, executor, samples, total, journal.carried, scheduler, client)
        else:
            left = total and total - journal.samples
            probing = out is not None or not opening.can_defer(executor)
            results = threads.run(
                executor, samples, workers or executor.workers, journal.carried, left, probing=probing
            )
        with closing(results):
            for each in results:
                journal.add(each)
                if progress:
                    progress(journal.samples, total)

    def dump(journal: Journal) -> Dump:
        return opening.dump(executor, journal.totals(), journal.rows(), info)

    if out is None:
        journal = Journal(executor.plan)
        run(journal)
        return Stats(dump(journal))

    path, inputs = Path(out), [*executor.files, *dataset.files, *set_files(set)]
    models = executor.plan.catalog.models if same_model else None
    outputs.check_dump(path, inputs, force=force, random=info.random, models=models)
    with locking.claiming(path):
        checkpoint, job = Checkpoint(path), resuming.describe(executor, dataset, info)
        if not force and not resume:
            resuming.check_replaceable(checkpoint, job, same_model)
        resumed = resuming.resume(checkpoint, job, samples, workers or executor.workers) if resume else None
        journal = SavedJournal(executor.plan, checkpoint, job, resumed)
        with journal.saving_on_failure():
            with journal.saving_regularly():
                run(journal)
            result = dump(journal)
            journal.finish(result)
        if len(result.samples) < journal.samples:
            result = replace(result, samples=dumpfile.read(path).samples)
    return Stats(result, path)
