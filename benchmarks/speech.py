"""Speech samples of varying length, at 16 kHz."""

import subprocess
from collections.abc import Iterator

import numpy as np
from corpus import Pool, recordings, texts
from numpy.typing import NDArray

VOICES = ("en-us", "en-gb+f3", "en-us+f2", "en-gb-scotland")
WORDS = 9


def utterances(pool: Pool) -> Iterator[dict[str, NDArray[np.float32]]]:
    """Feeds for wav2vec2: the few real recordings first, then sentences spoken by espeak-ng."""
    for path in recordings(pool):
        yield _feed(path.read_bytes())
    for number, text in enumerate(texts(pool)[::97]):
        command = ["espeak-ng", "--stdout", "-s", "150", "-v", VOICES[number % len(VOICES)]]
        yield _feed(_piped(command, " ".join(text.split()[:WORDS]).encode()))


def _feed(wav: bytes) -> dict[str, NDArray[np.float32]]:
    """Zero mean and unit variance, as Wav2Vec2FeatureExtractor gives."""
    sound = np.frombuffer(
        _piped(["sox", "-R", "-t", "wav", "-", "-r", "16000", "-c", "1", "-t", "f32", "-"], wav), "f4"
    )
    return {"input_values": ((sound - sound.mean()) / np.sqrt(sound.var() + 1e-7))[None]}


def _piped(command: list[str], given: bytes) -> bytes:
    try:
        return subprocess.run(command, input=given, capture_output=True, check=True).stdout
    except FileNotFoundError:
        raise SystemExit(f"run `apt-get install {command[0]}`") from None
