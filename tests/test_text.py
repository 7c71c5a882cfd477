"""Text, through a tokenizer small enough to follow by eye."""

import json

import numpy as np
import pytest
from feeds import F, refused, same, samples, spec

from calib.io.readers import limits

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "the", "café", "is", "open"]
TEXTS = ["the café is open", "open", "is the café"]
IDS = [[1, 4, 5, 6, 7, 2], [1, 7, 2], [1, 6, 4, 5, 2]]
ONLY_IDS = [spec("x", np.int64, "N", "T")]


def bert(*shape):
    return [spec(name, np.int32, *shape) for name in ("input_ids", "attention_mask", "token_type_ids", "position_ids")]


def ids(data, specs=ONLY_IDS, **options):
    return [row for feed in samples(data, specs, **options) for row in feed[specs[0].name].tolist()]


@pytest.fixture
def tokenizer(tmp_path):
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
    (tmp_path / "model").mkdir()
    (tmp_path / "model/tokenizer.json").write_text(json.dumps(definition), "utf-8-sig")
    return tmp_path / "model/tokenizer.json"


@pytest.fixture
def write(tmp_path):
    def write(name, lines):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(("\ufeff" + "\r\n \r\n".join(lines)).encode())
        return tmp_path / name

    return write


def test_gives_the_samples_of_npy(tokenizer, write, tmp_path):
    np.save(tmp_path / "x.npy", [row + [3] * (6 - len(row)) for row in IDS])
    specs = [spec("x", np.int64, 1, 6)]
    records = [{"id": str(at), "text": text, "turns": [{"say": text}]} for at, text in enumerate(["", *TEXTS])]
    for at, text in enumerate(TEXTS):
        write(f"texts/{at + 9}.txt", [text])
    for data, options in [
        (write("A.TXT", TEXTS), {}),
        (write("a.jsonl", map(json.dumps, records)), {}),
        (tmp_path / "a.jsonl", {"field": "turns.0.say"}),
        (write("b.jsonl", (json.dumps({"n": 1, "body": text}) for text in TEXTS)), {}),
        (write("c.jsonl", map(json.dumps, TEXTS)), {}),
        (write("d.json", json.dumps(records, indent=1).splitlines()), {}),
        (tmp_path / "texts", {}),
        (TEXTS, {}),
    ]:
        for order in ({}, {"shuffle": True, "limit": 2}):
            found = samples(data, specs, tokenizer=tokenizer.parent, **options, **order)
            same(found, samples(tmp_path / "x.npy", specs, **order))


def test_pads_only_where_it_must(tokenizer):
    assert ids(TEXTS, tokenizer=tokenizer) == IDS
    assert ids(TEXTS, tokenizer=tokenizer, batch_size=2) == [IDS[0], [1, 7, 2, 3, 3, 3], IDS[2]]
    (feed,) = samples(TEXTS[:2], bert(2, 5), tokenizer=tokenizer)
    assert {name: array.tolist() for name, array in feed.items()} == {
        "input_ids": [[1, 4, 5, 6, 2], [1, 7, 2, 3, 3]],
        "attention_mask": [[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]],
        "token_type_ids": [[0] * 5] * 2,
        "position_ids": [[0, 1, 2, 3, 4]] * 2,
    }


def test_pairs(tokenizer, write):
    data = write("a.jsonl", ['{"q": "is", "a": "the café"}'])
    (feed,) = samples(data, bert("N", "T"), tokenizer=tokenizer, field="q,a")
    assert feed["input_ids"].tolist() == [[1, 6, 2, 4, 5, 2]]
    assert feed["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1]]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("tokenizer_config.json", {"model_max_length": 4}),
        ("config.json", {"max_position_embeddings": 4, "model_max_length": 1e30}),
        ("config.json", {"max_position_embeddings": 6, "model_type": "roberta", "pad_token_id": 1}),
        ("config.json", {"n_positions": 4}),
    ],
)
def test_truncates_to_the_limit_beside_the_tokenizer(name, settings, tokenizer):
    tokenizer.with_name(name).write_text(json.dumps(settings))
    assert ids(TEXTS[:2], tokenizer=tokenizer) == [[1, 4, 5, 2], [1, 7, 2]]
    assert ids(TEXTS[:1], tokenizer=tokenizer, max_length=3) == [[1, 4, 2]]


@pytest.mark.parametrize(("table", "longest"), [(512, 512), (514, 512), (77, 77)])
def test_truncates_to_the_table_of_positions(table, longest, tokenizer):
    assert len(ids(["the " * 600], [ONLY_IDS[0]._replace(positions=table)], tokenizer=tokenizer)[0]) == longest


def test_other_inputs(tokenizer, write):
    past = spec("past_key_values.0.key", F, "N", 2, "past_sequence_length", 8)
    assert samples(TEXTS, [*bert("N", "T"), past], tokenizer=tokenizer)[0][past.name].shape == (1, 2, 0, 8)
    odd = [*ONLY_IDS, spec("y", F, "N", "T")]
    refused(TEXTS, odd, "'y'", "--set y=", "--rename", tokenizer=tokenizer)
    (feed,) = samples(["open"], odd, tokenizer=tokenizer, rename={"attention_mask": "y"})
    assert (feed["x"].tolist(), feed["y"].tolist()) == ([IDS[1]], [[1, 1, 1]])
    assert ids(write("a.txt", TEXTS), [spec("sentence", object, "N")]) == TEXTS


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (['{"a": "x", "b": "y"}'], ("line 1", "'a', 'b'", "--field")),
        (['{"id": "7", "turns": [{"say": "x"}]}'], ("'id', 'turns'", "--field")),
        (['{"id": "7", "body": null}'], ("'id', 'body'", "--field")),
        (['{"text": "x"}', '{"txt": "y"}'], ("line 3", "'text'", "'txt'")),
        (['{"text": "x"}', '{"text": null}'], ("line 3", "null")),
        (['{"text": "x"}', '{"text": "y'], ("line 3", "cut off")),
        (['{"text": "\\ud800"}'], ("line 1",)),
        (["[" * 200_000], ("limit",)),
        ([json.dumps("the " * limits.TOKENS)], ("line 1", "--max-length")),
        ([], ("no samples",)),
    ],
)
def test_bad_lines(lines, said, tokenizer, write):
    refused(write("a.jsonl", lines), ONLY_IDS, "a.jsonl", *said, tokenizer=tokenizer)


def test_bad_arguments(tokenizer, write):
    data = write("a.txt", TEXTS)
    refused(data, ONLY_IDS, "--tokenizer")
    refused({"text": TEXTS}, ONLY_IDS, "one column", tokenizer=tokenizer)
    refused(data, ONLY_IDS, "special tokens", tokenizer=tokenizer, max_length=1)
    refused(data, ONLY_IDS, "no file", tokenizer="bert-base-uncased")
    refused(data, ONLY_IDS, "--field", tokenizer=tokenizer, field="text")
    refused(data, bert(1, 4), "--max-length", tokenizer=tokenizer, max_length=5)
    refused(data, ONLY_IDS, "other.json", "tokenizer.json", tokenizer=write("other.json", ['{"a": 1}']))
    data.write_bytes("café".encode("cp1252"))
    refused(data, ONLY_IDS, "a.txt", "UTF-8", tokenizer=tokenizer)
