"""Time what each sample costs besides its arithmetic: in each reader, and in control flow. The models are tiny."""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import onnx
import tables
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from verbs import seconds

import calib

SIZES = (1_000, 10_000)
GRAPHS = {
    "pixels": "(float[N,1,28,28] x) => (float[N,1,28,28] y) { y = Neg(x) }",
    "tokens": "(int64[N,S] input_ids) => (float[N,S] y) { y = Cast<to=1>(input_ids) }",
    "loop": """(int64 n, float[8] x) => (float[8] y) { y = Loop(n, "", x) <body =
        b (int64 i, bool c, float[8] s) => (bool d, float[8] t) { d = Identity(c) t = Tanh(s) }> }""",
}

Jobs = Iterator[tuple[str, Callable[[], object]]]


def _folder(name: str, rows: Any, write: Callable[[Path, Any], object]) -> str:
    for number, row in enumerate(rows):
        path = Path(name.format(number))
        path.parent.mkdir(exist_ok=True, parents=True)
        write(path, row)
    return name.partition("/")[0]


def _arrays(count: int) -> Jobs:
    pixels = np.random.default_rng(0).integers(256, size=(count, 1, 28, 28), dtype=np.uint8)
    rows, record = pixels / np.float32(255), partial(calib.record, "pixels.onnx")
    np.save("x.npy", rows)
    np.savez("x.npz", x=rows)
    np.savez_compressed("compressed.npz", x=rows)
    with h5py.File("x.h5", "w") as file, h5py.File("one.h5", "w") as one:
        file["x"] = rows
        one.update({f"value/{number}/0": row[None] for number, row in enumerate(rows)})
    Path("list.txt").write_text("".join(f"raw/{number}.raw\n" for number in range(count)))
    sources = {
        "An iterable": list(rows),
        ".npy": "x.npy",
        ".npz": "x.npz",
        "Compressed .npz": "compressed.npz",
        "HDF5": "x.h5",
        "ONE's HDF5": "one.h5",
        "A folder of .npy": _folder("npy/{}.npy", rows, np.save),
        "A folder of raw files": _folder("raw/{}.raw", rows, lambda path, row: row.tofile(path)),
        "A list file": "list.txt",
        "ONNX test data": _folder(
            "pb/test_data_set_{}/input_0.pb",
            rows,
            lambda path, row: onnx.save_tensor(onnx.numpy_helper.from_array(row[None]), path),
        ),
    }
    yield from ((title, partial(record, source)) for title, source in sources.items())
    pictures = _folder("png/{}.png", pixels, lambda path, row: Image.fromarray(row[0]).save(path))
    yield "A folder of PNGs", partial(record, pictures, scale=1 / 255)


def _others(count: int) -> Jobs:
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "word": 1}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    Path("text.jsonl").write_text(f"{json.dumps({'text': 'word ' * 30})}\n" * count)
    yield "JSONL text", partial(calib.record, "tokens.onnx", "text.jsonl", tokenizer="tokenizer.json")
    yield "An iteration of a Loop", partial(calib.record, "loop.onnx", [{"n": count, "x": np.ones(8, np.float32)}])


def _time(count: int) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name, graph in GRAPHS.items():
            onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> g {graph}'), f"{name}.onnx")
        return {title: f"{1e6 * seconds(call) / count:.0f}" for title, call in (*_arrays(count), *_others(count))}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    _time(2)  # Loads the kernels, and does Python's imports.
    columns = [_time(count) for count in SIZES]
    rows = ([title, *(column[title] for column in columns)] for title in columns[0])
    tables.table("Microseconds for each, in `calib.record`.", ["", *(f"Of {count:,}" for count in SIZES)], rows)
    tables.hardware("onnxruntime", "numpy", "numba")


if __name__ == "__main__":
    main()
