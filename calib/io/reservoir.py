"""Keep a bounded sample of a model's inputs, and save it as a folder that the readers take as DATA."""

import re
import shutil
import zipfile
from pathlib import Path

import numpy as np

from calib.core.dataset import Feed
from calib.io import atomic, outputs
from calib.io.kinds import OutputKind

_FILE_NAME = re.compile(r"run-\d+\.npz")
SAVED_INPUTS = OutputKind(
    "a folder of saved inputs",
    lambda folder: all(_FILE_NAME.fullmatch(file.name) for file in folder.iterdir() if not file.name.startswith(".")),
    folder=True,
)


class Reservoir:
    """Holds the `size` distinct feeds whose hashes are least, as files in `scratch`.

    That is a uniform sample of all that were offered, and it does not depend on their order.
    """

    def __init__(self, size: int, scratch: Path) -> None:
        self._size, self._scratch = size, scratch
        self._files: dict[int, Path] = {}

    def __len__(self) -> int:
        return len(self._files)

    def offer(self, feed: Feed, digest: int, run: int) -> None:
        """Consider the feed of run number `run`, whose hash is `digest`."""
        if digest in self._files or (len(self._files) == self._size and digest > max(self._files)):
            return
        file = self._scratch / f"run-{run:09}.npz"
        with atomic.writing(file):
            _write(file, feed)
        self._files[digest] = file
        if len(self._files) > self._size:
            self._files.pop(max(self._files)).unlink()

    def save(self, folder: Path, force: bool) -> None:
        """Write one .npz for each feed, in place of all that an earlier call left in `folder`."""
        outputs.check(folder, SAVED_INPUTS, force=force)
        earlier = [file for file in folder.glob("*") if _FILE_NAME.fullmatch(file.name)]
        with atomic.scratch(folder) as staged:
            staged.mkdir()
            files = {folder / kept.name: Path(shutil.copy(kept, staged)) for kept in self._files.values()}
            atomic.move_in(files, [file for file in earlier if file not in files])


def _write(file: Path, feed: Feed) -> None:
    # np.savez would take an input named "file" or "allow_pickle" for its own keyword.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in feed.items():
            if array is not None:
                # .npy holds neither Python strings nor types such as bfloat16. The readers convert both back.
                dtype = str if array.dtype == object else array.dtype if array.dtype.isbuiltin == 1 else np.float32
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array.astype(dtype, copy=False), allow_pickle=False)
