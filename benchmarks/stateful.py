"""Record Silero VAD and Whisper through their own loops, and check them against plain ONNX Runtime.

It needs the speech in Debian's alsa-utils. The exit status is 1 if anything differs.
"""

import argparse
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import zoo
from numpy.typing import NDArray
from oracle import differences, report

import calib

sys.path.append(str(Path(__file__).resolve().parents[1] / "docs"))
example = import_module("transcribe")

SPEECH = sorted(Path("/usr/share/sounds/alsa").glob("*_*.wav"))
WINDOW, CONTEXT, RATE = 512, 64, 16000


def windows(path: Path) -> list[NDArray[np.float32]]:
    """A recording as Silero takes it: each window follows the end of the one before."""
    speech = np.pad(example.read_speech(str(path)), (CONTEXT, 0))
    return [speech[None, at : at + CONTEXT + WINDOW] for at in range(0, len(speech) - CONTEXT - WINDOW, WINDOW)]


def detect(session: Any, inputs: list[NDArray[np.float32]]) -> list[float]:
    """Silero's own loop: the probability of speech in each window."""
    state, found = np.zeros((2, 1, 128), np.float32), []
    for window in inputs:
        probability, state = session.run(None, {"input": window, "state": state, "sr": np.array(RATE)})
        found.append(probability.item())
    return found


def check_silero() -> bool:
    """`carry` and a session must give equal statistics, and the session ONNX Runtime's outputs."""
    inputs = [window for path in SPEECH for window in windows(path)]
    carried = calib.record(zoo.silero(), inputs, carry={"stateN": "state"}, set={"sr": RATE})
    with calib.Recorder(zoo.silero()) as recorder:
        found = detect(recorder.session(), inputs)
    problems = list(differences("output", found, detect(onnxruntime.InferenceSession(zoo.silero()), inputs), 1e-5, 0))
    for one, other in zip(carried, recorder.stats, strict=True):
        problems += differences(one.name, one.per_sample, other.per_sample, 0, 0)
        problems += differences(one.name, one.histogram.counts, other.histogram.counts, 0, 0)
    return report("Silero VAD", f"{_inner(carried)} over {len(inputs)} windows", problems)


def check_whisper() -> bool:
    """The documented example must transcribe as plain ONNX Runtime does."""
    tokenizer, paths = example.AutoTokenizer.from_pretrained("openai/whisper-tiny"), example.models()
    plain = [onnxruntime.InferenceSession(path) for path in paths]
    problems = []
    with calib.Recorder(paths) as recorder:
        for speech in (example.read_speech(str(path)) for path in SPEECH[:3]):
            found = example.transcribe(recorder.session(0), recorder.session(1), tokenizer, speech)
            if found != (expected := example.transcribe(*plain, tokenizer, speech)):
                problems.append(f"{found!r}, not {expected!r}")
    return report("Whisper-tiny", f"{_inner(recorder.stats)} over {recorder.stats.samples} runs", problems)


def _inner(stats: calib.Stats) -> str:
    return f"{sum(bool(tensor.key.subgraph and tensor.count) for tensor in stats):,} tensors in subgraphs"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not SPEECH:
        raise SystemExit("there is no speech in /usr/share/sounds/alsa: install alsa-utils")
    passed = [check_silero(), check_whisper()]
    raise SystemExit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
