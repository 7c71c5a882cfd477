"""Calibrate Whisper's encoder and decoder by transcribing speech, with a greedy loop and a key/value cache.

    pip install transformers
    python docs/transcribe.py speech.wav ...    # mono, 16-bit, at a multiple of 16 kHz

`transcribe` is ordinary ONNX Runtime code: only the last lines of `main` know of calib.
"""

import sys
import wave
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, WhisperFeatureExtractor

import calib

REPO = "Xenova/whisper-tiny"
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def models() -> list[str]:
    return [hf_hub_download(REPO, f"onnx/{name}.onnx") for name in ("encoder_model", "decoder_model_merged")]


def read_speech(path: str) -> Any:
    with wave.open(path) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
        step = file.getframerate() // 16000
    return samples[: len(samples) // step * step].reshape(-1, step).mean(axis=1).astype(np.float32)


def transcribe(encoder: Any, decoder: Any, tokenizer: Any, speech: Any) -> str:
    features = WhisperFeatureExtractor()(speech, sampling_rate=16000, return_tensors="np").input_features
    feed = {"encoder_hidden_states": encoder.run(None, {"input_features": features})[0]}
    feed |= {i.name: np.zeros((1, 6, 0, 64), np.float32) for i in decoder.get_inputs() if i.name.startswith("past")}
    tokens = tokenizer.convert_tokens_to_ids(PROMPT)
    for step in range(100):
        feed |= {"input_ids": np.array([tokens[-1:] if step else tokens]), "use_cache_branch": np.array([step > 0])}
        logits, *cache = decoder.run(None, feed)
        for output, value in zip(decoder.get_outputs()[1:], cache, strict=True):
            # The encoder's keys and values are computed once, in the first step.
            if output.name.startswith("present") and (step == 0 or ".decoder." in output.name):
                feed[output.name.replace("present", "past_key_values")] = value
        tokens.append(int(logits[0, -1].argmax()))
        if tokens[-1] == tokenizer.eos_token_id:
            break
    return str(tokenizer.decode(tokens, skip_special_tokens=True))


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained("openai/whisper-tiny")
    with calib.Recorder(models()) as recorder:
        for path in sys.argv[1:]:
            print(transcribe(recorder.session(0), recorder.session(1), tokenizer, read_speech(path)))
    recorder.stats.save("whisper.h5")


if __name__ == "__main__":
    main()
