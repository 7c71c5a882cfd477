"""Decode a sound file to one channel at the model's rate, a block at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from calib.core.errors import CalibError, needs_extra
from calib.io.readers import files, limits
from calib.io.readers.sound.features import Wave

_BLOCK_FRAMES = 1 << 16
_UNKNOWN_SIZE = 0x7F000000
"""A program that writes a WAV file to a pipe declares a size above this, since it cannot know the real one."""


def file_rate(path: Path) -> int:
    """The rate that a file was recorded at."""
    with _opened(path) as sound:
        return int(sound.samplerate)


def length(path: Path, rate: int) -> int:
    """How many samples a file has at `rate`, going by its header."""
    with _opened(path) as sound:
        return int(sound.frames * rate / sound.samplerate + 0.5)


def whole(path: Path, rate: int, most: int | None) -> Wave:
    """A file's samples, from -1 to 1, or the first `most` of them."""
    if most is None:
        limits.check(f"{path}, once decoded,", length(path, rate) * 4, limits.SAMPLE_BYTES, "bytes")
    parts, count = [], 0
    for block in _blocks(path, rate):
        parts.append(block)
        count += len(block)
        if most and count >= most:
            break
    if not count:
        raise CalibError(f"{path} holds no sound")
    return np.concatenate(parts)[:most]


def windows(path: Path, rate: int, size: int, overlap: int) -> Iterator[Wave]:
    """Windows that each start with the last `overlap` samples of the one before, and the first with that much silence.

    The last may be short.
    """
    held = np.zeros(overlap, np.float32)
    for block in _blocks(path, rate):
        held = np.concatenate([held, block])
        while len(held) >= size:
            yield held[:size].copy()
            held = held[size - overlap :]
    if len(held) > overlap:
        yield held


def _blocks(path: Path, rate: int) -> Iterator[Wave]:
    with needs_extra("audio"):
        import soxr  # type: ignore[import-untyped]
    with _opened(path) as sound:
        watch = files.ChangeWatch(path)
        resampler = soxr.ResampleStream(sound.samplerate, rate, 1) if sound.samplerate != rate else None
        while True:
            block = sound.read(_BLOCK_FRAMES, "float32", always_2d=True).mean(axis=1)
            watch.check()
            yield resampler.resample_chunk(block, last=not len(block)) if resampler else block
            if not len(block):
                return


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    with needs_extra("audio"):
        import soundfile  # type: ignore[import-untyped]
    files.check(path)
    with files.reading(path, "WAV, FLAC, OGG or MP3 sound"), soundfile.SoundFile(path) as sound:
        # libsndfile reads what is left of a file that was cut off, and says so in its log alone.
        sizes = re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", sound.extra_info)
        if sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE:
            raise CalibError(f"{path} is cut off: it has {int(sizes[2]):,} of its {int(sizes[1]):,} bytes of sound")
        yield sound
