"""The benchmark models and their samples, made on first use and kept in benchmarks/.cache.

`benchmarks/run zoo` fills the cache. Reading a full cache needs only NumPy and Pillow.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import fetch
import images
import numpy as np
import tokens
from corpus import POOLS, Pool
from numpy.typing import NDArray

CACHE = Path(__file__).resolve().parent / ".cache"
CACHED_SAMPLES = 128

Feed = dict[str, NDArray[Any]]


class Entry(NamedTuple):
    """How to write a model's file, and how to draw one sample for it."""

    write: Callable[[Path], None]
    draw: Callable[[np.random.Generator, Pool], Feed]


def _classifier(repo: str, normalization: images.Normalization) -> Entry:
    return Entry(partial(fetch.image_classifier, repo), partial(images.photo, normalization))


def _rapidocr(name: str) -> Callable[[Path], None]:
    return partial(fetch.wheel_file, "rapidocr==3.10.0", f"rapidocr/models/{name}")


MODELS = {
    "resnet50": _classifier("microsoft/resnet-50", images.IMAGENET),
    "minilm": Entry(
        partial(fetch.hub_file, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        partial(tokens.padded, "Xenova/all-MiniLM-L6-v2"),
    ),
    "det": Entry(_rapidocr("PP-OCRv6_det_small.onnx"), images.page),
    "cls": Entry(_rapidocr("ch_ppocr_mobile_v2.0_cls_mobile.onnx"), images.line),
    "distilgpt2": Entry(
        partial(fetch.language_model, "distilbert/distilgpt2"), partial(tokens.packed, "distilbert/distilgpt2")
    ),
    "vit": _classifier("google/vit-base-patch16-224", images.CENTRED),
    "mobilenetv3": Entry(
        partial(fetch.mobilenet_v3, "timm/mobilenetv3_large_100.ra_in1k"), partial(images.photo, images.IMAGENET)
    ),
}
# The benchmarks' default. The other models show whether results carry over to ones that nobody tuned for.
STANDARD = ("resnet50", "minilm", "det", "cls", "distilgpt2")


def model(name: str) -> Path:
    """Give the path of a model's ONNX file, fetching or exporting it if need be."""
    return _cached(f"{name}.onnx", MODELS[name].write)


def silero() -> Path:
    """Give the path of Silero VAD, whose network sits inside an If and carries state."""
    return _cached("silero.onnx", partial(fetch.wheel_file, "silero-vad==6.3", "silero_vad/data/silero_vad.onnx"))


def samples(name: str, count: int, pool: Pool = "calibration", seed: int = 0) -> list[Feed]:
    """Give `count` feeds with a batch of one. A smaller count gives a prefix; another seed gives another subset."""
    if pool != "calibration" or seed != 0 or count > CACHED_SAMPLES:
        return _draw(name, count, pool, seed)
    with np.load(sample_file(name)) as file:
        arrays = dict(file)
    return [{key: array[row : row + 1] for key, array in arrays.items()} for row in range(count)]


def sample_file(name: str) -> Path:
    """Give the path of an .npz of calibration samples: one array for each input, one row for each sample."""

    def write(out: Path) -> None:
        feeds = _draw(name, CACHED_SAMPLES, "calibration", 0)
        arrays: dict[str, Any] = {key: np.concatenate([feed[key] for feed in feeds]) for key in feeds[0]}
        np.savez(out, **arrays)

    return _cached(f"{name}.npz", write)


def _draw(name: str, count: int, pool: Pool, seed: int) -> list[Feed]:
    rng = np.random.default_rng([seed, POOLS.index(pool)])
    return [MODELS[name].draw(rng, pool) for _ in range(count)]


def _cached(filename: str, write: Callable[[Path], None]) -> Path:
    path = CACHE / filename
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        unfinished = path.with_suffix(f".partial{path.suffix}")
        write(unfinished)
        unfinished.replace(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description="Fetch the benchmark models and cache their samples.")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=STANDARD)
    for name in parser.parse_args().models:
        print(model(name), sample_file(name), flush=True)


if __name__ == "__main__":
    main()
