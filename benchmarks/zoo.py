"""The cache of benchmark models and their samples, which are made on first use and kept in benchmarks/.cache.

`benchmarks/run zoo` fills it. Reading a full cache needs only NumPy and Pillow.
"""

import argparse
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import fetch
import numpy as np
from catalogue import HELD_OUT, MODELS, SMOLLM2
from corpus import Pool
from labelled import Feed
from numpy.typing import NDArray

CACHE = Path(__file__).resolve().parent / ".cache"
CACHED_SAMPLES = 128
STANDARD = ("resnet50", "minilm", "det", "cls", "distilgpt2")
"""The default of the recording benchmarks. Each has `CACHED_SAMPLES` samples, and needs no `--data`."""
UNTUNED = ("convnext-tiny", "t5-encoder")
"""The held-out models that the timing benchmarks add on request."""
SUFFIXES = {"calibration": "", "evaluation": ".eval", "code": ".code"}


def home(name: str) -> Path:
    """Give the folder that holds a model's files."""
    return CACHE / "held-out" if name in HELD_OUT else CACHE


def model(name: str) -> Path:
    """Give the path of a model's ONNX file, fetching or exporting it if need be."""
    return cached(home(name) / f"{name}.onnx", MODELS[name].write)


def silero() -> Path:
    """Give the path of Silero VAD, whose network sits inside an If and carries state."""
    write = partial(fetch.wheel_file, "silero-vad==6.3", "silero_vad/data/silero_vad.onnx")
    return cached(CACHE / "silero.onnx", write)


def genai() -> Path:
    """Give the path of SmolLM2 as an onnxruntime-genai folder."""
    return cached(CACHE / "smollm2-genai", partial(fetch.genai_folder, SMOLLM2))


def samples(name: str, count: int | None = None, pool: Pool = "calibration", data: Path | None = None) -> list[Feed]:
    """Give a pool's first `count` feeds, or all that are cached. Each has a batch of one."""
    if count is not None and count > MODELS[name].cached[pool]:
        return [example.feed for example in islice(MODELS[name].source(pool, data), count)]
    path = sample_file(name, pool, data)
    if path.is_dir():
        return [dict(np.load(file)) for file in sorted(path.iterdir())[:count]]
    arrays = dict(np.load(path))
    rows = range(MODELS[name].cached[pool] if count is None else count)
    return [{key: array[row : row + 1] for key, array in arrays.items()} for row in rows]


def labels(name: str, data: Path | None = None) -> NDArray[np.int64] | None:
    """Give the classes of the evaluation samples, where they are known."""
    sample_file(name, "evaluation", data)
    path = home(name) / f"{name}.labels.npy"
    return np.load(path) if path.exists() else None


def sample_file(name: str, pool: Pool = "calibration", data: Path | None = None) -> Path:
    """Give the path of a pool's samples: an .npz with a row for each or, if lengths vary, a folder of .npz files."""
    stem = home(name) / f"{name}{SUFFIXES[pool]}"
    stacked, folder = Path(f"{stem}.npz"), Path(f"{stem}.samples")
    for path in (stacked, folder):
        if path.exists():
            return path

    count = MODELS[name].cached[pool]
    feeds, classes = zip(*islice(MODELS[name].source(pool, data), count), strict=True)
    if len(feeds) < count:
        raise SystemExit(f"{name} needs {count} {pool} samples, and there are {len(feeds)}")
    if pool == "evaluation" and MODELS[name].task == "classes" and None not in classes:
        cached(home(name) / f"{name}.labels.npy", lambda out: np.save(out, classes))
    if len({tuple(array.shape for array in feed.values()) for feed in feeds}) > 1:
        return cached(folder, partial(save_each, feeds))
    arrays: dict[str, Any] = {key: np.concatenate([feed[key] for feed in feeds]) for key in feeds[0]}
    return cached(stacked, lambda out: np.savez(out, **arrays))


def save_each(feeds: Iterable[dict[str, Any]], out: Path) -> None:
    """Write a folder with an .npz for each sample."""
    out.mkdir(exist_ok=True)
    for number, feed in enumerate(feeds):
        np.savez(out / f"{number:04}.npz", **feed)


def cached(path: Path, write: Callable[[Path], object]) -> Path:
    """Give `path`, first having `write` make it if it is missing. An interrupted write leaves nothing by that name."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".partial{path.suffix}")
        write(unfinished)
        unfinished.replace(path)
    return path


def add_data_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--data`, which is read only for samples that are not cached yet."""
    parser.add_argument("--data", type=Path, help="the folder that holds imagenet/, sst2/ and wikitext2/")


def main() -> None:
    others = {"silero": silero, "smollm2-genai": genai}
    parser = argparse.ArgumentParser(description="Fetch the benchmark models and cache their samples.")
    parser.add_argument("--models", nargs="+", choices=[*MODELS, *others], default=STANDARD)
    add_data_argument(parser)
    arguments = parser.parse_args()
    for name in arguments.models:
        if name in others:
            print(others[name](), flush=True)
        else:
            print(model(name), *(sample_file(name, pool, arguments.data) for pool in MODELS[name].cached), flush=True)


if __name__ == "__main__":
    main()
