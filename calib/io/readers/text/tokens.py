"""Turn text into the integer inputs of a language model."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from calib.core.conform import conform, describe
from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError, needs_extra
from calib.io.readers import files, limits
from calib.io.readers.fitting import Fitter
from calib.io.readers.text import chat, roles, windows, wordpiece
from calib.io.readers.text.passages import Content

_SETTINGS = ("config.json", "genai_config.json", "special_tokens_map.json", "tokenizer_config.json")
_POSITIONS_AFTER_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet")
"""The models whose first position is one past the padding's id."""


def tokenizer_in(folder: Path) -> Path | None:
    """The tokenizer's file in a model's folder, if there is one."""
    return next((folder / name for name in ("tokenizer.json", "vocab.txt") if (folder / name).is_file()), None)


def tokenizer_file(path: Path) -> Path:
    """The file that --tokenizer means."""
    path = (tokenizer_in(path) or path / "tokenizer.json") if path.is_dir() else path
    if not path.exists():
        raise CalibError(f"there is no file {path}: --tokenizer takes a tokenizer.json or a vocab.txt on this machine")
    return path


def tokenizer_hash(path: Path) -> str:
    """Recognizes a tokenizer's file wherever it has been copied to."""
    return xxhash.xxh3_64_hexdigest(files.content(path, limits.JSON_BYTES))


def settings_hash(folder: Path) -> str | None:
    """Tells apart the folders of models that share a tokenizer, but not their classes or their chat template."""
    paths = [folder / name for name in (*_SETTINGS, *chat.FILES) if (folder / name).is_file()]
    contents = (files.content(path, limits.JSON_BYTES) for path in paths)
    return xxhash.xxh3_64_hexdigest(b"".join(contents)) if paths else None


def model_settings(folder: Path) -> tuple[dict[str, Any], list[Path]]:
    """What Hugging Face's and onnxruntime-genai's files in a folder say of a model, and which files those are."""
    paths = [folder / name for name in _SETTINGS if (folder / name).exists()]
    settings: dict[str, Any] = {}
    for path in paths:
        config = files.config(path)
        if path.name == "genai_config.json":
            with files.reading(path, "onnxruntime-genai's settings"):
                config = {"max_position_embeddings": config["model"].get("context_length")}
        settings |= {key: value for key, value in config.items() if value is not None}
    return settings, paths


def stated_limit(settings: dict[str, Any], first_position: int = 0) -> int | None:
    """The most tokens that a model's settings allow."""
    table = settings.get("max_position_embeddings", settings.get("n_positions"))
    stated = [table and int(table) - first_position, settings.get("model_max_length")]
    # transformers writes 1e30 for no limit.
    return min((int(float(each)) for each in stated if each and 0 < float(each) < 1e9), default=None)


class TextEncoder:
    """Reads a tokenizer and the settings beside it once, then encodes on any thread."""

    def __init__(self, path: Path, fitter: Fitter) -> None:
        with needs_extra("text"):
            from tokenizers import Tokenizer
        path = tokenizer_file(path)
        settings, beside = model_settings(path.parent)
        definition = wordpiece.definition(path, settings) if files.suffix(path) == ".txt" else files.config(path)
        self._chat = chat.ChatTemplate(path.parent, settings)
        self.files = [path, *beside, *self._chat.files]
        self._specs, self._roles = fitter.specs, roles.by_input(fitter)
        ids = next(spec for spec in fitter.model_specs if self._roles.get(spec.name) == "ids")
        self._rank = len(ids.shape or range(2))
        self._fixed = ids.shape[-1] if ids.shape and isinstance(ids.shape[-1], int) else None
        with files.reading(path, "a tokenizer.json"):
            shifted = settings.get("model_type") in _POSITIONS_AFTER_PADDING
            self._first = int(settings.get("pad_token_id", 1)) + 1 if shifted else 0
            self._longest = self._limit(fitter.options.max_length, ids, definition, settings)
            self._window = self._window_size(fitter.options.window, fitter.options.max_length)
            # Files often keep the padding and truncation of whoever saved them.
            rule = {"max_length": self._longest, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
            truncation = rule if self._longest and not self._window else None
            tokenizer = Tokenizer.from_str(json.dumps(definition | {"padding": None, "truncation": truncation}))
            # transformers keeps tokenizers below 1.0, where there is no such step.
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
            self._compiled = self._tokenizer is not tokenizer
            padding = self._padding_id(definition, settings)
        self.fill = {name: padding if role == "ids" else 0 for name, role in self._roles.items() if role != "zero"}
        """What pads each input."""
        self.resolved = {
            "tokenizer": path.name,
            "tokenizer_hash": tokenizer_hash(path),
            "settings_hash": settings_hash(path.parent),
            "max_length": self._longest,
        }
        """What a dump keeps in place of the tokenizer's path."""

    def load(self, content: Content, where: str) -> Feed:
        """One text, a pair or a chat, as a batch of one."""
        with files.reading(where, "text that this tokenizer takes"):
            encode = self._tokenizer.encode
            if isinstance(content, list):
                encoded = encode(self._chat.render(content, where), add_special_tokens=False)
            else:
                # Half of a surrogate pair fails here. Early versions of tokenizers would replace it in silence.
                "".join(content).encode()
                encoded = encode(content) if self._compiled and len(content) > 1 else encode(*content)
        count = len(encoded.ids)
        if not count:
            raise CalibError(f"{where} gives no tokens")
        if count > (self._longest or limits.TOKENS):
            if self._longest:
                raise CalibError(f"{where}: a length of {self._longest} has no room for the tokenizer's special tokens")
            limit = f"the limit of {limits.TOKENS:,}"
            raise CalibError(f"{where} has {count:,} tokens, which is past {limit}: give the model's --max-length")
        return self.feed(encoded.ids, encoded.type_ids, where)

    def windows(self, pieces: Iterable[str], where: str) -> Iterator[list[int]]:
        """The ids of each window of a text. Each has the special tokens that a whole text gets, such as a first <s>."""

        def encode(text: str) -> list[int]:
            with files.reading(where, "text that this tokenizer takes"):
                return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

        assert self._window
        bare, framed = encode("a"), list(self._tokenizer.encode("a").ids)
        start = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), 0)
        before, after = framed[:start], framed[start + len(bare) :]
        if (room := self._window - len(before) - len(after)) < 1:
            raise CalibError(f"a --window of {self._window} has no room for the tokenizer's special tokens")
        return (before + ids + after for ids in windows.cut(pieces, encode, room))

    def feed(self, ids: Sequence[int], types: Sequence[int], where: str) -> Feed:
        """Every input for some tokens, as a batch of one."""
        length = self._fixed or len(ids)
        positions = range(self._first, self._first + length)
        rows = {"ids": ids, "types": types, "mask": [1] * len(ids), "positions": positions}
        values = {}
        for spec in self._specs:
            if (role := self._roles.get(spec.name)) == "zero":
                sizes = [dim if isinstance(dim, int) else int(not roles.is_past(dim)) for dim in spec.shape or ()]
                values[spec.name] = np.zeros(sizes, spec.dtype)
            elif role:
                row = np.full(length, self.fill[spec.name], np.int64)
                row[: len(rows[role])] = rows[role]
                values[spec.name] = row[None] if len(spec.shape or range(self._rank)) > 1 else row
        return conform(values, self._specs, where)

    def _limit(self, asked: int | None, ids: InputSpec, definition: Any, settings: dict[str, Any]) -> int | None:
        if asked and asked > (self._fixed or asked):
            raise CalibError(f"--max-length is {asked}, but the model fixes its length: {describe(ids)}")
        stated = [stated_limit(settings, self._first)]
        if ids.positions:
            # RoBERTa's and BART's tables have two rows that are no positions, as in 514 and 1,026.
            stated.append(ids.positions - 2 * (ids.positions % 64 == 2 and ids.positions > 2))
        saved = (definition.get("truncation") or {}).get("max_length")
        return asked or self._fixed or min(filter(None, stated), default=saved)

    def _window_size(self, window: int | None, max_length: int | None) -> int | None:
        if window and max_length:
            return min(window, max_length)
        if window and window > (self._longest or window):
            raise CalibError(f"--window is {window:,}, but the model takes {self._longest:,} tokens at most")
        return window

    def _padding_id(self, definition: Any, settings: dict[str, Any]) -> int:
        named = [settings.get("pad_token"), (definition.get("padding") or {}).get("pad_token"), "[PAD]", "<pad>"]
        named += [settings.get("eos_token"), "<|endoftext|>"]
        texts = (token["content"] if isinstance(token, dict) else token for token in named if token)
        return next((found for text in texts if (found := self._tokenizer.token_to_id(text)) is not None), 0)
