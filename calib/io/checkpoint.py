"""The folder beside an output that holds its unfinished run.

`rows-*` takes the per-sample rows, and is only appended to. `state` has all the rest and says how much of the rows
file counts. It is replaced atomically, and its size does not depend on the number of samples. Both hold .npz
archives, whose checksums show damage.
"""

import json
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from calib.core import shapes
from calib.core.dataset import Feed
from calib.core.dump import Dump
from calib.core.errors import CalibError
from calib.core.histogram import EMPTY, Histogram
from calib.core.samples import SampleRows
from calib.core.totals import Totals
from calib.io import atomic, dumpfile

Arrays = dict[str, Any]
START_OVER = "leave out --resume to start again"


class Progress(NamedTuple):
    """How far a run has come."""

    job: dict[str, Any]
    """What the run was asked to do, as JSON values."""
    samples: int
    totals: Totals
    carried: Feed
    """The state for the sample that follows."""
    rows_bytes: int
    """How much of the rows file belongs to these samples."""


class Checkpoint:
    """The files of one run. Those of an earlier run stay as they are until `save` is first called."""

    def __init__(self, out: Path) -> None:
        target = Path(os.path.realpath(out))
        self.out, self.folder = out, target.with_name(f"{target.name}.checkpoint")
        self.rows_bytes = 0
        self._state, self._rows = self.folder / "state", self.folder / f"rows-{secrets.token_hex(4)}"

    def exists(self) -> bool:
        """Whether any run has saved its progress here."""
        return self._state.is_file()

    def job(self) -> dict[str, Any]:
        """What the saved run was asked to do. It can be read whichever version of calib wrote the rest."""
        with self._reading(), np.load(self._state) as arrays:
            return dict(json.loads(arrays["header"].item())["job"])

    def adopt(self) -> Progress:
        """Read the saved progress, and continue its rows."""
        with self._reading(), np.load(self._state) as arrays:
            header = json.loads(arrays["header"].item())
            self._rows, self.rows_bytes = self.folder / Path(header["rows"]).name, header["rows_bytes"]
            carried = {name: _restored(form, arrays) for name, form in header["carried"].items()}
            return Progress(header["job"], header["samples"], _totals(arrays), carried, self.rows_bytes)

    def append(self, rows: SampleRows) -> None:
        """Add rows, over whatever a killed run or a failed write left after the last ones."""
        arrays: Arrays = rows.columns() | {"label": rows.label[:].astype(str)}
        packed = BytesIO()
        np.savez(packed, **arrays)
        with self._writing():
            self._rows.touch()
            with self._rows.open("rb+") as file:
                file.seek(self.rows_bytes)
                file.write(packed.tell().to_bytes(8))
                file.write(packed.getbuffer())
        self.rows_bytes += 8 + packed.tell()

    def rows(self) -> Iterator[SampleRows]:
        """The rows so far, a block at a time."""
        if not self.rows_bytes:
            return
        with self._reading(), self._rows.open("rb") as file:
            while file.tell() < self.rows_bytes:
                size = min(int.from_bytes(file.read(8)), self.rows_bytes)
                arrays = dict(np.load(BytesIO(file.read(size))))
                yield SampleRows(**arrays | {"label": arrays["label"].astype(object)})

    def finished(self) -> Iterator[tuple[int, int]]:
        """The `identities` of the samples so far."""
        for rows in self.rows():
            yield from identities(rows)

    def save(self, progress: Progress) -> None:
        """Make `progress` the point that a resumed run starts from."""
        arrays = _arrays(progress.totals)
        header = {
            "job": progress.job,
            "samples": progress.samples,
            "rows": self._rows.name,
            "rows_bytes": progress.rows_bytes,
            "carried": {name: _stored(value, arrays) for name, value in progress.carried.items()},
        }
        with self._writing():
            with self._rows.open("rb+") as rows:
                os.fsync(rows.fileno())
            with atomic.replacing(self._state) as temporary, temporary.open("wb") as file:
                np.savez(file, header=json.dumps(header), **arrays)
        self._remove(keeping=(self._state, self._rows))

    def draft(self, dump: Dump, rows: Iterable[SampleRows]) -> None:
        """Write the finished dump in the folder, where half of one is cleared away even after a kill."""
        with self._writing():
            dumpfile.write(self.folder / "dump", dump, rows)

    def finish(self) -> None:
        """Make the draft the output, and remove the checkpoint."""
        with atomic.replacing(self.out) as temporary:
            (self.folder / "dump").replace(temporary)
        self._remove(keeping=())

    def abandon(self) -> None:
        """Remove what this run wrote, given that it never saved."""
        with suppress(OSError):
            self._rows.unlink(missing_ok=True)
            self.folder.rmdir()

    def _remove(self, keeping: tuple[Path, ...]) -> None:
        for pattern in ("state", "rows-*", "dump", ".*.tmp"):
            for path in set(self.folder.glob(pattern)).difference(keeping):
                path.unlink()
        with suppress(OSError):
            self.folder.rmdir()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile, NotImplementedError) as error:
            raise CalibError(f"the checkpoint {self.folder} is damaged: {START_OVER}") from error

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.folder.mkdir(exist_ok=True)
            yield
        except OSError as error:
            raise CalibError(f"cannot write {self.folder}: {error.strerror}") from error


def identities(rows: SampleRows) -> list[tuple[int, int]]:
    """Each sample's index and digest."""
    return list(zip(rows.index.tolist(), rows.digest.tolist(), strict=True))


def _arrays(totals: Totals) -> Arrays:
    bins, counts = map(np.concatenate, zip(EMPTY, *totals.histograms, strict=True))
    return {
        "extremes": totals.extremes,
        "counts": totals.counts,
        "executions": totals.executions,
        "bins": bins,
        "bin_counts": counts,
        "bin_ends": np.cumsum([len(histogram.bins) for histogram in totals.histograms], dtype=int),
        "channels": np.concatenate([np.empty((0, 2)), *totals.channels]),
        "moments": np.concatenate([np.empty((0, 3)), *(totals.moments or ())]),
        "shapes": np.array(json.dumps(totals.shapes)),
        "channel_ends": np.cumsum([len(channels) for channels in totals.channels], dtype=int),
    }


def _totals(arrays: Arrays) -> Totals:
    def split(name: str, ends: str) -> list[NDArray[Any]]:
        return np.split(arrays[name], arrays[ends])[:-1]

    histograms = list(map(Histogram, split("bins", "bin_ends"), split("bin_counts", "bin_ends")))
    channels = split("channels", "channel_ends")
    moments, seen = split("moments", "channel_ends"), shapes.from_json(json.loads(arrays["shapes"].item()))
    return Totals(arrays["extremes"], arrays["counts"], histograms, channels, arrays["executions"], moments, seen)


def _stored(value: Any, arrays: Arrays) -> Any:
    """Move a carried value's contents to `arrays`, and give its form as JSON values."""
    if not isinstance(value, np.ndarray):
        return None if value is None else [_stored(element, arrays) for element in value]
    key = f"carried{len(arrays)}"
    # As bytes, since .npy cannot name types such as bfloat16.
    arrays[key] = value.astype(str) if value.dtype == object else value.reshape(-1).view(np.uint8)
    return {"key": key, "dtype": value.dtype.name, "shape": value.shape}


def _restored(form: Any, arrays: Arrays) -> Any:
    if not isinstance(form, dict):
        return None if form is None else [_restored(element, arrays) for element in form]
    content = arrays[form["key"]]
    return content.astype(object) if form["dtype"] == "object" else content.view(form["dtype"]).reshape(form["shape"])
