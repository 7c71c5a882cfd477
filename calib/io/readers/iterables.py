"""Data that Python code supplies: any iterable, or the function that `loader.py:function` names."""

import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from calib.core.errors import CalibError
from calib.io.readers import files, labels
from calib.io.readers.arrays import rows
from calib.io.readers.fitting import Fitter
from calib.io.readers.source import DataItem, DataSource


def read(data: Any, fitter: Fitter) -> DataSource:
    """Arrays, a list or a PyTorch Dataset, an ONNX Runtime CalibrationDataReader, or any other iterable."""

    def drawn(position: int, value: Any) -> DataItem:
        name, where = f"item {position}", f"sample {position}"
        value, truth = labels.split_item(value, fitter.options, where) if fitter.options.labels else (value, None)
        # Fitting copies, and does so now because the source may reuse its buffer.
        feed = fitter.fit_item(value, where)
        return DataItem(
            name, where, feed.copy, labels.per_row(truth, feed, fitter, where) if fitter.options.labels else None
        )

    def held(position: int) -> DataItem:
        if fitter.options.labels:
            return drawn(position, data[position])
        where = f"sample {position}"
        return DataItem(f"item {position}", where, partial(fitter.fit_item, data[position], where))

    if hasattr(data, "get_next"):
        return DataSource((drawn(*each) for each in enumerate(_until_none(data))), None)
    if isinstance(data, Mapping) or hasattr(data, "__array__"):
        return rows.read_memory(data, fitter)
    if isinstance(data, list | tuple):
        return DataSource(held, len(data))
    if isinstance(data, Iterable):
        return DataSource((drawn(*each) for each in enumerate(data)), _length(data))
    if hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        return DataSource(lambda position: drawn(position, data[position]), len(data))
    hint = ": call it, and pass what it returns" if callable(data) else ""
    raise CalibError(f"the data must be a path or an iterable of samples, not a {type(data).__name__}{hint}")


def read_loader(path: Path, name: str, fitter: Fitter, open_data: Callable[[Any, Fitter], DataSource]) -> DataSource:
    """What a function in a Python file returns when called with no arguments. Its errors become messages."""
    files.check(path)
    spec = importlib.util.spec_from_file_location(f"calib_loader_{path.stem}", path.resolve())
    if spec is None or spec.loader is None:
        raise CalibError(f"{path} is not a Python file: its name must end in .py")
    # As for a script, the modules beside it can be imported.
    if str(path.resolve().parent) not in sys.path:
        sys.path.insert(0, str(path.resolve().parent))
    with _running(path):
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if not callable(getattr(module, name, None)):
            raise CalibError(f"{path} has no function {name!r}")
        data = getattr(module, name)()
        if data is None or isinstance(data, str | Path):
            raise CalibError(f"{path}:{name} returned {data!r}; it must return or yield samples")
        source = open_data(data, fitter)
    items = source.items

    def stream() -> Iterator[DataItem]:
        assert isinstance(items, Iterator)
        with _running(path):
            yield from items

    guarded = stream() if isinstance(items, Iterator) else _running(path)(items)
    return replace(source, items=guarded, files=[path, *source.files])


@contextmanager
def _running(path: Path) -> Iterator[None]:
    try:
        yield
    except CalibError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path.resolve())]
        line = f", line {frames[-1].lineno}," if frames else ""
        raise CalibError(f"{path}{line} raised {type(error).__name__}: {error}") from error


def _until_none(reader: Any) -> Iterator[Any]:
    while (item := reader.get_next()) is not None:
        yield item


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None
