"""Keep some samples in memory: a few to measure the result on, and others to improve it with."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from calib.core.dataset import Dataset, Feed, Sample, weight
from calib.core.dump import Dump
from calib.exec.run.hashing import digest
from calib.exec.run.state import State

HELD, HELD_WITH_LABELS = 32, 512
"""The most samples that are held back. A loss of accuracy takes many more to see than noise does."""
_FEWEST = 8
"""So many are held back even from a small dataset, as long as they are at most a quarter of it."""


class KeptSample(NamedTuple):
    """A sample that has been read."""

    sample: Sample
    feed: Feed

    def again(self) -> Sample:
        """The sample, for whoever reads it next."""
        return self.sample._replace(load=self.feed.copy)


@dataclass
class Split:
    """Deals out a dataset as it streams by. What it keeps takes at most about `memory` bytes."""

    dataset: Dataset
    state: State
    memory: int
    most_tuning: int
    labelled: bool = False
    """Whether the verdict is to rest on labels."""
    held: list[KeptSample] = field(default_factory=list)
    """These shape nothing, unless the model that they find wanting cannot be mended without them."""
    tuning: list[KeptSample] = field(default_factory=list)

    def __post_init__(self) -> None:
        count = self.dataset.count or 0
        self._most_held = HELD_WITH_LABELS if self.labelled else HELD
        # A quarter of a small dataset, an eighth of a larger one, and never more than serves.
        share = count // 4 if self.labelled else max(min(count // 4, _FEWEST), count // 8)
        self.wanted = min(max(share, count > 1), self._most_held) if count else None
        """How many will be held back, if the dataset's length is known."""

    def rest(self) -> Iterator[Sample]:
        """The samples that are not held back, numbered anew. The first of them are kept for tuning as they pass."""
        held_bytes = tuning_bytes = position = 0
        for at, sample in enumerate(self.dataset.samples):
            if self._holds(at) and (held_bytes < self.memory // 4 or not self.held):
                self.held.append(KeptSample(sample, sample.load()))
                held_bytes += weight(self.held[-1].feed)
                continue
            if len(self.tuning) < self.most_tuning and (tuning_bytes < self.memory // 4 or not self.tuning):
                self.tuning.append(KeptSample(sample, sample.load()))
                tuning_bytes += weight(self.tuning[-1].feed)
                sample = self.tuning[-1].again()
            yield sample._replace(position=position)
            position += 1

    def draw(self) -> None:
        """Fill both parts, where nothing else reads the rest."""
        for at, _ in enumerate(self.rest()):
            if self.wanted is None and at > self.most_tuning + 4 * self._most_held:
                break

    def holds_new_samples(self, dump: Dump) -> bool:
        """Whether samples are held back, and none of them also occurs in the recording or among those for tuning."""
        info = self.dataset.info
        # A file that is read with other options, as in other batches, gives the same data under other hashes.
        if any(each.name == info.name and each.options != info.options for each in dump.datasets):
            return False
        used = {*dump.samples.digest[:].tolist(), *(digest(each.feed) for each in self.tuning)}
        return bool(self.held) and used.isdisjoint(digest(each.feed) for each in self.held)

    def _holds(self, at: int) -> bool:
        count = self.dataset.count
        if count and self.wanted is not None:
            # Samples that hand on a state must stay in runs, so the last ones are held back. Others are spread out.
            stride = 1 if self.state.carry else count // max(self.wanted, 1)
            return (count - 1 - at) % stride == 0 and (count - 1 - at) // stride < self.wanted
        if self.state.carry:
            return _FEWEST <= at < 2 * _FEWEST
        return at % 4 == 1 and len(self.held) < self._most_held
