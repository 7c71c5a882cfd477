"""Real photographs, text and speech from Debian packages, each split into two pools that share nothing."""

import re
from functools import cache
from pathlib import Path
from typing import Literal

from PIL import Image

Pool = Literal["calibration", "evaluation", "code"]
"""Only language models have the last: text of another kind than they were calibrated on."""
POOLS: tuple[Pool, ...] = ("calibration", "evaluation")


def installed(folder: str, pattern: str, package: str) -> list[Path]:
    """List a Debian package's files in a fixed order, or exit with the command that installs them."""
    paths = sorted(Path(folder).glob(pattern))
    if not paths:
        raise SystemExit(f"no {pattern} in {folder}: run `apt-get install {package}`")
    return paths


@cache
def photographs(pool: Pool) -> list[Image.Image]:
    """Give one half of every photograph. There are only twelve, so pools of whole ones would differ in subject."""
    halves = []
    for index, path in enumerate(installed("/usr/share/backgrounds/mate/nature", "*.jpg", "mate-backgrounds")):
        photo = Image.open(path).convert("RGB")
        width = photo.width // 2
        left = width * ((index + POOLS.index(pool)) % 2)
        halves.append(photo.crop((left, 0, left + width, photo.height)))
    return halves


@cache
def texts(pool: Pool) -> list[str]:
    """Give every other distinct fortune that is plain prose, on one line."""
    found = set()
    for path in installed("/usr/share/games/fortunes", "*.u8", "fortunes"):
        for fortune in re.split(r"^%$", path.read_text(encoding="utf-8"), flags=re.MULTILINE):
            text = " ".join(fortune.split())
            if len(text) >= 40 and text.isascii() and text.isprintable() and _mostly_letters(text):
                found.add(text)
    return sorted(found)[POOLS.index(pool) :: 2]


def recordings(pool: Pool) -> list[Path]:
    """Give every other WAV file of three speakers: a novel read aloud, playing cards, and loudspeaker positions."""
    spoken = installed("/usr/share/pocketsphinx/test/data", "*/*.wav", "pocketsphinx-testdata")
    return (spoken + installed("/usr/share/sounds/alsa", "*_*.wav", "alsa-utils"))[POOLS.index(pool) :: 2]


def _mostly_letters(text: str) -> bool:
    return sum(map(str.isalpha, text)) > 0.65 * len(text)
