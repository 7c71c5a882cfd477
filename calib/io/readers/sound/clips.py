"""Turn sound files into a model's inputs: each file whole, or cut into windows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calib.core.conform import describe, is_float
from calib.core.dataset import Feed, InputSpec
from calib.core.errors import CalibError
from calib.io.readers import limits, selection
from calib.io.readers.fitting import Fitter
from calib.io.readers.sound import extractors, features, waves
from calib.io.readers.source import DataItem, DataSource, SampleFile

SUFFIXES = frozenset({".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff"})


def read(listed: Sequence[SampleFile], fitter: Fitter) -> DataSource:
    """An item for each file, or for each window of each."""
    options, settings = extractors.applied(fitter.options)
    if not options.sample_rate:
        raise CalibError(
            f"sound does not say what rate the model was trained on ({listed[0].path} has "
            f"{waves.file_rate(listed[0].path):,} Hz). Give it, as in --sample-rate 16000, or give the model's "
            "--preprocessor preprocessor_config.json"
        )
    clips = ClipFitter(Fitter(fitter.model_specs, options))
    paths = [file.path for file in listed]
    source = DataSource(
        lambda position: listed[position].item(clips.load),
        len(listed),
        [*paths, *settings],
        clips.fill,
        kind="sound",
        resolved=options.given(),
    )
    if not clips.window:
        return source
    # The windows of a file must stay in order while state is carried through them, so the files are shuffled.
    shuffled = options.shuffle and bool(clips.carried)
    if shuffled:
        listed = [listed[position] for position in selection.shuffled(len(listed), None, options.seed)]
    count = 0
    for file in listed:
        count += -(-waves.length(file.path, options.sample_rate) // (clips.window - (options.overlap or 0)))
        if options.limit and count >= options.limit:
            break
    return replace(source, items=(item for file in listed for item in clips.cut(file)), count=count, shuffled=shuffled)


class ClipFitter:
    """Checks the options against the model once, then loads sound on any thread."""

    def __init__(self, fitter: Fitter) -> None:
        options = fitter.options
        assert options.sample_rate
        self._fitter, self._options, self._rate = fitter, options, options.sample_rate
        self._sound, self._masks, self._lengths = _inputs(fitter)
        self.carried = [spec.name for spec in fitter.specs if spec.carried]
        fixed = options.log_mel.length if options.log_mel else _fixed_length(self._sound)
        if options.window and fixed and options.window != fixed and not (options.log_mel and options.window < fixed):
            raise CalibError(f"--window is {options.window:,}, but the model takes {fixed:,} samples at a time")
        self.window = options.window or (fixed if self.carried else None)
        """The size that files are cut to, if they are cut."""
        self._size = fixed or self.window
        limits.check("a window of sound", (self._size or 0) * 4, limits.SAMPLE_BYTES, "bytes")
        if options.overlap and options.overlap >= (self.window or 0):
            raise CalibError(f"--overlap {options.overlap} needs a --window that is longer")
        if self.carried and (options.batch_size or fitter.fixed_batch or 1) > 1:
            raise CalibError("with --carry, sound is run a window at a time, so the batch must be 1")
        self.fill = {} if self._size else dict.fromkeys([self._sound.name, *self._masks], 0)
        """What pads each input to the longest clip of a batch."""

    def load(self, path: Path) -> Feed:
        """One file as a batch of one. Where the model fixes its length, that is the file's start."""
        return self._feed(waves.whole(path, self._rate, self._size), str(path), is_start=True)

    def cut(self, file: SampleFile) -> Iterator[DataItem]:
        """The windows of one file. Each has the file's label."""
        assert self.window
        whole, overlap = file.item(self.load), self._options.overlap or 0
        for number, wave in enumerate(waves.windows(file.path, self._rate, self.window, overlap)):
            time = f" at {number * (self.window - overlap) / self._rate:.3f} s"
            load = partial(self._feed, wave, whole.where + time, is_start=number == 0)
            yield DataItem(whole.name + time, whole.where + time, load, whole.labels)

    def _feed(self, wave: features.Wave, where: str, is_start: bool) -> Feed:
        if self._options.standardize:
            wave = features.standardized(wave)
        real = len(wave)
        array = np.pad(wave, (0, (self._size or real) - real))
        if form := self._options.log_mel:
            array, real = features.log_mel(array, self._rate, form), -(-real // form.hop)
        values: dict[str, Any] = {self._sound.name: array}
        values |= {name: np.arange(array.shape[-1]) < real for name in self._masks}
        values |= dict.fromkeys(self._lengths, real)
        if is_start:
            values |= dict.fromkeys(self.carried)
        return self._fitter.fit(values, where)


def _inputs(fitter: Fitter) -> tuple[InputSpec, list[str], list[str]]:
    """The input that takes the sound, and the names of those that take its mask and its length."""
    masks = [spec.name for spec in fitter.required if "mask" in spec.name.lower()]
    lengths = [spec.name for spec in fitter.required if "len" in spec.name.lower() and spec.dtype.kind in "iu"]
    left = [spec for spec in fitter.required if spec.name not in masks + lengths] or fitter.required
    if len(left) > 1:
        spec = next((spec for spec in left if not is_float(spec.dtype)), left[1])
        raise CalibError(
            f"sound does not tell what the input {describe(spec)} takes. Fix it with --set {spec.name}=VALUE, "
            f"or give it the model's state with --carry OUTPUT={spec.name}"
        )
    return left[0], masks, lengths


def _fixed_length(spec: InputSpec) -> int | None:
    """The samples that a waveform input takes: [time], [batch, time], [batch, 1, time] or [batch, time, 1]."""
    shape = spec.shape or (None,)
    axes = [dim for dim in shape[1:] or shape if dim != 1]
    if len(axes) != 1 and sum(isinstance(dim, int) for dim in axes) != 0:
        raise CalibError(
            f"the data is sound, but the input {describe(spec)} is no waveform of one channel. For Whisper's "
            "spectrogram give its --preprocessor; for other features, compute them in a loader.py:function"
        )
    return axes[0] if axes and isinstance(axes[0], int) else None
