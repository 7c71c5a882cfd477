"""Text samples of 128 tokens. Each function returns one feed with a batch of one."""

from functools import cache
from typing import Any

import numpy as np
from corpus import Pool, texts
from numpy.typing import NDArray

LENGTH = 128


def padded(repo: str, rng: np.random.Generator, pool: Pool) -> dict[str, NDArray[np.int64]]:
    """One text for a BERT-style encoder, truncated or padded, with its mask and token types."""
    choices = texts(pool)
    text = choices[rng.integers(len(choices))]
    encoded = _tokenizer(repo)(text, padding="max_length", truncation=True, max_length=LENGTH)
    return {name: np.array([encoded[name]], np.int64) for name in ("input_ids", "attention_mask", "token_type_ids")}


def packed(repo: str, rng: np.random.Generator, pool: Pool) -> dict[str, NDArray[np.int64]]:
    """Texts on consecutive lines for a language model, with no padding, so that every position has a target."""
    choices = texts(pool)
    ids: list[int] = []
    while len(ids) < LENGTH:
        ids += _tokenizer(repo)(choices[rng.integers(len(choices))] + "\n")["input_ids"]
    return {"input_ids": np.array([ids[:LENGTH]], np.int64), "attention_mask": np.ones((1, LENGTH), np.int64)}


@cache
def _tokenizer(repo: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(repo)
