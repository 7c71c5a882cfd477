"""Bare bytes, which take their type and shape from the model's inputs."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.core.conform import describe
from calib.core.dataset import InputSpec
from calib.core.errors import CalibError
from calib.io.readers.fitting import Fitter
from calib.io.readers.images import pixels

_SIGNATURES = {
    rb"\x93NUMPY": ".npy",
    rb"PK\x03\x04.\x00": ".npz",
    rb"\x89HDF\r\n\x1a\n": ".h5",
    rb"\x89PNG\r\n\x1a\n": ".png",
    rb"\xff\xd8\xff.{3}(JFIF|Exif)": ".jpg",
    rb"RIFF.{4}WAVE": ".wav",
    rb"fLaC[\x00\x80]\x00\x00\x22": ".flac",
}
_START_BYTES = 4096
_NUMBERS = re.compile(r"(#[^\n]*\n)*(?=[^0-9]*[0-9])([-+0-9.,;eE \t\r\n]|nan|inf)+", re.IGNORECASE)


def refuse_other_formats(content: bytes, specs: Sequence[InputSpec], path: Path) -> None:
    """Refuse a file that is only named as raw. Where an axis is open, any bytes would pass for numbers."""
    if named := next((name for start, name in _SIGNATURES.items() if re.match(start, content, re.DOTALL)), None):
        raise CalibError(f"{path} holds a {named} file, not raw bytes: end its name with {named}")
    if _is_text(content[:_START_BYTES], any(spec.dtype.itemsize > 1 for spec in specs)):
        raise CalibError(
            f"{path} holds text, not raw bytes. Save it with numpy.save or ndarray.tofile, "
            "or name it .csv if it is a table with a sample on each line"
        )


def _is_text(start: bytes, wide_values: bool) -> bool:
    """Real values can look like a few characters by chance, and 8-bit pixels like any number of letters."""
    utf16 = start[:2] in (b"\xff\xfe", b"\xfe\xff")
    text = start.decode("utf-16" if utf16 else "utf-8", "replace").replace("\ufeff", "")
    if len(start) == _START_BYTES:
        text = text.rstrip("naifNAIF\ufffd")  # It may have been cut within a word or a character.
    if not re.search(r"[\s,;]", text):
        return False
    is_plain = len(text) >= 32 and re.fullmatch(r"[ -~\t\r\n]*", text) is not None
    is_long = len(text) >= 32 or (len(text) >= 4 and text.endswith("\n"))
    return (wide_values and is_plain) or (is_long and _NUMBERS.fullmatch(text) is not None)


def unpack(
    content: bytes, specs: Sequence[InputSpec], fitter: Fitter, where: str, stretch: bool = True
) -> dict[str, NDArray[Any]]:
    """The values of `specs`, which follow one another in `content`. With `stretch`, its size may set one open axis."""
    shapes = [_shape(spec, fitter, where) for spec in specs]
    batched = [spec.name in fitter.batched for spec in specs]
    unknown = sum(shape.count(-1) for shape in shapes)
    if unknown > (stretch and len(specs) == 1):
        raise CalibError(
            f"{where} is read as raw bytes, which do not tell the open sizes of {', '.join(map(describe, specs))}. "
            "Save the samples as .npy or .npz"
        )
    sizes = [abs(math.prod(shape)) * spec.dtype.itemsize for shape, spec in zip(shapes, specs, strict=True)]
    row = sum(size for size, has_rows in zip(sizes, batched, strict=True) if has_rows)
    # An open batch is not worked out from the size, or one row of float64 would pass for two of float32.
    batch = fitter.fixed_batch or fitter.options.batch_size or 1
    rows = 1 if unknown or not row else min(max((len(content) - sum(sizes)) // row + 1, 1), batch)
    sizes = [size * rows if has_rows else size for size, has_rows in zip(sizes, batched, strict=True)]
    if unknown and sizes[0] and len(content) % sizes[0] == 0:
        sizes = [len(content)]
    if len(content) != sum(sizes):
        wanted = f"{'a multiple of ' * unknown}{sum(sizes):,} for {', '.join(map(describe, specs))}"
        whole = row and len(content) % row == 0 and not fitter.fixed_batch
        hint = f"; if it holds {len(content) // row:,} rows, give --batch-size {len(content) // row}" if whole else ""
        raise CalibError(
            f"{where} has {len(content):,} bytes, but the model takes {wanted}. "
            f"Raw bytes must be whole, and of the input's own type{hint}"
        )
    values, start = {}, 0
    for spec, shape, size, has_rows in zip(specs, shapes, sizes, batched, strict=True):
        flat = np.frombuffer(content[start : start + size], spec.dtype)
        if unknown and spec.dtype == np.float32 and _is_scrambled(flat):
            raise CalibError(
                f"{where} does not hold raw float32 values: read so, many would be vast and many tiny. "
                "If it is float64, save it with array.astype('float32').tofile, or as .npy"
            )
        values[spec.name] = flat.reshape([rows, *shape[1:]] if has_rows and -1 not in shape[:1] else shape)
        start += size
    return values


def _is_scrambled(values: NDArray[Any]) -> bool:
    """Other bytes, read as float32, have exponents from all over its range. Real values keep to a part of it."""
    sizes = np.abs(values[:_START_BYTES])
    vast, tiny = np.count_nonzero(sizes > 1e12), np.count_nonzero((sizes > 0) & (sizes < 1e-12))
    return bool(min(vast, tiny) > len(sizes) / 25)


def _shape(spec: InputSpec, fitter: Fitter, where: str) -> list[int]:
    """Of one row, in the order that the bytes have. An open size is -1."""
    if spec.shape is None or spec.kind != "tensor" or spec.dtype == object:
        raise CalibError(f"{where} is read as raw bytes, which cannot fill the input {describe(spec)}")
    shape = [dim if isinstance(dim, int) else -1 for dim in spec.shape]
    if spec.name in fitter.batched and (len(shape) > 1 or shape[0] != -1):
        shape[0] = 1
    given, layout = fitter.options.layout, pixels.model_layout(spec)
    if given and len(shape) > 3 and layout not in (None, given):
        first, middle, last = shape[-3:]
        shape[-3:] = (middle, last, first) if given == "nhwc" else (last, first, middle)
    return shape
