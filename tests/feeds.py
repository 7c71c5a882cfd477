"""What the tests of the readers share."""

import json

import numpy as np
import pytest

from calib import CalibError
from calib.api.data import open_dataset
from calib.core.dataset import InputSpec

F = np.float32
WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "the", "café", "is", "open"]


def spec(name, dtype, *shape):
    return InputSpec(name, np.dtype(dtype), shape)


def samples(data, specs, **options):
    return [sample.load() for sample in open_dataset(data, specs, **options).samples]


def same(found, expected):
    assert [sorted(feed) for feed in found] == [sorted(feed) for feed in expected]
    for feed, wanted in zip(found, expected, strict=True):
        for name, array in feed.items():
            assert array.flags.c_contiguous
            np.testing.assert_array_equal(array, wanted[name], strict=True)


def refused(data, specs, *said, **options):
    with pytest.raises(CalibError) as caught:
        samples(data, specs, **options)
    for words in said:
        assert words in str(caught.value)


def save_tokenizer(folder, **changes):
    """A tokenizer that is small enough to follow by eye."""
    definition = {
        "version": "1.0",
        "truncation": None,
        "padding": {
            "strategy": {"Fixed": 9},
            "direction": "Right",
            "pad_id": 3,
            "pad_type_id": 0,
            "pad_token": "[PAD]",
        },
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 2], "cls": ["[CLS]", 1]},
        "decoder": None,
        "model": {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(WORDS)}, "unk_token": "[UNK]"},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(definition | changes), "utf-8-sig")
    return folder / "tokenizer.json"
