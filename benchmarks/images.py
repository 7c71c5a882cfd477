"""Image samples: crops of photographs, and rendered text. Each function returns one feed with a batch of one."""

import math
import textwrap
from functools import cache
from pathlib import Path

import numpy as np
from corpus import Pool, installed, photographs, texts
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter, ImageFont

Normalization = tuple[tuple[float, ...], tuple[float, ...]]
IMAGENET: Normalization = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
CENTRED: Normalization = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


def photo(normalization: Normalization, rng: np.random.Generator, pool: Pool) -> dict[str, NDArray[np.float32]]:
    """A square crop of a photograph, 224 px, RGB."""
    choices = photographs(pool)
    source = choices[rng.integers(len(choices))]
    side = int(min(source.size) * rng.uniform(0.35, 1))
    left, top = (int(rng.integers(extent - side + 1)) for extent in source.size)
    crop = source.resize((224, 224), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
    return {"pixel_values": normalize(np.asarray(crop), normalization)}


def page(rng: np.random.Generator, pool: Pool) -> dict[str, NDArray[np.float32]]:
    """A 480 px scan of paragraphs, preprocessed as RapidOCR does for text detection."""
    size = 480
    paper, ink = _colours(rng)
    image = Image.new("RGB", (size, size), paper)
    draw = ImageDraw.Draw(image)
    top = int(rng.integers(10, 60))
    while top < size - 40:
        height, left = int(rng.integers(13, 32)), int(rng.integers(10, 80))
        font = _font(rng, height)
        for line in textwrap.wrap(_text(rng, pool), int((size - left - 10) / font.getlength("n")))[:6]:
            draw.text((left, top), line, ink, font)
            top += int(height * 1.45)
        top += int(rng.integers(10, 70))
    image = image.rotate(rng.uniform(-4, 4), Image.Resampling.BICUBIC, fillcolor=paper)
    return {"x": normalize(_scan(image, rng), CENTRED)}


def line(rng: np.random.Generator, pool: Pool) -> dict[str, NDArray[np.float32]]:
    """A few words, upside down half of the time, scaled and padded to 48 x 192 as RapidOCR does for its classifier."""
    words = " ".join(_text(rng, pool).split()[: rng.integers(2, 6)])
    font = _font(rng, int(rng.integers(18, 40)))
    left, top, right, bottom = (int(edge) for edge in font.getbbox(words))
    paper, ink = _colours(rng)
    image = Image.new("RGB", (right - left + 8, bottom - top + 8), paper)
    ImageDraw.Draw(image).text((4 - left, 4 - top), words, ink, font)
    image = image.rotate(180 * int(rng.integers(2)))
    width = min(192, math.ceil(48 * image.width / image.height))
    padded = np.zeros((1, 3, 48, 192), np.float32)
    padded[..., :width] = normalize(_scan(image.resize((width, 48), Image.Resampling.BILINEAR), rng), CENTRED)
    return {"x": padded}


def _text(rng: np.random.Generator, pool: Pool) -> str:
    choices = texts(pool)
    return choices[rng.integers(len(choices))]


@cache
def _typefaces() -> list[Path]:
    # Named one by one, so that the samples do not change when fonts-dejavu-extra is installed too.
    names = [f"DejaVu{family}{weight}.ttf" for family in ("Sans", "Serif") for weight in ("", "-Bold")]
    return [installed("/usr/share/fonts/truetype/dejavu", name, "fonts-dejavu-core")[0] for name in names]


def _font(rng: np.random.Generator, height: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(_typefaces()[rng.integers(len(_typefaces()))], height)


def _colours(rng: np.random.Generator) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Paper and ink; one time in five the text is light on dark."""
    light, dark = tuple(rng.integers(205, 256, 3).tolist()), tuple(rng.integers(0, 80, 3).tolist())
    return (dark, light) if rng.random() < 0.2 else (light, dark)


def _scan(image: Image.Image, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Add a scanner's blur and noise, and put the channels in the BGR order that PP-OCR expects."""
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.8))))[..., ::-1]
    noisy: NDArray[np.float64] = pixels + rng.normal(0, rng.uniform(0, 5), pixels.shape)
    return noisy.round().clip(0, 255).astype(np.uint8)


def normalize(pixels: NDArray[np.uint8], normalization: Normalization) -> NDArray[np.float32]:
    mean, deviation = normalization
    return np.ascontiguousarray(((pixels / 255 - mean) / deviation).transpose(2, 0, 1)[None], np.float32)
