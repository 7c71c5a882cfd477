"""Text samples of 128 tokens. Each function returns one feed with a batch of one."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from corpus import Pool, texts
from numpy.typing import NDArray

LENGTH = 128
MASKED = ("input_ids", "attention_mask")


def padded(repo: str, inputs: Sequence[str], rng: np.random.Generator, pool: Pool) -> dict[str, NDArray[np.int64]]:
    """One text for an encoder, truncated or padded."""
    choices = texts(pool)
    text = choices[rng.integers(len(choices))]
    encoded = tokenizer(repo)(text, padding="max_length", truncation=True, max_length=LENGTH)
    return {name: np.array([encoded[name]], np.int64) for name in inputs}


def packed(repo: str, rng: np.random.Generator, pool: Pool) -> dict[str, NDArray[np.int64]]:
    """Texts on consecutive lines for a language model, with no padding, so that every position has a target."""
    choices = texts(pool)
    ids: list[int] = []
    while len(ids) < LENGTH:
        ids += tokenizer(repo)(choices[rng.integers(len(choices))] + "\n")["input_ids"]
    return unpadded(ids[:LENGTH])


def unpadded(ids: Sequence[int]) -> dict[str, NDArray[np.int64]]:
    """The feed for some tokens, all of which are attended to."""
    return {"input_ids": np.array([ids], np.int64), "attention_mask": np.ones((1, len(ids)), np.int64)}


@cache
def tokenizer(repo: str) -> Any:
    """The tokenizer of a model on the hub."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(repo)
