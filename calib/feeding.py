"""Open what a DATA argument names."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from calib.core.conform import conform
from calib.core.dataset import Dataset, DatasetInfo, InputSpec, Sample


def open_dataset(data: Any, specs: Sequence[InputSpec], **options: Any) -> Dataset:
    """Samples for a model that takes `specs`, from a path or an iterable."""
    files = [Path(data)] if isinstance(data, str | os.PathLike) else []
    if files:
        arrays = dict(np.load(files[0]))
        data = [{n: a[i : i + 1] for n, a in arrays.items()} for i in range(len(next(iter(arrays.values()))))]

    def samples() -> Iterator[Sample]:
        for position, item in enumerate(data):
            yield Sample(position, f"item {position}", conform(item, specs, f"sample {position}").copy)

    return Dataset(DatasetInfo(files[0].name if files else type(data).__name__, ""), samples(), None, files)
