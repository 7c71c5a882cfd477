"""Calibrate Whisper's encoder and decoder by transcribing speech, quantize both, and check the transcripts.

    pip install transformers
    python docs/transcribe.py speech.wav ...    # at least 2: mono, 16-bit, at a multiple of 16 kHz

Every other recording is kept for the check. The models go to whisper-int8/.
`transcribe` is ordinary ONNX Runtime code, with a greedy loop and a key/value cache: only `main` knows of calib.
"""

import re
import sys
import wave
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from onnxruntime import InferenceSession
from transformers import AutoTokenizer, WhisperFeatureExtractor

import calib

REPO = "Xenova/whisper-tiny"
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
LEAST_AGREEMENT = 0.9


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
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    tokenizer, paths = AutoTokenizer.from_pretrained("openai/whisper-tiny"), models()
    recordings = [read_speech(path) for path in sys.argv[1:]]

    with calib.Recorder(paths) as recorder:
        for speech in recordings[::2]:
            transcribe(recorder.session(0), recorder.session(1), tokenizer, speech)
    recorder.stats.save("whisper.h5")
    print(calib.quantize(paths, "whisper.h5", "whisper-int8"), end="\n\n")

    before = [InferenceSession(path) for path in paths]
    after = [InferenceSession(Path("whisper-int8", Path(path).name)) for path in paths]
    kept = total = 0
    for speech in recordings[1::2]:
        texts = [transcribe(encoder, decoder, tokenizer, speech) for encoder, decoder in (before, after)]
        print(f"float:{texts[0]}\n int8:{texts[1]}")
        wanted, found = (re.findall(r"\w+", text.lower()) for text in texts)
        kept += sum(block.size for block in SequenceMatcher(None, wanted, found).get_matching_blocks())
        total += max(len(wanted), len(found))
    print(f"The transcripts agree on {kept} of {total} words.")
    sys.exit(kept < LEAST_AGREEMENT * total)


if __name__ == "__main__":
    main()
