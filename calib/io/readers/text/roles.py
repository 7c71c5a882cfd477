"""Tell from the names of a language model's inputs what each of them takes."""

import re

from calib.core.conform import describe, is_float
from calib.core.errors import CalibError
from calib.io.readers.fitting import Fitter

_ROLES = [
    ("zero", r"^use_cache_branch$|logits_to_keep$"),
    ("positions", r"^cache_position$"),
    (None, r"decoder_|past|label|global|pixel|cache"),
    ("mask", r"mask"),
    ("types", r"type|segment"),
    ("positions", r"position|^pos(_ids)?$"),
    ("ids", r"ids|token"),
]
"""The first pattern that is found decides. A "zero" asks for no cache, or for the logits of every token."""


def role(name: str) -> str | None:
    """What an input's name says that it takes: "ids", "mask", "types", "positions" or "zero"."""
    return next((role for role, pattern in _ROLES if re.search(pattern, name.lower())), None)


def is_past(dim: int | str | None) -> bool:
    """Whether an axis is the length of a key/value cache alone."""
    return isinstance(dim, str) and "past" in dim.lower() and dim.isidentifier()


def by_input(fitter: Fitter) -> dict[str, str]:
    """The role of each input. A cache that the executor does not start itself is "zero", and stays empty."""
    renamed = {new: old for old, new in (fitter.options.rename or {}).items()}
    found = {spec.name: each for spec in fitter.required if (each := role(renamed.get(spec.name, spec.name)))}
    for spec in fitter.required:
        if is_float(spec.dtype) and any(map(is_past, spec.shape or ())):
            found[spec.name] = "zero"
    left = [spec for spec in fitter.required if spec.name not in found]
    if "ids" not in found.values() and len(left) == 1 and left[0].dtype.kind in "iu":
        found[left.pop().name] = "ids"
    count = list(found.values()).count("ids")
    if left or count != 1:
        spec = (left or [each for each in fitter.required if found[each.name] == "ids"] or fitter.required)[-1]
        raise CalibError(
            f"text does not tell what the input {describe(spec)} takes. Fix it with --set {spec.name}=VALUE, or name "
            f"its part with --rename PART={spec.name}: input_ids, attention_mask, token_type_ids or position_ids"
        )
    return found
