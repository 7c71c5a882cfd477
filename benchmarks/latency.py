"""Time several files of one model against each other, by CPU time on one thread."""

import time
from collections.abc import Callable
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median

from accuracy_scores import session
from labelled import Feed

Run = Callable[[Feed], object]
FEWEST_ROUNDS, SECONDS_A_FILE = 3, 0.5


def _onnxruntime(file: Path) -> Run:
    return partial(session(file).run, None)


def _openvino(file: Path) -> Run:
    import openvino

    # Left to itself, it would run the float model in bfloat16 on processors that have it.
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    return openvino.Core().compile_model(file, "CPU", settings)


RUNTIMES = {"onnxruntime": _onnxruntime, "openvino": _openvino}


def ratios(files: list[Path], feeds: list[Feed], runtime: str) -> list[float]:
    """Each file's time over the first one's: the median over rounds, in each of which all run the same sample."""
    runs = [RUNTIMES[runtime](file) for file in files]
    rounds: list[list[float]] = []
    for feed in cycle(feeds):
        rounds.append([_seconds(run, feed) for run in runs])
        if len(rounds) >= FEWEST_ROUNDS and sum(each[0] for each in rounds) > SECONDS_A_FILE:
            break
    return [median(each[column] / each[0] for each in rounds) for column in range(len(files))]


def _seconds(run: Run, feed: Feed) -> float:
    run(feed)  # Brings the weights back into the processor's caches.
    start = time.process_time()
    run(feed)
    return time.process_time() - start
