"""What the feature extractors of speech models do to a waveform."""

from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from calib.io.readers.options import LogMel

Wave = NDArray[np.float32]

# Slaney's mel scale is linear up to 1,000 Hz, which is 15 mels. From there, each 27 mels multiply the frequency by 6.4.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27
_HIGHEST_HZ = 8000


def standardized(wave: Wave) -> Wave:
    """With a mean of 0 and a variance of 1, as Wav2Vec2 takes it."""
    result: Wave = (wave - wave.mean()) / np.sqrt(wave.var() + np.float32(1e-7))
    return result


def log_mel(wave: Wave, rate: int, form: LogMel) -> Wave:
    """Whisper's spectrogram, as [bands, frames], of a wave that has `form.length` samples."""
    centred = np.pad(wave.astype(np.float64), form.fft // 2, "reflect")
    frames = sliding_window_view(centred, form.fft)[:: form.hop][:-1]
    periodic_hann = np.hanning(form.fft + 1)[:-1]
    power = np.abs(np.fft.rfft(frames * periodic_hann)) ** 2
    levels = np.log10(np.maximum(_mel_filters(rate, form) @ power.T, 1e-10))
    # The 80 dB below the peak are kept, and brought to about -1 to 1.
    result: Wave = (np.maximum(levels, levels.max() - 8) / 4 + 1).astype(np.float32)
    return result


@cache
def _mel_filters(rate: int, form: LogMel) -> NDArray[Any]:
    """Triangles of equal area, evenly spaced in mels, as [bands, frequencies]."""
    mels = np.linspace(0, _KNEE_MELS + np.log(_HIGHEST_HZ / _KNEE_HZ) / _LOG_STEP, form.bands + 2)
    corners = _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _LOG_STEP))
    frequencies = np.linspace(0, rate // 2, form.fft // 2 + 1)
    triangles = sliding_window_view(corners, 3)
    return np.array([np.interp(frequencies, each, [0, 2 / (each[2] - each[0]), 0]) for each in triangles])
