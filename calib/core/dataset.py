"""What passes between the readers of data and the executor."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from calib.core.labels import Classes, Label

Feed = dict[str, Any]
"""Input names to C-contiguous arrays of the inputs' types; lists of them for sequences, None for empty optionals."""


def weight(feed: Feed) -> int:
    """The bytes of a sample's arrays."""
    return sum(getattr(value, "nbytes", 0) for value in feed.values())


class InputSpec(NamedTuple):
    """One input that a model takes."""

    name: str
    dtype: np.dtype[Any]
    """Of the elements; `object` for strings."""
    shape: tuple[int | str | None, ...] | None
    """A fixed size, a symbol or None for each axis; None if even the rank is open."""
    kind: str = "tensor"
    """"tensor", "sequence" or "map"."""
    required: bool = True
    """False if a sample may leave it out: it has an initializer, is of optional type, or is carried."""
    positions: int | None = None
    """The rows of the model's table of position embeddings, if it has one. No text may be longer."""
    cache_axis: int | None = None
    """If it is a key/value cache, the axis that grows. Data may leave a cache out, and then it is empty."""
    carried: bool = False
    """Whether it takes an output of the sample before. A sample that gives it None starts it afresh."""


class Sample(NamedTuple):
    """One run of the model."""

    position: int
    """In the whole dataset, before sharding."""
    name: str
    """For people, such as a file's name or "row 7"."""
    load: Callable[[], Feed]
    """Reads and decodes the sample. Called at most once, on any thread, perhaps after later samples were drawn.

    The feed fits the model's inputs, and nothing else writes to its arrays. A skipped sample is never loaded.
    """
    padding: int = 0
    """How many rows at the end of the batch are repeats, added to fill it."""
    labels: tuple[Label, ...] | None = None
    """The ground truth of each real row, if the data has any. It never reaches the model."""


class DatasetInfo(NamedTuple):
    """What a dump keeps of a dataset."""

    name: str
    """For people: a file's or folder's name, or the type of an iterable."""
    identity: str
    """Equal wherever and whenever the same data is read with the same options, as in each shard of one job."""
    options: str = "{}"
    """The reader's options that were not at their defaults, as JSON. It holds no path, so it may be published."""
    random: bool = False
    """Made-up data, which is good for a smoke test only."""


@dataclass(frozen=True)
class Dataset:
    """Samples that can be drawn once, in order."""

    info: DatasetInfo
    samples: Iterable[Sample]
    count: int | None = None
    """How many samples there are, if that is known without reading them."""
    files: list[Path] = field(default_factory=list)
    """Every file that is read, so that none is overwritten."""
    classes: Classes = field(default_factory=Classes)
    """Turns the samples' labels into indices of classes."""
