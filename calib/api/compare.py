"""`calib.compare`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from calib.api import opening
from calib.api.data import open_dataset
from calib.api.opening import PathLike
from calib.core.wiring import Wiring
from calib.exec.run.runtime import Provider
from calib.quant import compare as comparison


def compare(
    model: PathLike,
    quantized: PathLike,
    data: Any = None,
    *,
    carry: Mapping[str, str] | None = None,
    set: Mapping[str, Any] | None = None,
    providers: Sequence[Provider] | None = None,
    custom_ops: Sequence[PathLike] = (),
    memory: int | str | None = None,
    progress: Callable[[int, int | None], None] | None = None,
    **data_options: Any,
) -> comparison.Comparison:
    """Measure a quantized model against its float form: each output's error, size, latency, and where error arises.

    `data` and the keywords are those of `calib.record`.
    """
    settings = opening.settings(False, memory, providers, custom_ops, carry, set)
    reference = comparison.Side(Wiring([Path(model)]), settings)
    candidate = comparison.Side(Wiring([Path(quantized)]), replace(settings, carry={}, fixed={}))
    dataset = open_dataset(data, reference.executor.inputs, **data_options)
    return comparison.compare(reference, candidate, dataset, progress)
