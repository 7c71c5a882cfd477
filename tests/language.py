"""A small language model with random weights, and its folder."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY, WIDTH, HIDDEN = 200, 64, 160

_TEXT = """
<ir_version: 10, opset_import: ["": 18]>
lm (int64[batch, length] input_ids) => (REAL[batch, length, 200] logits) {
    embedded = Gather(table, input_ids)
    normal = LayerNormalization(embedded, gamma)
    gate = MatMul(normal, w_gate)
    up = MatMul(normal, w_up)
    opened = Sigmoid(gate)
    gated = Mul(opened, up)
    down = MatMul(gated, w_down)
    stream = Add(embedded, down)
    last = LayerNormalization(stream, last_gamma)
    HEAD
    logits = MatMul(last, w_head)
}
"""


def language_model(path, head="transposed", dtype=np.float32, width=WIDTH, hidden=HIDDEN):
    """Some channels are far louder than the rest, as in a trained model.

    Its `head` is the table "transposed" by an operation, a transposed "copy" of it, or has its "own" weights.
    """
    rng = np.random.default_rng(0)
    text = _TEXT.replace("REAL", "float16" if dtype == np.float16 else "float")
    model = parser.parse_model(text.replace("HEAD", "w_head = Transpose(table)" * (head == "transposed")))
    loud = rng.lognormal(0.5, 1, width)
    weights = {
        "table": rng.normal(size=(VOCABULARY, width)) * 0.3,
        "gamma": loud,
        "w_gate": rng.normal(size=(width, hidden)) / 25,
        "w_up": rng.normal(size=(width, hidden)) / 25 * rng.lognormal(0, 1, hidden),
        "w_down": rng.normal(size=(hidden, width)) / 60,
        "last_gamma": np.sqrt(loud) / 2,
    }
    if head != "transposed":
        weights["w_head"] = weights["table"].T if head == "copy" else rng.normal(size=(width, VOCABULARY)) * 0.3
    model.graph.initializer.extend(numpy_helper.from_array(each.astype(dtype), name) for name, each in weights.items())
    helper.set_model_props(model, {"author": "someone"})
    onnx.save(model, path)
    return path


def windows(count, seed=0):
    rng = np.random.default_rng(seed)
    return [{"input_ids": rng.integers(VOCABULARY, size=(1, 64))} for _ in range(count)]


def model_folder(folder, genai=True):
    """With a tokenizer of the words w0 to w199. Beside the folder lies text.txt."""
    folder.mkdir()
    model = onnx.load(language_model(folder / "model.onnx"))
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    tokenizer = Tokenizer(models.WordLevel({f"w{at}": at for at in range(VOCABULARY)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    if genai:
        config = {"model": {"context_length": 64, "decoder": {"filename": "model.onnx"}}}
        (folder / "genai_config.json").write_text(json.dumps(config))
    else:
        config = {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 64}
        (folder / "config.json").write_text(json.dumps(config))
    words = np.random.default_rng(0).integers(VOCABULARY, size=(80, 16))
    (folder.parent / "text.txt").write_text("\n".join(" ".join(f"w{at}" for at in line) for line in words))
    return folder


def sqnr(original, quantized, feeds):
    """In dB, of the first output in default sessions."""
    wanted, actual = (
        np.concatenate([session.run(None, feed)[0].ravel() for feed in feeds]).astype(np.float64)
        for session in map(onnxruntime.InferenceSession, (original, quantized))
    )
    with np.errstate(divide="ignore"):
        return 10 * np.log10(wanted.var() / np.square(actual - wanted).mean())
