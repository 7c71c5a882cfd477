"""Quantize SmolLM2's onnxruntime-genai folder from text, and let onnxruntime-genai answer questions with the result.

The exit status is 1 if a model misses an answer.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import onnxruntime_genai as genai
import zoo
from figures import Figure, conclude

import calib

QUESTIONS = {
    "What is the capital of France?": "paris",
    "What is the largest planet in the solar system?": "jupiter",
    "Who wrote Romeo and Juliet?": "shakespeare",
    "Which gas do plants take in from the air?": "carbon dioxide",
    "Write a Python function that adds two numbers.": "return",
}
"""Each with a word that a right answer holds."""
_MOST_TOKENS = 64


def answers(folder: Path) -> Iterator[tuple[str, list[float]]]:
    """By greedy decoding, each with the CPU seconds of its tokens."""
    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}))
    model = genai.Model(config)
    tokenizer = genai.Tokenizer(model)
    for question in QUESTIONS:
        chat = json.dumps([{"role": "user", "content": question}])
        prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True))
        options = genai.GeneratorParams(model)
        options.set_search_options(max_length=len(prompt) + _MOST_TOKENS)
        generator, seconds = genai.Generator(model, options), []
        generator.append_tokens(prompt)
        while not generator.is_done():
            start = time.process_time()
            generator.generate_next_token()
            seconds.append(time.process_time() - start)
        yield tokenizer.decode(generator.get_sequence(0)[len(prompt) :]), seconds


def figures(title: str, folder: Path) -> Iterator[Figure]:
    texts, times = zip(*answers(folder), strict=True)
    print(f"{title}:", *(f"  {text!r}" for text in texts), sep="\n")
    missed = sum(word not in text.lower() for word, text in zip(QUESTIONS.values(), texts, strict=True))
    yield Figure(f"{title}: answers missed of {len(texts)}", missed, "", 1)
    seconds = sorted(each for part in times for each in part)
    yield Figure(f"{title}: median for a token on one thread", 1000 * seconds[len(seconds) // 2], " ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="to calibrate on, such as WikiText-2's valid.txt")
    parser.add_argument("--weights", nargs="+", choices=("int4", "int8"), default=["int4", "int8"])
    arguments = parser.parse_args()
    original = zoo.genai()
    found = list(figures("float", original))
    with tempfile.TemporaryDirectory() as scratch:
        for weights in arguments.weights:
            print(calib.quantize(original, arguments.text, Path(scratch, weights), weights=weights, limit=32))
            found += figures(weights, Path(scratch, weights))
    conclude("SmolLM2-135M in onnxruntime-genai", found)


if __name__ == "__main__":
    main()
