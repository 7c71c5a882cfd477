"""Write files whole or not at all, whatever error or signal comes."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from calib.core.errors import CalibError
from calib.io import interrupts


@contextmanager
def replacing(out: Path) -> Iterator[Path]:
    """Give a temporary path to write. It becomes `out` if the block ends well, and is removed otherwise."""
    with scratch(out) as temporary:
        yield temporary
        move_in({out: temporary})


@contextmanager
def scratch(out: Path) -> Iterator[Path]:
    """Give an unused path beside `out`, and remove the file or folder that is there when the block ends.

    If `out` is a folder, the path is inside it: it may be a mounted volume, into which nothing can be renamed.
    """
    path = _unused_beside(out / "staged" if out.is_dir() else out)
    with interrupts.unwinding(), writing(out):
        try:
            yield path
            # Not left to the `finally` clause alone, which a signal could end before `deferred` has begun.
            _remove(path)
        finally:
            with interrupts.deferred():
                _remove(path)


@contextmanager
def writing(out: Path) -> Iterator[None]:
    """Turn the system's errors into a CalibError that names `out`."""
    try:
        yield
    except BrokenPipeError:
        raise  # The reader has seen enough, which needs no message.
    except OSError as error:
        raise CalibError(f"cannot write {out}: {os.strerror(error.errno) if error.errno else error}") from error


def move_in(files: Mapping[Path, Path], removing: Sequence[Path] = ()) -> None:
    """Put each file of {destination: file} in its place and delete `removing`: all of that, or none.

    List a model before its weights. The first file is the first to go and the last to arrive, so that even a power cut
    cannot leave it beside files that belong to another.
    """
    moves = {Path(os.path.realpath(destination)): file for destination, file in files.items()}
    for target, file in moves.items():
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, file)
    # A lone file replaces the old one in one step. Otherwise the old ones are set aside, so that they can come back.
    leaving = [path for path in (*moves, *removing) if path.exists()] if len(moves) + len(removing) > 1 else []
    aside = {path: _unused_beside(path) for path in leaving}
    renames = [*aside.items(), *((file, target) for target, file in reversed(moves.items()))]
    interrupts.check()
    with interrupts.deferred():
        _rename_all(renames)
        for old in aside.values():
            old.unlink()


def _rename_all(renames: Sequence[tuple[Path, Path]]) -> None:
    done, made = [], []
    try:
        for source, target in renames:
            for folder in reversed(target.parents):
                if not folder.exists():
                    folder.mkdir()
                    made.append(folder)
            source.replace(target)
            done.append((source, target))
    except OSError:
        for source, target in reversed(done):
            target.replace(source)
        for folder in reversed(made):
            folder.rmdir()
        raise


def _unused_beside(path: Path) -> Path:
    target = Path(os.path.realpath(path))
    return target.parent / f".{target.name[:48]}.{secrets.token_hex(4)}.tmp"


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
