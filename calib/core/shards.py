"""Split a dataset into shards, and keep track of which shards a dump holds.

A dataset's options list its shards under "shards" for as long as some are missing.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import islice
from math import gcd
from typing import NamedTuple

from calib.core.dataset import DatasetInfo, Feed, Sample
from calib.core.errors import CalibError

SPELLING = re.compile(r"(-?\d{1,9})/(-?\d{1,9})")
NAMED = 20
"""How many missing shards a message lists."""


class Shard(NamedTuple):
    """The samples whose index is `number` modulo `of`."""

    number: int
    of: int

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"

    def size(self, samples: int) -> int:
        """How many of so many samples it takes."""
        return len(range(self.number, samples, self.of))

    def overlaps(self, other: "Shard") -> bool:
        """Whether some index belongs to both."""
        return (self.number - other.number) % gcd(self.of, other.of) == 0


WHOLE = Shard(0, 1)


def parse(shard: str | tuple[int, int] | None) -> Shard:
    """From "I/N" or (I, N)."""
    if shard is None:
        return WHOLE
    match = SPELLING.fullmatch("/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard))
    if not match or not 0 <= int(match[1]) < int(match[2]):
        raise CalibError(f"--shard takes I/N with I from 0 to N-1, such as 0/4 to 3/4, not {shard!r}")
    return Shard(int(match[1]), int(match[2]))


def select(samples: Iterable[Sample], shard: Shard, starts_sequence: Callable[[Feed], bool] | None) -> Iterator[Sample]:
    """The samples of one shard. Given `starts_sequence`, whole sequences are dealt out in place of samples."""
    unit = -1
    for sample in samples:
        if starts_sequence and shard != WHOLE:
            feed = sample.load()
            sample = sample._replace(load=feed.copy)
            if unit < 0 or starts_sequence(feed):
                unit += 1
        else:
            unit = sample.position
        if unit % shard.of == shard.number:
            yield sample


def held(dataset: DatasetInfo) -> list[Shard]:
    """The shards of a dataset that its dump holds."""
    return [parse(text) for text in json.loads(dataset.options).get("shards", [None])]


def holding(dataset: DatasetInfo, shards: Sequence[Shard]) -> DatasetInfo:
    """The same dataset, in a dump that holds `shards`. They must not overlap."""
    options = json.loads(dataset.options)
    options.pop("shards", None)
    if _share(shards) < 1:
        options["shards"] = [str(shard) for shard in sorted(shards)]
    return dataset._replace(options=json.dumps(options))


def missing(datasets: Iterable[DatasetInfo]) -> list[str]:
    """A sentence for each dataset of which only a part was recorded."""
    partial = [(dataset.name, shards) for dataset in datasets if (shards := held(dataset)) != [WHOLE]]
    names = Counter(name for name, _ in partial)
    hint = " (shards of that name differ in their data or its options)"
    return [_shortfall(name, shards) + hint * (names[name] > 1) for name, shards in partial]


def _share(shards: Sequence[Shard]) -> Fraction:
    return sum((Fraction(1, shard.of) for shard in shards), Fraction())


def _shortfall(name: str, shards: list[Shard]) -> str:
    of, present = shards[0].of, set(shards)
    if any(shard.of != of for shard in shards):
        return f"shards of {name} are missing: {', '.join(map(str, shards))} cover {_share(shards)} of it"
    absent = (Shard(number, of) for number in range(of) if Shard(number, of) not in present)
    count = of - len(shards)
    listed = ", ".join(map(str, islice(absent, NAMED))) + (f" and {count - NAMED:,} more" if count > NAMED else "")
    return f"shard {listed} of {name} is missing" if count == 1 else f"shards {listed} of {name} are missing"
