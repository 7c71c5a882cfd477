"""Text, through a tokenizer small enough to follow by eye."""

import gzip
import json

import numpy as np
import pytest
from feeds import F, refused, same, samples, save_tokenizer, spec

from calib.api.data import folder_options, open_dataset
from calib.io.readers import limits
from calib.io.readers.text import windows

TEXTS = ["the café is open", "open", "is the café"]
IDS = [[1, 4, 5, 6, 7, 2], [1, 7, 2], [1, 6, 4, 5, 2]]
ONLY_IDS = [spec("x", np.int64, "N", "T")]


def bert(*shape):
    return [spec(name, np.int32, *shape) for name in ("input_ids", "attention_mask", "token_type_ids", "position_ids")]


def ids(data, specs=ONLY_IDS, **options):
    return [row for feed in samples(data, specs, **options) for row in feed[specs[0].name].tolist()]


@pytest.fixture
def tokenizer(tmp_path):
    return save_tokenizer(tmp_path / "model")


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
    (tmp_path / "e.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    for data, options in [
        (tmp_path / "e.jsonl.gz", {}),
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


def trained(kind, folder, text):
    """A tokenizer whose tokens depend on their neighbours, unlike those of whole words."""
    letters = sorted(set(text) | {"▁", "Ċ"} if kind == "sentencepiece" else set(text) - set(" \n") | set("ĠĊ"))
    space = "▁" if kind == "sentencepiece" else "Ġ"
    merges = [[space, "t"], [space + "t", "h"], ["o", "p"], [space, space], ["Ċ", "Ċ"]]
    vocabulary = {token: at for at, token in enumerate(dict.fromkeys([*letters, *map("".join, merges)]))}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    if kind == "sentencepiece":
        steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
        parts = {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    else:
        parts = {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}}
    return save_tokenizer(folder, model=model, post_processor=None, padding=None, **parts)


@pytest.mark.parametrize("kind", ["sentencepiece", "bytes"])
def test_windows_are_those_of_the_whole_text(kind, tmp_path, monkeypatch):
    text = "".join(np.random.default_rng(0).choice(["the ", "open", " ", "\n", "is "], 900))
    tokenizer = trained(kind, tmp_path / "model", text)
    (whole,) = ids([text], tokenizer=tokenizer)
    expected = [whole[at : at + 16] for at in range(0, len(whole) - 15, 16)]
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    monkeypatch.setattr(windows, "BLOCK_CHARACTERS", 300)
    assert ids(tmp_path / "a.txt", tokenizer=tokenizer, window=16) == expected
    assert ids(tmp_path / "a.txt", tokenizer=tokenizer, window=16, limit=3) == expected[:3]
    assert open_dataset(tmp_path / "a.txt", ONLY_IDS, tokenizer=tokenizer, window=16).count == len(expected)


def test_each_window_has_the_special_tokens(tokenizer, write):
    for data in (write("a.txt", TEXTS), write("a.jsonl", map(json.dumps, TEXTS)), TEXTS):
        assert ids(data, tokenizer=tokenizer, window=5) == [[1, 4, 5, 6, 2], [1, 7, 7, 6, 2]]
    assert ids(["open"], tokenizer=tokenizer, window=5) == [[1, 7, 2]]
    refused(TEXTS, ONLY_IDS, "special tokens", tokenizer=tokenizer, window=2)
    refused(TEXTS, bert(1, 4), "--window is 5", "4 tokens", tokenizer=tokenizer, window=5)


TEMPLATE = (
    "{{ bos_token }} {% for message in messages %}{% generation %}{{ 'is' if message.role == 'user' else 'the' }} "
    "{{ message.content }} {% endgeneration %}{% endfor %}{% if add_generation_prompt %}the{% endif %}"
)
CHAT = [{"role": "user", "content": "café"}, {"role": "assistant", "content": "open"}]


@pytest.mark.parametrize("stored", ["file", "setting", "list"])
def test_chats_go_through_the_template(stored, tokenizer, write):
    named = [{"name": "tools", "template": "is"}, {"name": "default", "template": TEMPLATE}]
    settings = {"bos_token": {"content": "open"}, "chat_template": {"setting": TEMPLATE, "list": named}.get(stored)}
    tokenizer.with_name("tokenizer_config.json").write_text(json.dumps(settings))
    if stored == "file":
        tokenizer.with_name("chat_template.jinja").write_text(TEMPLATE)
    shared = [{"from": "human", "value": "café"}, {"from": "gpt", "value": "open"}]
    for records in (
        [{"id": "a", "messages": CHAT}, {"id": "b", "messages": CHAT[:1]}],
        [{"conversations": shared}, {"conversations": shared[:1]}],
        [CHAT, CHAT[:1]],
    ):
        for data in (records, write("a.jsonl", map(json.dumps, records)), write("a.json", [json.dumps(records)])):
            assert ids(data, tokenizer=tokenizer) == [[7, 6, 5, 4, 7], [7, 6, 5, 4]]


@pytest.mark.parametrize(
    ("template", "said"),
    [
        (None, "no chat_template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% for %}", "Jinja template"),
    ],
)
def test_a_template_that_cannot_be_used(template, said, tokenizer):
    tokenizer.with_name("tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    refused([CHAT], ONLY_IDS, said, tokenizer=tokenizer)


def test_the_inputs_of_a_merged_decoder(tokenizer):
    specs = [*ONLY_IDS, spec("use_cache_branch", bool, 1), spec("cache_position", np.int64, "T")]
    (feed,) = samples(["open"], specs, tokenizer=tokenizer)
    assert (feed["use_cache_branch"].tolist(), feed["cache_position"].tolist()) == ([False], [0, 1, 2])


@pytest.mark.parametrize(
    ("name", "settings", "lengths"),
    [
        ("genai_config.json", {"model": {"context_length": 8192, "decoder": {}}}, [256, 256]),
        ("config.json", {"architectures": ["GPT2LMHeadModel"], "n_positions": 202}, [202] * 3),
        ("config.json", {"architectures": ["BertForMaskedLM"]}, [302, 302]),
    ],
)
def test_a_folder_cuts_windows_only_for_a_model_that_generates(name, settings, lengths, tokenizer, write):
    tokenizer.with_name(name).write_text(json.dumps(settings))
    prose, records = write("a.txt", ["the " * 300] * 2), write("a.jsonl", map(json.dumps, TEXTS))
    assert list(map(len, ids(prose, **folder_options(tokenizer.parent, prose)))) == lengths
    assert ids(records, **folder_options(tokenizer.parent, records)) == IDS
    assert folder_options(tokenizer.parent, np.ones((2, 3))) == {}
    assert len(ids(prose, **folder_options(tokenizer.parent, prose) | {"window": 0})) == 2


@pytest.mark.parametrize(
    ("word", "settings", "found"), [("is", {}, 4), ("Is", {}, 3), ("Is", {"do_lower_case": True}, 4)]
)
def test_a_bert_vocabulary_serves_as_a_tokenizer(word, settings, found, tmp_path):
    (tmp_path / "vocab.txt").write_text(f"[PAD]\n[CLS]\n[SEP]\n[UNK]\nthe\nop\n##en\n!\n{word}\n")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert ids(["The open!"], **folder_options(tmp_path, TEXTS)) == [[1, found, 5, 6, 7, 2]]
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    refused(TEXTS, ONLY_IDS, "vocab.txt", "save_pretrained", tokenizer=tmp_path)
