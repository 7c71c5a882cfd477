"""Read the settings of a Hugging Face feature extractor as the options that they stand for."""

from dataclasses import replace
from pathlib import Path

from calib.core.errors import CalibError
from calib.io.readers import files, settings
from calib.io.readers.options import DataOptions

_WAV2VEC2, _WHISPER = "Wav2Vec2FeatureExtractor", "WhisperFeatureExtractor"


def applied(options: DataOptions) -> tuple[DataOptions, list[Path]]:
    """The options with those of `--preprocessor` added, and the file that was read. Flags win over the file."""
    if options.preprocessor is None:
        return options, []
    path, config = settings.preprocessor(options.preprocessor, "sound")
    # Wav2Vec2's early files do not name their class.
    unnamed = _WAV2VEC2 if config.get("feature_size") == 1 and "do_normalize" in config else None
    kind = config.get("feature_extractor_type") or config.get("image_processor_type") or unnamed
    if kind not in (_WAV2VEC2, _WHISPER):
        raise CalibError(
            f"{path} is for {kind or 'no named feature extractor'}, but only {_WAV2VEC2} and {_WHISPER} are known "
            "for sound. Compute the features in a loader.py:function"
        )
    for step in ("dither", "padding_value"):
        if config.get(step):
            raise CalibError(f"{path} asks for a {step} other than 0, which is not done here: use a loader.py:function")
    with files.reading(path, "a feature extractor's settings"):
        rate = settings.parsed("sample_rate", config.get("sampling_rate", 16000), path, "a sampling_rate")
        found = {"sample_rate": rate}
        if kind == _WAV2VEC2:
            found["standardize"] = settings.switch(config, "do_normalize", True)
        else:
            sizes = [config.get("feature_size", 80), config.get("n_fft", 400), config.get("hop_length", 160)]
            length = config.get("chunk_length", 30) * rate
            found["log_mel"] = settings.parsed("log_mel", [*sizes, length], path, "a spectrogram")
    return replace(options, **found | options.given()), [path]
