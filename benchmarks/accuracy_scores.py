"""Score a quantized benchmark model against its float original, with NumPy and ONNX Runtime alone."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import zoo
from catalogue import DETECTED, MODELS
from corpus import Pool
from labelled import Feed
from numpy.typing import ArrayLike, NDArray

CACHE = zoo.CACHE / "accuracy"
Array = NDArray[Any]
Figures = dict[str, ArrayLike]
"""One sample's values for each figure. A figure is the mean of its values over all samples."""


def session(model: Path) -> onnxruntime.InferenceSession:
    """A default session on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def score(name: str, model: Path) -> dict[str, float]:
    """The SQNR and the task's own figures. A language model has them for Python source too."""
    running = session(model)
    found = _score(name, running, "evaluation")
    if "code" in MODELS[name].cached:
        found |= {f"code {title}": value for title, value in _score(name, running, "code").items()}
    return found


def _score(name: str, running: onnxruntime.InferenceSession, pool: Pool) -> dict[str, float]:
    """SQNR centres the signal along the last axis. It does not centre the noise, so a bias counts in full.

    Adding one number to all of a row's logits changes no probability, so logits get a second SQNR that forgives that.
    """
    feeds, labels = zoo.samples(name, pool=pool), zoo.labels(name)
    signal = noise = shift = 0.0
    values = defaultdict(list)
    for number, (feed, wanted) in enumerate(zip(feeds, _references(name, pool), strict=True)):
        actual = _output(running, feed)
        signal += np.square(wanted - wanted.mean(-1, keepdims=True)).sum(dtype=np.float64)
        error = actual - wanted
        noise += np.square(error).sum(dtype=np.float64)
        shift += np.square(error.mean(-1, np.float64)).sum() * error.shape[-1]
        if labels is not None:
            values["top-1, %"].append([100 * (actual.argmax() == labels[number])])
        for title, value in TASKS[MODELS[name].task](feed, wanted, actual).items():
            values[title].append(np.ravel(value))
    found = {"SQNR, dB": _decibels(signal, noise)}
    if MODELS[name].task in ("classes", "transcript", "next token"):
        found["shift forgiven, dB"] = _decibels(signal, noise - shift)
    found |= {title: float(np.concatenate(parts).mean(dtype=np.float64)) for title, parts in values.items()}
    if "surprisal" in found:
        found["perplexity"] = float(np.exp(found.pop("surprisal")))
    return found


def _decibels(signal: float, noise: float) -> float:
    return float(10 * np.log10(signal / noise)) if noise else np.inf


def _references(name: str, pool: Pool) -> Iterator[Array]:
    """The float model's outputs. They are read one at a time, since a language model's take up to a gigabyte."""

    def write(out: Path) -> None:
        running = session(zoo.model(name))
        np.savez(out, *(_output(running, feed) for feed in zoo.samples(name, pool=pool)))

    with np.load(zoo.cached(CACHE / f"{name}-float-{pool}.npz", write)) as file:
        yield from file.values()


def _output(running: onnxruntime.InferenceSession, feed: Feed) -> Array:
    """The first output of a batch of one. Of an output for each token, the padding is left out."""
    output: Array = running.run(None, feed)[0]
    return output[feed["attention_mask"] == 1] if "attention_mask" in feed and output.ndim == 3 else output[0]


def _classes(feed: Feed, wanted: Array, actual: Array) -> Figures:
    return {"top-1 agreement, %": 100 * (wanted.argmax(-1) == actual.argmax(-1))}


def _cosine(pool: Callable[[Array], Array], feed: Feed, wanted: Array, actual: Array) -> Figures:
    one, other = pool(wanted), pool(actual)
    return {"cosine": one @ other / np.linalg.norm(one) / np.linalg.norm(other)}


def _text_mask(feed: Feed, wanted: Array, actual: Array) -> Figures:
    text, found = wanted > 0.3, actual > 0.3  # PP-OCR's own threshold.
    return {"text-pixel IoU": (text & found).sum() / (text | found).sum()}


def _detections(feed: Feed, wanted: Array, actual: Array) -> Figures:
    """Over the boxes that the float model is confident of. YOLOv8's first four rows are coordinates."""
    confident = wanted[4:] > DETECTED
    return {"confidence error": np.abs(actual[4:] - wanted[4:])[confident]}


def _transcript(feed: Feed, wanted: Array, actual: Array) -> Figures:
    """The share of words that the two transcripts have in common."""

    def words(logits: Array) -> list[tuple[int, ...]]:
        blank, space = 0, 4  # In wav2vec2's vocabulary.
        letters = [token for token, _ in groupby(logits.argmax(-1).tolist()) if token != blank]
        return [tuple(word) for is_space, word in groupby(letters, lambda token: token == space) if not is_space]

    one, other = words(wanted), words(actual)
    kept = sum(block.size for block in SequenceMatcher(None, one, other).get_matching_blocks())
    return {"words kept, %": 100 * (np.arange(max(len(one), len(other))) < kept)}


def _next_token(feed: Feed, wanted: Array, actual: Array) -> Figures:
    def log_softmax(logits: Array) -> Array:
        shifted = logits - logits.max(-1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))

    log_p, log_q, following = log_softmax(wanted), log_softmax(actual), feed["input_ids"][0, 1:]
    return {"KL": (np.exp(log_p) * (log_p - log_q)).sum(-1), "surprisal": -log_q[np.arange(len(following)), following]}


TASKS: dict[str, Callable[[Feed, Array, Array], Figures]] = {
    "classes": _classes,
    "sentence embedding": partial(_cosine, lambda tokens: tokens.mean(0)),
    "image embedding": partial(_cosine, lambda tokens: tokens[0]),
    "text mask": _text_mask,
    "detections": _detections,
    "transcript": _transcript,
    "next token": _next_token,
}
