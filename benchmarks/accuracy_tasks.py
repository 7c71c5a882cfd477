"""Check what quantizing costs on two real tasks: the example model's test accuracy, and Silero VAD's decisions.

It needs Debian's dataset-fashion-mnist and alsa-utils.
"""

import argparse
import gzip
import tempfile
from pathlib import Path

import numpy as np
import stateful
import tables
import zoo
from accuracy_scores import session
from corpus import installed

import calib

MODELS = Path(__file__).resolve().parents[1] / "models"
ROWS = {"from the dump": False, "with --data": True}


def fashion(out: Path) -> None:
    def read(name: str, header: int) -> np.ndarray:
        [path] = installed("/usr/share/datasets/fashion-mnist", f"t10k-{name}-*", "dataset-fashion-mnist")
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    def accuracy(model: Path) -> str:
        return f"{np.mean(session(model).run(None, {'image': images})[0].argmax(1) == labels):.2%}"

    images, labels = read("images", 16).reshape(-1, 1, 28, 28) / np.float32(255), read("labels", 8)
    model, data = MODELS / "fashion.onnx", MODELS / "fashion-samples.npz"
    stats, rows = calib.record(model, data), [["float", accuracy(model)]]
    for title, search in ROWS.items():
        out.unlink(missing_ok=True)
        calib.quantize(model, stats, out, data=data if search else None)
        rows.append([title, accuracy(out)])
    tables.table(f"Fashion-MNIST, {len(labels):,} test images", ["Model", "Accuracy"], rows)


def silero(out: Path) -> None:
    """Calibrate on half of the recordings and decide on the others, then the other way round."""
    model, rows = zoo.silero(), []
    halves = [[window for path in stateful.SPEECH[start::2] for window in stateful.windows(path)] for start in (0, 1)]
    for title, search in ROWS.items():
        flips = 0
        for known, unseen in (halves, halves[::-1]):
            stats = calib.record(model, known, carry={"stateN": "state"}, set={"sr": stateful.RATE})
            out.unlink(missing_ok=True)
            calib.quantize(model, stats, out, data=known if search else None)
            wanted, found = (np.array(stateful.detect(session(each), unseen)) > 0.5 for each in (model, out))
            flips += int(np.sum(wanted != found))
        count = sum(map(len, halves))
        rows.append([title, f"{flips} of {count} ({flips / count:.2%})", f"{out.stat().st_size / 1e6:.2f}"])
    tables.table("Silero VAD", ["Model", "Decisions flipped", "MB"], rows)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        fashion(Path(folder) / "int8.onnx")
        silero(Path(folder) / "int8.onnx")


if __name__ == "__main__":
    main()
