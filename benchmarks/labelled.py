"""Samples from the folder of public data that `--data` names.

imagenet/    256 x 256 pictures from ImageNet, and labels.txt with a file name and a class index on each line
sst2/        train.tsv and dev.tsv of the Stanford Sentiment Treebank, in GLUE's form
wikitext2/   valid.txt and test.txt of WikiText-2
"""

import csv
import inspect
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import images
import numpy as np
import tokens
from corpus import Pool
from numpy.typing import NDArray
from PIL import Image

Feed = dict[str, NDArray[Any]]
CALIBRATION_PICTURES = 192
"""The rest are for evaluation."""
WINDOW = 256
MODULES = "argparse ast calendar configparser dataclasses difflib enum inspect pathlib shutil tarfile threading"


class Example(NamedTuple):
    """One sample, with its class where that is known."""

    feed: Feed
    label: int | None = None


def imagenet(pool: Pool, folder: Path) -> Iterator[Example]:
    """The central 224 pixels of each picture."""
    for picture, label in _pictures(pool, folder):
        pixels = np.asarray(picture)[16:240, 16:240]
        yield Example({"pixel_values": images.normalize(pixels, images.IMAGENET)}, label)


def scenes(pool: Pool, folder: Path) -> Iterator[Example]:
    """The same pictures as YOLOv8 takes them: 320 px, from 0 to 1."""
    for picture, _ in _pictures(pool, folder):
        pixels = np.asarray(picture.resize((320, 320), Image.Resampling.BILINEAR))
        yield Example({"images": images.normalize(pixels, ((0, 0, 0), (1, 1, 1)))})


def sst2(repo: str, pool: Pool, folder: Path) -> Iterator[Example]:
    """Sentences without padding: the training split to calibrate on, and the dev split to score."""
    with open(folder / "sst2" / ("train.tsv" if pool == "calibration" else "dev.tsv"), encoding="utf-8") as file:
        for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
            yield Example(tokens.unpadded(tokens.tokenizer(repo)(row["sentence"])["input_ids"]), int(row["label"]))


def windows(repo: str, pool: Pool, folder: Path) -> Iterator[Example]:
    """Consecutive windows of WikiText-2; for the pool `code`, the middle of modules of Python's standard library."""

    def encode(text: str) -> list[int]:
        return list(tokens.tokenizer(repo)(text, add_special_tokens=False, verbose=False)["input_ids"])

    if pool == "code":
        for module in MODULES.split():
            ids = encode(inspect.getsource(import_module(module)))
            yield Example(tokens.unpadded(ids[len(ids) // 2 :][:WINDOW]))
        return
    ids = encode((folder / "wikitext2" / ("valid.txt" if pool == "calibration" else "test.txt")).read_text("utf-8"))
    for start in range(0, len(ids) - WINDOW, WINDOW):
        yield Example(tokens.unpadded(ids[start : start + WINDOW]))


def _pictures(pool: Pool, folder: Path) -> Iterator[tuple[Image.Image, int]]:
    """In a fixed random order, since the list is sorted by class."""
    lines = np.random.default_rng(0).permutation((folder / "imagenet" / "labels.txt").read_text().splitlines())
    for line in lines[:CALIBRATION_PICTURES] if pool == "calibration" else lines[CALIBRATION_PICTURES:]:
        name, label = line.split()
        yield Image.open(folder / "imagenet" / name).convert("RGB"), int(label)
