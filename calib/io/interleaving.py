"""Put the per-sample rows of many dumps in one order, with few of them in memory."""

from collections.abc import Iterator
from dataclasses import replace
from typing import IO

import numpy as np
from numpy.typing import NDArray

from calib.core import blocks, samples
from calib.core.catalog import Catalog
from calib.core.samples import SampleRows


class Interleaver:
    """Keeps the wide columns in `scratch`, an empty file, so that no dump need stay open."""

    def __init__(self, catalog: Catalog, scratch: IO[bytes]) -> None:
        self._catalog, self._scratch = catalog, scratch
        self._record = np.dtype(
            [("extremes", float, (len(catalog.tensors), 2)), ("mask", float, (len(catalog.masked),))]
        )
        self._narrow: list[SampleRows] = []

    def add(self, rows: SampleRows) -> None:
        """Take in rows, which are numbered on from the last."""
        for block in rows.blocks():
            wide = np.empty(len(block), self._record)
            wide["extremes"], wide["mask"] = block.extremes, block.unmasked_min
            self._scratch.write(wide.tobytes())
            nothing = np.empty((len(block), 0))
            self._narrow.append(replace(block, extremes=nothing, unmasked_min=nothing))

    def ordered(self, dataset: NDArray[np.int64]) -> Iterator[SampleRows]:
        """Blocks in order of dataset and index. `dataset` is that column's new value for each row."""
        if not self._narrow:
            yield blocks.empty(self._catalog)
            return
        narrow = replace(samples.concatenate(self._narrow), dataset=dataset)
        order, step = np.lexsort((narrow.index, dataset)), blocks.length(self._catalog)
        for start in range(0, len(order), step):
            chosen = order[start : start + step]
            wide = np.ndarray(len(chosen), self._record, b"".join(map(self._read, chosen.tolist())))
            yield replace(narrow.take(chosen), extremes=wide["extremes"], unmasked_min=wide["mask"])

    def _read(self, row: int) -> bytes:
        self._scratch.seek(row * self._record.itemsize)
        return self._scratch.read(self._record.itemsize)
