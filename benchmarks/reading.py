"""Measure what reading costs: the time to decode JPEGs beside inference, and the memory for very large files.

The files need 10 GB in the temporary folder. The exit status is 1 if a figure misses its target.
"""

import argparse
import tempfile
import time
import zipfile
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import IO, Any

import corpus
import images
import numpy as np
import onnx
import zoo
from figures import Figure, conclude
from isolation import Call, measure

import calib
from calib.api.data import open_dataset
from calib.core.dataset import InputSpec

ROW = (3, 224, 224)
ROW_BYTES = 4 * 3 * 224 * 224
MEAN, STD = images.IMAGENET
PIXELS: dict[str, Any] = dict(resize=256, crop=224, interpolation="bicubic", scale=1 / 255, mean=MEAN, std=STD)  # noqa: C408


def decoding(folder: Path, samples: int) -> Iterator[Figure]:
    """ResNet-50 from 500 x 375 JPEGs and from the same samples as .npy: the best of three runs each, in turn."""
    model, rng = zoo.model("resnet50"), np.random.default_rng(0)
    (folder / "photos").mkdir()
    for number, photo in enumerate(islice(cycle(corpus.photographs("calibration")), samples)):
        height = photo.width * 3 // 4
        top = int(rng.integers(photo.height - height + 1))
        photo.resize((500, 375), box=(0, top, photo.width, top + height)).save(
            folder / f"photos/{number}.jpg", quality=90
        )
    dataset = open_dataset(folder / "photos", [InputSpec("x", np.dtype(np.float32), (1, *ROW))], **PIXELS)
    np.save(folder / "photos.npy", np.concatenate([sample.load()["x"] for sample in dataset.samples]))

    def seconds(data: Path, **options: Any) -> float:
        start = time.perf_counter()
        calib.record(model, data, **options)
        return time.perf_counter() - start

    seconds(folder / "photos.npy", limit=4)  # Preparing the model would add the same to both, and flatter the ratio.
    runs = [(seconds(folder / "photos.npy"), seconds(folder / "photos", **PIXELS)) for _ in range(3)]
    arrays, jpegs = map(min, zip(*runs, strict=True))
    yield Figure("ResNet-50 from .npy, a sample", 1000 * arrays / samples, " ms")
    yield Figure("ResNet-50 from JPEGs, a sample", 1000 * jpegs / samples, " ms")
    yield Figure("JPEGs against .npy", 100 * jpegs / arrays, "%", 120)


def large_files(folder: Path) -> Iterator[Figure]:
    """Peak memory for every row of a large file, against that for one of 0.2 GB."""
    graph = "g (float[N,3,224,224] x) => (float[N,3,1,1] y) { y = GlobalAveragePool(x) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> {graph}'), folder / "pool.onnx")
    _peak(folder, ".npy", 0.01)  # Compiling the kernels would raise the first peak.
    for kind, gigabytes in ((".npy", 10), (".npz", 2), ("compressed .npz", 2)):
        small, large = _peak(folder, kind, 0.2), _peak(folder, kind, gigabytes)
        yield Figure(f"Peak memory, 0.2 GB {kind}", small, " MB")
        yield Figure(f"Peak memory, {gigabytes} GB {kind}", large, " MB")
        yield Figure("Growth between the two", 100 * (large / small - 1), "%", 15)


def _peak(folder: Path, kind: str, gigabytes: float) -> float:
    path, rows = folder / f"data{kind[-4:]}", -int(-gigabytes * 1e9 // ROW_BYTES)
    if kind == ".npy":
        with path.open("wb") as file:
            _write(file, rows)
    else:
        method = zipfile.ZIP_STORED if kind == ".npz" else zipfile.ZIP_DEFLATED
        with (
            zipfile.ZipFile(path, "w", method, compresslevel=1) as zipped,
            zipped.open("x.npy", "w", force_zip64=True) as file,
        ):
            _write(file, rows)
    cost = measure(partial(_recording, folder, path))
    assert calib.load(folder / "stats.h5").samples == rows
    path.unlink()
    return cost.megabytes


def _write(file: IO[bytes], rows: int) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, *ROW)})
    row = np.resize(np.random.default_rng(0).standard_normal(ROW[-1], np.float32), ROW).tobytes()
    file.writelines([row] * rows)


def _recording(folder: Path, data: Path) -> Call:
    return partial(calib.record, folder / "pool.onnx", data, out=folder / "stats.h5")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("decoding", "memory"), help="measure one of the two")
    parser.add_argument("--samples", type=int, default=96, help="how many JPEGs")
    options = parser.parse_args()
    figures: list[Figure] = []
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "memory":
            figures += decoding(Path(folder), options.samples)
        if options.only != "decoding":
            figures += large_files(Path(folder))
    conclude("The cost of reading data.", figures)


if __name__ == "__main__":
    main()
