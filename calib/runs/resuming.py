"""Go on from a checkpoint, once it is shown to be of the same model, options and data."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

from calib.core import joining
from calib.core.dataset import Dataset, DatasetInfo, Sample
from calib.core.errors import CalibError
from calib.exec.run.executor import Executor
from calib.exec.run.hashing import digest
from calib.io import outputs
from calib.io.checkpoint import START_OVER, Checkpoint, Progress

VERSION = 2
"""Raise it when a checkpoint's contents change their meaning."""
CHECKED_PER_THREAD = 4


def describe(executor: Executor, dataset: Dataset, info: DatasetInfo) -> dict[str, Any]:
    """What two runs must share for one to continue the other, as JSON values. `info` names the shard."""
    catalog = executor.plan.catalog
    job = {
        "models": [model.digest for model in catalog.models],
        "layout": [VERSION, joining.layout(catalog)],
        # An iterable has no name of its own, and a list may well stand in for a generator that failed.
        "data": info.name if dataset.files else None,
        "options": executor.options() | json.loads(info.options),
    }
    plain: dict[str, Any] = json.loads(json.dumps(job))
    return plain


def resume(checkpoint: Checkpoint, job: dict[str, Any], samples: Iterator[Sample], workers: int) -> Progress | None:
    """The saved progress, if there is any. The finished samples are drawn from `samples` and read, but not run."""
    if not checkpoint.exists():
        return None
    saved = checkpoint.job()
    if saved["layout"][0] != VERSION:
        raise CalibError(
            f"cannot resume {checkpoint.out}: another version of calib wrote its checkpoint. "
            f"Finish the run with that version, or {START_OVER}"
        )
    progress = checkpoint.adopt()
    if difference := _difference(saved, job) or _changed_sample(checkpoint.finished(), samples, workers):
        raise CalibError(f"cannot resume {checkpoint.out}: {difference}. Repeat that run as it was, or {START_OVER}")
    return progress


def check_replaceable(checkpoint: Checkpoint, job: dict[str, Any], same_model: bool) -> None:
    """Keep an unfinished run from whatever its dump would be kept from: see `outputs.check_dump`."""
    try:
        saved = checkpoint.job()
    except CalibError:
        return  # There is none, or it is too damaged to resume.
    if job["options"].get("random") and not saved["options"].get("random"):
        raise outputs.refusal(checkpoint.folder, "it holds an unfinished run on real data, and this data is random")
    if same_model and saved["models"] != job["models"]:
        raise outputs.refusal(checkpoint.folder, "it holds an unfinished run of another model")


def _difference(saved: dict[str, Any], job: dict[str, Any]) -> str:
    if saved["models"] != job["models"]:
        return "its checkpoint is of another model"
    for name in saved["options"] | job["options"]:
        before, now = saved["options"].get(name), job["options"].get(name)
        if before != now:
            return f"its checkpoint has other options: {name} was {_spelt(before)}, and is now {_spelt(now)}"
    if saved["layout"] != job["layout"]:
        return "another version of calib wrote its checkpoint"
    if saved["data"] and job["data"] and saved["data"] != job["data"]:
        return f"its checkpoint is of other data: {saved['data']}, not {job['data']}"
    return ""


def _spelt(value: Any) -> str:
    return "not given" if value is None else json.dumps(value, ensure_ascii=False)


def _changed_sample(finished: Iterator[tuple[int, int]], samples: Iterator[Sample], workers: int) -> str:
    """Content is compared, not files, so that the sample that failed may be mended or removed."""
    with ThreadPoolExecutor(workers, "calib") as pool:
        while expected := list(islice(finished, CHECKED_PER_THREAD * workers)):
            group = list(islice(samples, len(expected)))
            found = pool.map(lambda sample: (sample.position, digest(sample.load())), group)
            for sample, now, before in zip(group, found, expected, strict=False):
                if now != before:
                    return f"its checkpoint is of other data: sample {sample.position} ({sample.name}) has changed"
            if len(group) < len(expected):
                return "its checkpoint is of other data, which had more samples"
    return ""
