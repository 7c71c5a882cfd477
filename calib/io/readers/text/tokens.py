"""Turn text into the integer inputs of a language model."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from calib.core.conform import conform, describe, is_float
from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError, needs_extra
from calib.io.readers import files, limits
from calib.io.readers.fitting import Fitter

_ROLES = {
    None: r"decoder_|past|label|global|pixel|cache",
    "mask": r"mask",
    "types": r"type|segment",
    "positions": r"position|^pos(_ids)?$",
    "ids": r"ids|token",
}
_POSITIONS_AFTER_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet")
"""The models whose first position is one past the padding's id."""


def role(name: str) -> str | None:
    """What an input's name says that it takes: "ids", "mask", "types" or "positions"."""
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, name.lower())), None)


def is_past(dim: int | str | None) -> bool:
    """Whether an axis is the length of a key/value cache alone."""
    return isinstance(dim, str) and "past" in dim.lower() and dim.isidentifier()


class Encoder:
    """Reads a tokenizer and the settings beside it once, then encodes on any thread."""

    def __init__(self, path: Path, fitter: Fitter) -> None:
        with needs_extra("text"):
            from tokenizers import Tokenizer
        path = path / "tokenizer.json" if path.is_dir() else path
        if not path.exists():
            raise CalibError(f"there is no file {path}: --tokenizer takes a tokenizer.json on this machine")
        beside = [path.with_name(name) for name in ("config.json", "tokenizer_config.json")]
        self.files = [path, *(file for file in beside if file.exists())]
        definition, *others = map(files.config, self.files)
        settings = {key: value for other in others for key, value in other.items() if value is not None}
        self._specs, self._roles = fitter.specs, _roles(fitter)
        ids = next(spec for spec in fitter.model_specs if self._roles.get(spec.name) == "ids")
        self._rank = len(ids.shape or range(2))
        self._fixed = ids.shape[-1] if ids.shape and isinstance(ids.shape[-1], int) else None
        with files.reading(path, "a tokenizer.json"):
            shifted = settings.get("model_type") in _POSITIONS_AFTER_PADDING
            self._first = int(settings.get("pad_token_id", 1)) + 1 if shifted else 0
            self._longest = self._limit(fitter.options.max_length, ids, definition, settings)
            # Files often keep the padding and truncation of whoever saved them.
            rule = {"max_length": self._longest, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
            tokenizer = Tokenizer.from_str(
                json.dumps(definition | {"padding": None, "truncation": self._longest and rule})
            )
            # transformers keeps tokenizers below 1.0, where there is no such step.
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
            self._compiled = self._tokenizer is not tokenizer
            padding = self._padding_id(definition, settings)
        self.fill = {name: padding if role == "ids" else 0 for name, role in self._roles.items() if role != "past"}
        """What pads each input."""

    def load(self, texts: tuple[str, ...], where: str) -> Feed:
        """One text, or a pair, as a batch of one."""
        with files.reading(where, "text that this tokenizer takes"):
            encode = self._tokenizer.encode
            encoded = encode(texts) if self._compiled and len(texts) > 1 else encode(*texts)
        count = len(encoded.ids)
        if not count:
            raise CalibError(f"{where} gives no tokens")
        if count > (self._longest or limits.TOKENS):
            if self._longest:
                raise CalibError(f"{where}: a length of {self._longest} has no room for the tokenizer's special tokens")
            limit = f"the limit of {limits.TOKENS:,}"
            raise CalibError(f"{where} has {count:,} tokens, which is past {limit}: give the model's --max-length")
        length = self._fixed or count
        rows = {"ids": encoded.ids, "types": encoded.type_ids, "mask": [1] * count}
        rows["positions"] = range(self._first, self._first + length)
        values = {}
        for spec in self._specs:
            if (role := self._roles.get(spec.name)) == "past":
                sizes = [dim if isinstance(dim, int) else int(not is_past(dim)) for dim in spec.shape or ()]
                values[spec.name] = np.zeros(sizes, spec.dtype)
            elif role:
                row = np.full(length, self.fill[spec.name], np.int64)
                row[: len(rows[role])] = rows[role]
                values[spec.name] = row[None] if self._rank > 1 else row
        return conform(values, self._specs, where)

    def _limit(self, asked: int | None, ids: InputSpec, definition: Any, settings: dict[str, Any]) -> int | None:
        if asked and asked > (self._fixed or asked):
            raise CalibError(f"--max-length is {asked}, but the model fixes its length: {describe(ids)}")
        table = settings.get("max_position_embeddings", settings.get("n_positions"))
        stated = [table and int(table) - self._first, settings.get("model_max_length")]
        if ids.positions:
            # RoBERTa's and BART's tables have two rows that are no positions, as in 514 and 1,026.
            stated.append(ids.positions - 2 * (ids.positions % 64 == 2 and ids.positions > 2))
        # transformers writes 1e30 for no limit.
        known = [int(float(each)) for each in stated if each and 0 < float(each) < 1e9]
        saved = (definition.get("truncation") or {}).get("max_length")
        return asked or self._fixed or min(known, default=saved)

    def _padding_id(self, definition: Any, settings: dict[str, Any]) -> int:
        named = [settings.get("pad_token"), (definition.get("padding") or {}).get("pad_token"), "[PAD]", "<pad>"]
        named += [settings.get("eos_token"), "<|endoftext|>"]
        texts = (token["content"] if isinstance(token, dict) else token for token in named if token)
        return next((found for text in texts if (found := self._tokenizer.token_to_id(text)) is not None), 0)


def _roles(fitter: Fitter) -> dict[str, str]:
    """By input. A cache that is not carried is "past", and stays empty."""
    renamed = {new: old for old, new in (fitter.options.rename or {}).items()}
    found = {spec.name: each for spec in fitter.required if (each := role(renamed.get(spec.name, spec.name)))}
    for spec in fitter.required:
        if is_float(spec.dtype) and any(map(is_past, spec.shape or ())):
            found[spec.name] = "past"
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
