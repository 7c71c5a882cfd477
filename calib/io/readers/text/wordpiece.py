"""BERT's tokenizer from its vocab.txt, which is all that many of its fine-tuned models ship."""

import re
from pathlib import Path
from typing import Any

from calib.core.errors import CalibError
from calib.io.readers import files

_CLASSES = re.compile("(Bert|DistilBert|MobileBert|SqueezeBert|ConvBert|Electra)Tokenizer(Fast)?")
_SPECIAL = ("[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]")


def definition(path: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """What the tokenizer.json of this vocabulary would hold, given the settings beside it."""
    files.check(path)
    vocabulary = {line.removesuffix("\n"): number for number, line in enumerate(files.raw_lines(path))}
    is_bert = _CLASSES.fullmatch(str(settings.get("tokenizer_class", "BertTokenizer")))
    if not is_bert or not vocabulary.keys() >= set(_SPECIAL[:3]):
        raise CalibError(
            f"{path} is not the vocabulary of BERT's tokenizer. Give a tokenizer.json, which transformers writes "
            "with AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)"
        )
    is_cased = any(re.fullmatch("[A-Z][a-z]*", token) for token in vocabulary)
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[each], "content": each, **plain} for each in _SPECIAL if each in vocabulary],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", not is_cased),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "cls": ["[CLS]", vocabulary["[CLS]"]],
            "sep": ["[SEP]", vocabulary["[SEP]"]],
        },
        "decoder": None,
        "model": {
            "type": "WordPiece",
            "vocab": vocabulary,
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }
