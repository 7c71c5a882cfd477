"""The user's choices, checked."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from calib.core import encoding
from calib.core.encoding import ACTIVATION_TYPES
from calib.core.errors import CalibError
from calib.core.ranges import Grid, Range, methods
from calib.quant import targets
from calib.quant.prepare import fixed_shapes
from calib.quant.prepare.fixed_shapes import Sizes
from calib.quant.targets.target import Target

FORMS = (*ACTIVATION_TYPES, "dynamic", "float")
"""What an activation can be told to be."""
OPTIONAL: tuple[str, ...] = ("smoothing", "range_search", "dynamic_scaling", "precision", "bias_correction", "gptq")
OPTIONAL += ("error_diffusion", "channel_scaling", "scale_search", "tying")
"""The passes that can be skipped."""
BLOCK_SIZE = 32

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
    block_size: int | None = None
    """Of 4-bit weights. None if weights have 8 bits."""

    shapes: Sizes = field(default_factory=dict)
    integer_io: bool = False
    per_tensor: bool = False
    """Whether a layer's weights have one scale, and not one for each output channel."""

    @property
    def mixed(self) -> bool:
        """Whether calib chooses between 8 and 16 bits for each tensor."""
        return bool(self.target.wide) and self.activations is None

    @property
    def takes_seams(self) -> bool:
        """Whether smoothing may add a Mul. In 8 bits, its far side would be rounded as coarsely as before."""
        return not self.target.all_integer or self.mixed or self.dtype == self.target.wide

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
        if self.target.opset:
            return self.target.opset
        if any(form in ("int16", "uint16") for form in (self.dtype, *self.overrides.values())):
            return 21
        return (
            7
            if self.activations == "float" and not self.block_size and self.target.folds_casts and not self.overrides
            else 13
        )

    def as_json(self) -> dict[str, Any]:
        """For the model's metadata."""
        overrides = {
            pattern: list(each) if isinstance(each, tuple) else each for pattern, each in self.overrides.items()
        }
        formats: dict[str, Any] = {
            "target": self.target.name,
            "activations": self.activations,
            "symmetric": self.symmetric,
        }
        formats |= {"weights": "int4" if self.block_size else "int8", "block_size": self.block_size}
        formats |= {"shape": {name: list(sizes) for name, sizes in self.shapes.items()}}
        formats |= {"integer_io": self.integer_io, "per_tensor": self.per_tensor}
        layers = {"include": list(self.include), "exclude": list(self.exclude), "overrides": overrides}
        return {**formats, "method": self.method, **self.parameters, **layers, "skip": sorted(self.skip)}


def configure(
    target: str = "cpu",
    activations: str | None = None,
    *,
    weights: str = "int8",
    block_size: int | None = None,
    shape: Mapping[str, Any] | None = None,
    integer_io: bool = False,
    per_tensor: bool = False,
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
    if method and chosen.speeds and weights == "int8":  # The cost model might leave no range for the method to choose.
        activations = activations or chosen.activations
    parameters = {} if percentile is None else {"percentile": percentile}
    methods.arguments(method or "minmax", parameters)
    include, exclude, skipped = ([each] if isinstance(each, str) else list(each) for each in (include, exclude, skip))
    for name in skipped:
        if name not in OPTIONAL:
            raise CalibError(f"there is no pass {name!r} to skip; choose from {', '.join(OPTIONAL)}")
    symmetric = chosen.symmetric if symmetric is None else symmetric
    config = Config(chosen, activations, symmetric, method, parameters, include, exclude, checked, frozenset(skipped))
    config = replace(config, shapes=fixed_shapes.parse(shape), integer_io=integer_io, per_tensor=per_tensor)
    _check_integers(config)
    return replace(config, block_size=_block_size(config, weights, block_size))


def _check_integers(config: Config) -> None:
    target = config.target
    if target.all_integer and (
        config.activations == "float" or "dynamic" in (config.activations, *config.overrides.values())
    ):
        raise CalibError(f"{target.title} needs fixed scales: drop that option, or choose another --target")
    if target.all_integer and config.symmetric:
        raise CalibError(f"{target.title} takes no symmetric activations: drop that option, or choose another --target")
    for flag, given in (("--integer-io", config.integer_io), ("--per-tensor", config.per_tensor)):
        if given and not target.all_integer:
            raise CalibError(f"{flag} is for a target on which every operator runs in integers: --target qnn or npu")


def _block_size(config: Config, weights: str, size: int | None) -> int | None:
    if weights not in ("int8", "int4"):
        raise CalibError(f"weights cannot be {weights!r}; choose from int8, int4")
    if weights == "int8":
        if size is not None:
            raise CalibError("--block-size has no bearing without --weights int4")
        return None
    title, sizes = config.target.title, config.target.block_sizes
    if not sizes:
        raise CalibError(f"{title} takes no 4-bit weights: drop that option, or choose another --target")
    if config.activations in ACTIVATION_TYPES:
        raise CalibError(f"4-bit weights go with dynamic or float activations, not {config.activations}")
    if size not in (None, *sizes):
        raise CalibError(f"--block-size cannot be {size}; choose from {', '.join(map(str, sizes))}")
    return int(size or BLOCK_SIZE)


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
