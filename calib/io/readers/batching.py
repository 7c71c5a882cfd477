"""Group items into samples: for `--batch-size`, and for a model whose batch is fixed."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.core.conform import describe, listing, shape_text
from calib.core.dataset import Feed, Sample
from calib.core.errors import CalibError
from calib.core.labels import Label
from calib.io.readers import limits
from calib.io.readers.fitting import Fitter
from calib.io.readers.source import DataItem


class Batcher:
    """Items of one row are grouped. Items that are batches already, as the first shows, stay as they are."""

    def __init__(self, fitter: Fitter, first: Feed, where: str, fill: Mapping[str, int]) -> None:
        self._batched, self._fixed, self._fill = fitter.batched, fitter.fixed_batch, fill
        self._rows, self._has_rows = fitter.rows, fitter.has_rows
        self._shuffled = fitter.options.shuffle
        asked, rows = fitter.options.batch_size, self._rows(first)
        if asked and asked != (self._fixed or asked):
            spec = next(spec for spec in fitter.model_specs if spec.name in self._batched)
            raise CalibError(
                f"--batch-size is {asked}, but the model fixes its batch at {self._fixed}: {describe(spec)}"
            )
        if asked and asked > 1 and rows is None:
            raise CalibError("--batch-size does not apply: the model's inputs have no batch axis")
        if asked and rows not in (None, 1, asked):
            raise CalibError(f"--batch-size {asked} groups single rows, but {where} is a batch of {rows} already")
        self.group = (asked or self._fixed or 1) if rows == 1 else 1
        """How many items make a sample."""
        # An input of one axis is a waveform or a text as often as a batch.
        self._batches = (rows or 1) > 1 and any(np.ndim(first[name]) > 1 for name in first.keys() & self._batched)
        self._fills = (self._fixed or 1) > 1 and rows is not None
        size = sum(value.nbytes for value in first.values() if isinstance(value, np.ndarray))
        if self.group > 1:
            limits.check(f"a batch of {self.group:,}", size * self.group, limits.SAMPLE_BYTES, "bytes")

    def samples(self, items: Iterator[DataItem]) -> Iterator[Sample]:
        """The samples, numbered from 0."""
        if self.group > 1:
            return self._grouped(items)
        if self._fills:
            return self._filled(items)
        return (
            Sample(position, item.name, item.load, 0, self._for_each_row(item)) for position, item in enumerate(items)
        )

    def _for_each_row(self, item: DataItem) -> tuple[Label, ...] | None:
        """A file's one label is dropped where files are batches, since their rows are not known until they are read."""
        return None if self._batches and item.labels_whole_file else item.labels

    def _grouped(self, items: Iterator[DataItem]) -> Iterator[Sample]:
        for position, group in enumerate(iter(lambda: list(islice(items, self.group)), [])):
            name = group[0].name + (f" and {len(group) - 1} more" if len(group) > 1 else "")
            padding = self._fixed - len(group) if self._fixed else 0
            labels = tuple(label for item in group for label in item.labels or ())
            yield Sample(
                position, name, partial(self._join, group), padding, labels if len(labels) == len(group) else None
            )

    def _filled(self, items: Iterator[DataItem]) -> Iterator[Sample]:
        """Whole batches for a fixed size. One may be short: the last, or any once they are shuffled."""
        assert self._fixed
        short: CalibError | None = None
        for position, item in enumerate(items):
            if short and not self._shuffled:
                raise short
            # The padding is part of the sample's record, so the item is read now.
            feed = item.load()
            rows = self._rows(feed) or 0
            if rows != self._fixed:
                name = next(name for name in feed if name in self._batched)
                error = CalibError(
                    f"{item.where}: input {name!r} has shape {shape_text(feed[name].shape)}, but the model takes "
                    f"batches of {self._fixed}. Give single rows or whole batches, of which only the last may be short"
                )
                if short or not 0 < rows < self._fixed:
                    raise error
                short = error
            yield Sample(position, item.name, self._repeated(feed).copy, self._fixed - rows, _labels(item, rows))

    def _join(self, group: list[DataItem]) -> Feed:
        feeds = [item.load() for item in group]
        for item, feed in zip(group, feeds, strict=True):
            self._check_joins(feed, feeds[0], f"{item.where} cannot share a batch with {group[0].name}")
        joined = {
            name: self._concatenate(name, [feed[name] for feed in feeds]) if self._has_rows(name, value) else value
            for name, value in feeds[0].items()
        }
        return self._repeated(joined)

    def _check_joins(self, feed: Feed, first: Feed, subject: str) -> None:
        if feed.keys() != first.keys():
            raise CalibError(f"{subject}: it holds {listing(list(feed))}, not {listing(list(first))}")
        for name, value in feed.items():
            if not self._has_rows(name, value) or not self._has_rows(name, first[name]):
                if not np.array_equal(value, first[name]):
                    raise CalibError(f"{subject}: input {name!r} has no batch axis, and its values differ")
            elif value.shape != first[name].shape and name not in self._fill:
                shapes = f"{shape_text(value.shape)}, not {shape_text(first[name].shape)}"
                remedy = "Give data of one size" + ("" if self._fixed else ", or leave out --batch-size")
                raise CalibError(f"{subject}: input {name!r} has shape {shapes}. {remedy}")

    def _concatenate(self, name: str, arrays: list[NDArray[Any]]) -> NDArray[Any]:
        if name in self._fill:
            longest = max(array.shape[-1] for array in arrays)
            widths = ([(0, 0)] * (array.ndim - 1) + [(0, longest - array.shape[-1])] for array in arrays)
            arrays = [
                np.pad(a, width, constant_values=self._fill[name]) for a, width in zip(arrays, widths, strict=True)
            ]
        return np.concatenate(arrays)

    def _repeated(self, feed: Feed) -> Feed:
        """A short batch filled with its own rows, which leaves every extreme as it is."""
        if not self._fixed or self._rows(feed) == self._fixed:
            return feed
        rows = np.arange(self._fixed)
        return {name: v.take(rows, 0, mode="wrap") if self._has_rows(name, v) else v for name, v in feed.items()}


def _labels(item: DataItem, rows: int | None) -> tuple[Label, ...] | None:
    """An item's labels for so many rows. That of a file or a folder stands for each row of a batch."""
    return item.labels * rows if item.labels and item.labels_whole_file and rows else item.labels
