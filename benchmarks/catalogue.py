"""Every benchmark model: where it comes from, what it is fed, and how its output is judged."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import fetch
import images
import labelled
import numpy as np
import speech
import tokens
from corpus import POOLS, Pool
from labelled import Example, Feed

Source = Callable[[Pool, Path | None], Iterator[Example]]
"""Gives a pool's samples in a fixed order. The path is the folder of public data, if one was named."""
DETECTED = 0.5
"""The confidence from which the detector has found an object."""


class Entry(NamedTuple):
    """One model."""

    write: Callable[[Path], None]
    source: Source
    task: str
    """A key of `accuracy_scores.TASKS`."""
    cached: Mapping[Pool, int] = {"calibration": 128, "evaluation": 32}
    """How many samples of each pool the cache holds."""
    calibrate_on: int = 32


def _drawn(draw: Callable[[np.random.Generator, Pool], Feed]) -> Source:
    def source(pool: Pool, folder: Path | None) -> Iterator[Example]:
        rng = np.random.default_rng([0, POOLS.index(pool)])
        while True:
            yield Example(draw(rng, pool))

    return source


def _from_folder(read: Callable[[Pool, Path], Iterator[Example]]) -> Source:
    def source(pool: Pool, folder: Path | None) -> Iterator[Example]:
        if folder is None:
            raise SystemExit(f"these samples are not cached yet, so --data must name a folder.\n{labelled.__doc__}")
        return read(pool, folder)

    return source


def _on_photos(write: Callable[[Path], None], normalization: images.Normalization) -> Entry:
    return Entry(write, _drawn(partial(images.photo, normalization)), "classes")


def _on_imagenet(write: Callable[[Path], None], task: str = "classes", scored: int = 400) -> Entry:
    return Entry(write, _from_folder(labelled.imagenet), task, {"calibration": 64, "evaluation": scored}, 64)


def _timm(name: str) -> Callable[[Path], None]:
    return partial(fetch.timm_classifier, f"timm/{name}")


def _transformers_classifier(repo: str) -> Callable[[Path], None]:
    return partial(fetch.image_model, "AutoModelForImageClassification", repo)


def _rapidocr(name: str) -> Callable[[Path], None]:
    return partial(fetch.wheel_file, "rapidocr==3.10.0", f"rapidocr/models/{name}")


def _encoder(auto_class: str, repo: str, task: str) -> Entry:
    # T5 does not export with PyTorch's fused attention.
    write = partial(fetch.text_model, auto_class, repo, attn_implementation="eager")
    return Entry(write, _drawn(partial(tokens.padded, repo, tokens.MASKED)), task)


def _on_wikitext(repo: str) -> Entry:
    source = _from_folder(partial(labelled.windows, repo))
    cached: dict[Pool, int] = {"calibration": 32, "evaluation": 12, "code": 12}
    return Entry(partial(fetch.language_model, repo), source, "next token", cached)


# NudeNet's detector is a YOLOv8n that its makers ship in their wheel. In ImageNet's pictures it finds faces and limbs.
_yolo = partial(fetch.wheel_file, "nudenet==3.4.2", "nudenet/320n.onnx")


def _scenes(pool: Pool, folder: Path) -> Iterator[Example]:
    """Calibrate on any pictures, of which few hold an object. Score those in which the float model finds one."""
    if pool == "calibration":
        yield from labelled.scenes(pool, folder)
        return
    import onnxruntime

    with tempfile.TemporaryDirectory() as scratch:
        _yolo(Path(scratch, "detector.onnx"))
        detector = onnxruntime.InferenceSession(Path(scratch, "detector.onnx").read_bytes())
    yield from (
        each for each in labelled.scenes(pool, folder) if detector.run(None, each.feed)[0][:, 4:].max() > DETECTED
    )


MINILM, DISTILGPT2 = "Xenova/all-MiniLM-L6-v2", "distilbert/distilgpt2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

DEVELOPMENT = {
    "mobilenetv3-small": _on_imagenet(_timm("mobilenetv3_small_100.lamb_in1k")),
    "resnet18": _on_imagenet(_timm("resnet18.a1_in1k")),
    "efficientnet-b0": _on_imagenet(_timm("efficientnet_b0.ra_in1k")),
    "resnet50": _on_photos(_transformers_classifier("microsoft/resnet-50"), images.IMAGENET),
    "minilm": Entry(
        partial(fetch.hub_file, MINILM, "onnx/model.onnx"),
        _drawn(partial(tokens.padded, MINILM, (*tokens.MASKED, "token_type_ids"))),
        "sentence embedding",
    ),
    "det": Entry(_rapidocr("PP-OCRv6_det_small.onnx"), _drawn(images.page), "text mask"),
    "cls": Entry(_rapidocr("ch_ppocr_mobile_v2.0_cls_mobile.onnx"), _drawn(images.line), "classes"),
    "distilgpt2": Entry(
        partial(fetch.language_model, DISTILGPT2), _drawn(partial(tokens.packed, DISTILGPT2)), "next token"
    ),
    "mobilenetv3": _on_photos(_timm("mobilenetv3_large_100.ra_in1k"), images.IMAGENET),
    "vit": _on_photos(_transformers_classifier("google/vit-base-patch16-224"), images.CENTRED),
    "yolov8n": Entry(_yolo, _from_folder(_scenes), "detections", {"calibration": 64, "evaluation": 32}, 64),
    "wav2vec2": Entry(
        partial(fetch.speech_recognizer, "facebook/wav2vec2-base-960h"),
        lambda pool, folder: map(Example, speech.utterances(pool)),
        "transcript",
        {"calibration": 16, "evaluation": 12},
        16,
    ),
    "sst2": Entry(
        partial(fetch.text_model, "AutoModelForSequenceClassification", SST2),
        _from_folder(partial(labelled.sst2, SST2)),
        "classes",
        {"calibration": 64, "evaluation": 872},
        64,
    ),
    "smollm2": _on_wikitext(SMOLLM2),
}
"""The models that calib was developed on."""

HELD_OUT = {
    "convnext-tiny": _on_imagenet(_timm("convnext_tiny.fb_in1k"), scored=200),
    "t5-encoder": _encoder("AutoModelForTextEncoding", "google-t5/t5-small", "sentence embedding"),
    "dinov2": _on_imagenet(partial(fetch.image_model, "AutoModel", "facebook/dinov2-small"), "image embedding", 32),
    "densenet121": _on_imagenet(_timm("densenet121.ra_in1k"), scored=200),
    "bert-ner": _encoder("AutoModelForTokenClassification", "dslim/bert-base-NER", "classes"),
    "pythia": _on_wikitext("EleutherAI/pythia-160m"),
}
"""Models of other families. Never tune on them: they show whether results carry over."""

MODELS = DEVELOPMENT | HELD_OUT
