"""Ground truth, and what it means as the index of a classifier's output."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from calib.core.errors import CalibError

Label = Any
"""The truth for one row: an int (a whole number, however it was stored), a float, a str or a NumPy array."""

_NAME_THEM = "Give --classes FILE, with the model's classes in order, one a line, or its config.json"


@dataclass(frozen=True)
class Classes:
    """What is known of the classes that a dataset's labels name."""

    indices: Mapping[str, int] = field(default_factory=dict)
    """The model's own classes by their case-folded names, if a file gives them."""
    origin: str = ""
    """The name of that file."""
    folders: tuple[Label, ...] = ()
    """The label of each class folder, in sorted order, if the labels come from folders."""

    def index(self, label: Label, count: int) -> int:
        """The class that a label stands for among a model's `count` classes. What would be a guess is refused."""
        index = self._find(label, count)
        if not 0 <= index < count:
            raise CalibError(
                f"the label {label!r} is none of the model's {count:,} classes, which are numbered from 0. {_NAME_THEM}"
            )
        return index

    def explain(self, count: int) -> str | None:
        """A sentence that says how class folders are matched to classes, or None if the labels are not folders.

        It raises CalibError if a folder stands for no class, so that this shows before any sample is run.
        """
        if not self.folders:
            return None
        for folder in self.folders:
            self.index(folder, count)
        first = self.folders[0]
        if str(first).casefold() in self.indices:
            return f"The labels are the folders' names, looked up in {self.origin}."
        if isinstance(first, int):
            return "The labels are the folders' names, taken as the numbers of classes."
        return f"The labels are the {count:,} folders in sorted order, as in torchvision and Keras: {first!r} is 0."

    def _find(self, label: Label, count: int) -> int:
        if isinstance(label, int | str) and (known := self.indices.get(str(label).casefold())) is not None:
            return known
        # Where the classes are named by numbers, a number that is not among them is no index either.
        if isinstance(label, int) and not (self.indices and all(map(str.isdecimal, self.indices))):
            return label
        if getattr(label, "shape", None) == (count,) and label.max() == 1 == abs(label).sum():
            return int(label.argmax())  # One-hot.
        if not isinstance(label, int | str):
            shown = f"an array of shape {label.shape}" if hasattr(label, "shape") else repr(label)
            raise CalibError(f"a label is {shown}, which is not one class: score such labels with a `metric`")
        if len(self.folders) == count and all(isinstance(folder, str) for folder in self.folders):
            named = [folder for folder in self.folders if folder.casefold() in self.indices]
            if not named:
                return self.folders.index(label)
        if self.indices:
            raise CalibError(f"the label {label!r} is not among the classes in {self.origin}. {_NAME_THEM}")
        cause = f": there are {len(self.folders):,} folders for {count:,} classes" if self.folders else ""
        raise CalibError(f"the label {label!r} does not tell which of the model's classes it is{cause}. {_NAME_THEM}")
