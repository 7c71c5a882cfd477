"""The user's choices, checked."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from calib.core import encoding
from calib.core.encoding import ACTIVATION_TYPES
from calib.core.errors import CalibError
from calib.core.ranges import Grid, Range, methods
from calib.quant import targets
from calib.quant.targets.target import Target

FORMS = (*ACTIVATION_TYPES, "dynamic", "float")
"""What an activation can be told to be."""
OPTIONAL = ("smoothing", "range_search", "dynamic_scaling", "precision", "bias_correction", "gptq")
"""The passes that can be skipped."""

Override = str | Range


@dataclass(frozen=True)
class Config:
    """Its fields are the keywords of `calib.quantize`."""

    target: Target
    activations: str | None
    """One of `FORMS`, or None to let the target decide for each layer."""
    symmetric: bool
    method: str | None
    parameters: Mapping[str, Any]
    """Of the range method."""
    include: Sequence[str]
    exclude: Sequence[str]
    overrides: Mapping[str, Override]
    skip: frozenset[str]

    @property
    def dtype(self) -> str:
        """Of the activations that are rounded, unless one is given its own."""
        return self.activations if self.activations in ACTIVATION_TYPES else self.target.activations

    def grid(self, dtype: str | None = None) -> Grid:
        """The levels of an activation."""
        return encoding.grid(dtype or self.dtype, self.symmetric)

    @property
    def opset(self) -> int:
        """The first that can say all this."""
        if any(form in ("int16", "uint16") for form in (self.dtype, *self.overrides.values())):
            return 21
        return 7 if self.activations == "float" and self.target.folds_casts and not self.overrides else 13

    def as_json(self) -> dict[str, Any]:
        """For the model's metadata."""
        overrides = {
            pattern: list(each) if isinstance(each, tuple) else each for pattern, each in self.overrides.items()
        }
        formats = {"target": self.target.name, "activations": self.activations, "symmetric": self.symmetric}
        layers = {"include": list(self.include), "exclude": list(self.exclude), "overrides": overrides}
        return {**formats, "method": self.method, **self.parameters, **layers, "skip": sorted(self.skip)}


def configure(
    target: str = "cpu",
    activations: str | None = None,
    *,
    symmetric: bool | None = None,
    method: str | None = None,
    percentile: float | tuple[float, float] | None = None,
    include: Sequence[str] | str = (),
    exclude: Sequence[str] | str = (),
    overrides: Mapping[str, Any] | None = None,
    skip: Collection[str] | str = (),
) -> Config:
    """Refuse what is unknown, and what the target cannot take."""
    chosen = targets.look_up(target)
    if activations not in (None, *FORMS):
        raise CalibError(f"activations cannot be {activations!r}; choose from {', '.join(FORMS)}")
    activations = activations or ("int8" if symmetric else None)
    checked = {pattern: _override(pattern, value) for pattern, value in (overrides or {}).items()}
    wanted = {form for form in (activations, *checked.values()) if form in ACTIVATION_TYPES}
    if not wanted.issubset(chosen.types) or (symmetric is False and chosen.always_symmetric):
        takes = "symmetric " * chosen.always_symmetric + " or ".join(chosen.types)
        raise CalibError(f"{chosen.title} takes only {takes} activations: drop that option, or choose another --target")
    method = method or (None if percentile is None else "percentile")
    parameters = {} if percentile is None else {"percentile": percentile}
    methods.arguments(method or "minmax", parameters)
    include, exclude, skipped = ([each] if isinstance(each, str) else list(each) for each in (include, exclude, skip))
    for name in skipped:
        if name not in OPTIONAL:
            raise CalibError(f"there is no pass {name!r} to skip; choose from {', '.join(OPTIONAL)}")
    symmetric = chosen.symmetric if symmetric is None else symmetric
    return Config(chosen, activations, symmetric, method, parameters, include, exclude, checked, frozenset(skipped))


def _override(pattern: str, value: Any) -> Override:
    if isinstance(value, str) and value in FORMS:
        return value
    try:
        low, high = map(float, value.split(",") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise CalibError(f"the override {pattern!r} takes {', '.join(FORMS)}, or a range as LOW,HIGH; not {value!r}")
    return low, high
