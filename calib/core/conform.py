"""Make what the user supplied fit the model's inputs, or say why it does not."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError

Shape = tuple[int | str | None, ...]


def conform(item: Mapping[str, Any], specs: Sequence[InputSpec], where: str) -> Feed:
    """A feed of fresh arrays from one sample, whose other entries are ignored. `where` names the sample in errors."""
    feed = {}
    for spec in specs:
        if spec.name in item:
            feed[spec.name] = conform_value(item[spec.name], spec, where)
        elif spec.required:
            raise CalibError(f"{where} lacks the input {describe(spec)}; it holds {listing(list(item))}")
    return feed


def conform_value(value: Any, spec: InputSpec, where: str) -> Any:
    """A fresh, C-contiguous value for one input.

    The type changes only where no more than float rounding is lost, and the shape only by axes of size 1.
    """
    if spec.kind == "tensor" and value is not None:
        return _tensor(value, spec, where)
    if value is None and not spec.required:
        return None
    if spec.kind == "map" and isinstance(value, Mapping):
        return dict(value)
    if spec.kind == "sequence" and (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0):
        # A sequence of maps is the one kind whose elements are not tensors.
        return [dict(each) if isinstance(each, Mapping) else _tensor(each, spec, where) for each in value]
    came = "None" if value is None else f"a {type(value).__name__}"
    raise CalibError(f"{where}: input {spec.name!r} is {came}, but the model takes a {spec.kind}")


def as_array(value: Any, spec: InputSpec, where: str) -> NDArray[Any]:
    """View an array, nested lists or a PyTorch tensor as a NumPy array, perhaps without a copy."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    try:
        return np.asarray(value, object if spec.dtype == object else None)
    except (ValueError, TypeError) as error:
        raise CalibError(f"{where}: input {spec.name!r} is not an array: {error}") from error


def fits(shape: tuple[int, ...], wanted: Shape | None) -> bool:
    """Whether a shape has the rank and the fixed sizes that are wanted."""
    return wanted is None or (
        len(shape) == len(wanted)
        and all(size == dim or not isinstance(dim, int) for size, dim in zip(shape, wanted, strict=True))
    )


@lru_cache(1024)
def fitted_shape(shape: tuple[int, ...], wanted: Shape | None) -> tuple[int, ...] | None:
    """`shape` with the batch axis or the lone channel that it lacks; None if it cannot be made to fit."""
    candidates = [shape, (1, *shape)]
    if wanted == () and shape == (1,):
        candidates.append(())
    if wanted and shape[-1:] == (0,):  # Nested lists end at an axis of length 0, and cannot show the later ones.
        candidates.insert(1, (*shape, *(size for size in wanted[len(shape) :] if isinstance(size, int))))
    if wanted and len(wanted) > 2 and wanted[1] == 1:
        candidates += [(*shape[:1], 1, *shape[1:]), (1, 1, *shape)]
    if wanted and len(wanted) > 2 and wanted[-1] == 1:
        candidates += [(*shape, 1), (1, *shape, 1)]
    return next((candidate for candidate in candidates if fits(candidate, wanted)), None)


def channels_moved(array: NDArray[Any], wanted: Shape, layout: str) -> NDArray[Any] | None:
    """An array in `layout` turned to the other one, if it then fits."""
    if len(wanted) < 3 or array.ndim not in (len(wanted), len(wanted) - 1):
        return None
    first = 1 if array.ndim == len(wanted) > 3 else 0
    moved = np.moveaxis(array, -1, first) if layout == "nhwc" else np.moveaxis(array, first, -1)
    return moved if array.ndim > 2 and fitted_shape(moved.shape, wanted) else None


def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether a type is floating point, bfloat16 and the 8-bit ones included."""
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def describe(spec: InputSpec) -> str:
    """An input for a message, such as `'x' (float32 [batch, 3, 224, 224])`."""
    kind = "" if spec.kind == "tensor" else f"{spec.kind} of "
    shape = "" if spec.shape is None else f" {shape_text(spec.shape)}"
    return f"{spec.name!r} ({kind}{'string' if spec.dtype == object else spec.dtype}{shape})"


def shape_text(shape: Shape) -> str:
    """A shape for a message."""
    return f"[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"


def listing(names: Sequence[Any]) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - 12:,} more" if len(names) > 12 else ""
    return ", ".join(map(repr, names[:12])) + more or "nothing"


def _tensor(value: Any, spec: InputSpec, where: str) -> NDArray[Any]:
    array = value if type(value) is np.ndarray else as_array(value, spec, where)
    shape = fitted_shape(array.shape, spec.shape)
    if shape is None:
        raise _wrong_shape(array, spec, where)
    if spec.dtype.kind == "O":
        return _strings(array, spec, where).reshape(shape)
    fresh = array.copy() if array.dtype == spec.dtype else _cast(array, spec, where)
    return fresh if shape == fresh.shape else fresh.reshape(shape)


def _wrong_shape(array: NDArray[Any], spec: InputSpec, where: str) -> CalibError:
    if not array.ndim and array.dtype.kind in "OSU" and spec.dtype != object:
        return CalibError(f"{where}: input {spec.name!r} is a {type(array.item()).__name__}, not an array")
    wanted = spec.shape or ()
    message = f"{where}: input {spec.name!r} has shape {shape_text(array.shape)}"
    message += f", but the model takes {shape_text(wanted)}"
    for layout, side in (("nhwc", "last"), ("nchw", "first")):
        if channels_moved(array, wanted, layout) is not None:
            return CalibError(f"{message}. The data looks channels-{side}: give --layout {layout} to transpose it")
    if wanted and array.ndim and fits(array.shape[1:], wanted[1:]):
        message += f". A file of a folder or an item of an iterable is never split: give batches of {wanted[0]}"
    return CalibError(message)


def _strings(array: NDArray[Any], spec: InputSpec, where: str) -> NDArray[Any]:
    try:
        texts = [text if isinstance(text, str) else bytes.decode(text) for text in array.ravel().tolist()]
    except (TypeError, UnicodeDecodeError) as error:
        raise CalibError(f"{where}: input {spec.name!r} takes strings, but holds values that are not text") from error
    return np.array(texts, object)


def _cast(array: NDArray[Any], spec: InputSpec, where: str) -> NDArray[Any]:
    came, wanted = array.dtype, spec.dtype
    subject = f"{where}: input {spec.name!r} takes {wanted}, but holds"
    if not np.can_cast(came, np.complex128 if wanted.kind == "c" else np.longdouble):
        what = {"U": "text", "S": "text", "O": "Python objects"}.get(came.kind, came)
        raise CalibError(f"{subject} {what}")
    # Narrow integers are how pixels and sound are stored. Wide ones are counts, unless they are shaped as images.
    stored = came.kind in "iu" and (came.itemsize <= 2 or len(spec.shape or array.shape) > 2)
    if stored and is_float(wanted) and array.size and array.max() > 1:
        raise CalibError(
            f"{subject} integers ({came.name}, {array.min()} to {array.max()}), like pixels that are not normalized. "
            "Give the model's --scale, --mean and --std, such as --scale 1/255; --scale 1 keeps the values as they are"
        )
    with np.errstate(all="ignore"):
        cast = array.astype(wanted, order="C")
        if np.can_cast(came, wanted):
            return cast
        lost = np.isfinite(array) & ~np.isfinite(cast) if is_float(wanted) or wanted.kind == "c" else cast != array
    if lost.any():
        raise CalibError(
            f"{subject} the {came.name} value {array[lost].flat[0]}, which the cast would lose. "
            "Give --cast to round and clip such values"
        )
    return cast
